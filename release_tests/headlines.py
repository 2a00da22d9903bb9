"""The README's figures, worded from the tables in docs/performance.md."""

import textwrap
from pathlib import Path

from release_tests.report import read


def headlines(page: Path) -> str:
    text, _, _, _, new_cluster, litdata, _ = read(page, "raw-text")
    documents, *chats = read(page, "tokenizing")[:5]
    rays, ours, _ = read(page, "corpus-small-groups")
    padded, packed = (_number(row[1]) for row in read(page, "training"))
    balanced = read(page, "balance")[1]
    sentences = [
        f"From raw text in Parquet to shuffled, packed, split batches: {text[7]} tokens a second. "
        f"A warm epoch takes {text[6]} of LitData's time. The first batch takes {text[1]}, or "
        f"{new_cluster[1]} on a new cluster; LitData's takes {litdata[1]}.",
        "Ranks that have spent 15 s loading a model wait "
        f"{read(page, 'raw-text-after-model')[0][1]} for that first batch.",
        f"Tokenizing: documents {_span([documents], 4)} times as fast as Transformers, and chats "
        f"with labels {_span(chats, 4)} times as fast as `apply_chat_template` without.",
        f"From stored tokens: a steady {ours[4]} tokens a second, where Ray has {rays[4]} when it "
        f"only reads and splits. The first batch takes {ours[3]} of Ray's time.",
        f"The first batch after a resume at 95% of an epoch takes "
        f"{read(page, 'corpus-resume')[3][3]} times as long as a fresh start's.",
        f"Splitting materialized data: {_span(read(page, 'splitting')[:3], 3)} times as fast as "
        "Ray's splitter.",
        f"The packer alone, on tokens in memory: {_span(read(page, 'packer-speed'), 5)} times as "
        "fast as TRL's `pack_dataset`.",
        f"`balance`: {balanced[2]} ranks on long sequences idle {balanced[5]} of the time, in "
        f"place of {balanced[4]}.",
        f"The demo's model trains on {packed / padded:.1f} times the tokens a second of padded "
        "batches.",
    ]
    return "\n".join(textwrap.fill(f"- {each}", 100, subsequent_indent="  ") for each in sentences)


def _number(cell: str) -> float:
    return float(cell.split()[0].replace(",", ""))


def _span(rows: list[list[str]], column: int) -> str:
    """The least and the largest of a column's numbers."""
    numbers = [_number(row[column]) for row in rows]
    return " to ".join(dict.fromkeys(f"{end:g}" for end in (min(numbers), max(numbers))))
