"""Writes docs/api.md from the docstrings, as plain Markdown that can be read in a clone."""

import inspect
import pkgutil
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API

<!-- `make api` writes this page from the docstrings. Edit those, and not this file. -->

The names on this page are public, with the arguments, methods and attributes that the manual shows.
A program that uses only those keeps working, unless the [changelog](../CHANGELOG.md) gives an
upgrade step. Stored states and packs open in every later release. All else may change."""

# Each public name, followed by its public members.
SECTIONS = {
    "Reading and packing": """
        read_corpus
        Source
        describe_corpus
        CorpusDescription tokens
        SourceDescription
        text.tokenize
        text.ExampleTokenizer tokenizer
        pack
        estimate
        Estimate
        Packer pack lengths prepare sizes
        plan_packs
        PackPlan efficiency totals tolist
        plan_step
    """,
    "Splitting": """
        streaming_split
        EqualSplitConfig for_training
        SplitIterator state_dict load_state_dict set_epoch close num_rows next_epoch next_rows \
            peek progress summary stats materialize
        EpochSummary
        Progress verdict mixture packing_efficiency
        SplitProgress
        source_rows
        SplitError
        StateError
    """,
    "Training": """
        torch.Steps change phases tokens_seen_by state_dict load_state_dict
        torch.step.Step track loss tokens_by loss_by
        torch.validation_loss
        torch.PackedCollator for_model
        torch.check_isolation
        torch.data_loader
        torch.distributed_split
        torch.optimizer_steps
        torch.shard_batch
        torch.scored_tokens
        torch.sequence_logprobs
        torch.segment_ids
        torch.sdpa_mask
        torch.flex_block_mask
        torch.huggingface.SplitTrainer
        torch.trl.SplitSFTTrainer
    """,
}
# Users get these from a call, and never make them.
RESULTS = """
    CorpusDescription SourceDescription Estimate PackPlan SplitIterator EpochSummary Progress
    SplitProgress SplitError StateError Step
"""
NAMES = [
    f"ray_equal_split.{line.split()[0]}"
    for lines in SECTIONS.values()
    for line in lines.strip().splitlines()
]


def call_of(name: str, function: Any) -> str:
    """Its signature, without the type annotations."""
    given = inspect.signature(function).parameters.values()
    bare = [each.replace(annotation=each.empty) for each in given if each.name != "self"]
    text = f"{name}{inspect.Signature(bare)}".replace("Ellipsis", "...").replace("'", '"')
    return textwrap.fill(text, 100, subsequent_indent="    ", break_on_hyphens=False)


def paragraphs_of(documented: Any) -> Iterator[str]:
    for paragraph in (inspect.getdoc(documented) or "").split("\n\n"):
        title, _, rest = paragraph.partition("\n")
        if title.startswith(">>>"):
            yield f"```pycon\n{re.sub(r'  # doctest:.*', '', paragraph)}\n```"
        elif title in ("Args:", "Attributes:"):
            entries = re.findall(r"^    (\S+): (.*(?:\n {8}.*)*)", rest, re.MULTILINE)
            rows = [f"| `{name}` | {' '.join(text.split())} |" for name, text in entries]
            kind = "argument" if title == "Args:" else "attribute"
            yield "\n".join([f"| {kind} | meaning |", "| --- | --- |", *rows])
        else:
            yield paragraph


def entry(path: str, members: list[str]) -> Iterator[str]:
    module, _, name = f"ray_equal_split.{path}".rpartition(".")
    value = pkgutil.resolve_name(f"{module}.{name}")
    yield f"### `{name}`"
    if name not in RESULTS.split():
        yield f"```text\nfrom {module} import {name}\n\n{call_of(name, value)}\n```"
    yield from paragraphs_of(value)
    for member in members:
        found = getattr(value, member)
        yield f"#### `{name}.{member}`"
        if not isinstance(found, property):
            yield f"```text\n{call_of(member, found)}\n```"
        yield from paragraphs_of(found)


def page() -> str:
    parts = [INTRODUCTION]
    for title, lines in SECTIONS.items():
        parts.append(f"## {title}")
        for path, *members in map(str.split, lines.strip().splitlines()):
            parts += entry(path, members)
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
