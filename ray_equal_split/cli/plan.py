"""The `plan` command."""

import argparse
import dataclasses
import json
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from .._common.checks import whole_number
from .._common.progress import ProgressLine
from ..corpus import list_files
from ..packing.arrow import sizes_from
from ..packing.options import ALGORITHMS, BIN_PACKING, OVERLONG, PackOptions
from ..packing.planning import Estimate, Job, Sizes, cut_to_fit, estimate_windows
from ..text import ExampleTokenizer
from ..text.options import TRAIN_ON
from . import mixture
from .rows import Rows
from .show import show

_TEXT_OPTIONS = "train_on", "invalid", "rename", "ignore", "split_special_tokens"


def add_parser(commands: Any) -> None:
    about = "Count the packs, padding and steps that a dataset gives. No cluster is started."
    plan = commands.add_parser("plan", help=about, description=about)
    plan.set_defaults(run=run, usage_error=plan.error)
    plan.add_argument("data", nargs="*", help="files, folders, globs or URLs, as for read_corpus()")
    plan.add_argument(
        "--column",
        action="append",
        help="of token ids (default: input_ids), or with --tokenizer of the examples",
    )
    plan.add_argument("--damaged", choices=("error", "skip"), help="as in read_corpus()")
    plan.add_argument("--json", action="store_true", help="print JSON, for scripts")

    mixture.add_arguments(plan)

    add = plan.add_argument_group("text, as in tokenize()").add_argument
    add("--tokenizer", help="a Hugging Face name or folder")
    add("--chat-template", type=Path, metavar="FILE", help="in place of the tokenizer's own")
    add("--train-on", choices=TRAIN_ON, help="default: assistant")
    add("--invalid", choices=("error", "drop"), help="default: error")
    add("--rename", type=_renaming, action="append", metavar="THEIRS=OURS", help="a column or key")
    add("--ignore", action="append", metavar="NAME", help="a column or key to leave out")
    add("--split-special-tokens", action="store_true", help="their spellings are plain text")
    add("--show", type=int, default=0, metavar="N", help="print N examples, and what is scored")

    add = plan.add_argument_group("packing, as in pack()").add_argument
    add("--max-length", type=int, metavar="N", help="positions in a pack")
    add("--algorithm", choices=ALGORITHMS, default=PackOptions.algorithm, help="default: ffd")
    add("--overlong", choices=OVERLONG, default="truncate", help="default: truncate")
    add("--window", type=int, default=PackOptions.window, metavar="N", help="default: %(default)s")
    add("--align", type=int, default=1, metavar="N", help="round each length up to a multiple")
    add("--max-sequences", type=int, metavar="N", help="the most sequences in a pack")
    add("--balance", type=int, metavar="N", help="packs in a run of like cost")
    add("--budget", type=_budget, action="append", metavar="COLUMN=N", help="the most in a pack")
    add("--unpad", action="store_true", help="remove tokens whose attention_mask is 0")
    add("--share-prefix", action="store_true", help="store a group's common beginning once")
    add("--seed", type=int, default=0, metavar="N", help="of the order of packs")

    add = plan.add_argument_group("training").add_argument
    add("--world-size", type=int, default=1, metavar="N", help="data-parallel ranks")
    add("--batch-size", type=int, default=1, metavar="N", help="packs in one rank's batch")
    add("--grad-accum", type=int, default=1, metavar="N", help="batches in an optimizer step")
    add("--remainder", choices=("drop", "pad"), default="drop", help="default: drop")


def _budget(text: str) -> tuple[str, int]:
    name, _, most = text.rpartition("=")
    if not (name and most.isdigit()):
        raise argparse.ArgumentTypeError(f"must be COLUMN=N, such as images=8, not {text!r}")
    return name, int(most)


def _renaming(text: str) -> tuple[str, str]:
    theirs, _, ours = text.rpartition("=")
    if not (theirs and ours):
        raise argparse.ArgumentTypeError(f"must be THEIRS=OURS, such as query=prompt, not {text!r}")
    return theirs, ours


def run(args: argparse.Namespace, progress_every_s: float) -> None:
    if not (args.source or (args.data and args.max_length is not None)):
        args.usage_error("pass data and --max-length, or a mixture with --source NAME=PATH")
    column, examples = _column_and_tokenizer(args)
    tokens = column if column and not examples else PackOptions.column
    job = _fill(Job, vars(args))
    if args.source:
        return mixture.run(args, tokens, examples, job)
    mixture.refuse_mixture_flags(args)
    options = _fill(
        PackOptions, vars(args) | {"column": tokens, "budgets": dict(args.budget or ())}
    )
    files = list_files(args.data, declared=mixture.source_for(args, args.data).declared).files
    rows = Rows(options, examples, samples=args.show, skips=args.damaged == "skip")
    tables = list(
        _progress((t for file in files for t in rows.sizes(file)), "read", progress_every_s)
    )
    for text in rows.damage:
        warnings.warn(f"skipped {text}", stacklevel=1)
    if not rows.tokens:
        cause = f" ({rows.first_invalid})" if rows.first_invalid else ""
        raise ValueError(f"found no tokens in {', '.join(args.data)}{cause}")

    table, estimates = pa.concat_tables(tables), {}
    for algorithm in dict.fromkeys([*BIN_PACKING, options.algorithm]):
        # The others are only there to compare with, and must not refuse what the chosen one takes.
        overlong = "split" if options.algorithm == "concat" else options.overlong
        windows = (table[i : i + options.window] for i in range(0, len(table), options.window))
        estimates[algorithm] = estimate_windows(
            map(sizes_from, _progress(windows, f"{algorithm}: planned", progress_every_s)),
            dataclasses.replace(options, algorithm=algorithm, overlong=overlong),
            job,
        )
    chosen, sizes = estimates[options.algorithm], sizes_from(table)
    if rows.invalid:
        chosen.warnings.append(
            f"left out {rows.invalid:,} invalid examples, such as {rows.first_invalid}"
        )
    report = {
        **dataclasses.asdict(chosen),
        "input": {"files": len(files), "sequences": len(table), "tokens": rows.tokens},
        "scored_share": rows.scored / rows.tokens,
        "shareable_tokens": 0 if sizes.shared is None else int(sizes.shared.sum()),
        "invalid": rows.invalid,
        "histogram": _histogram(sizes.lengths),
        "layouts": _layouts(sizes, estimates, dataclasses.replace(options, overlong=overlong), job),
    }
    if examples and args.show:
        show(rows.samples, examples, sys.stderr if args.json else sys.stdout)
    print(json.dumps(report, indent=2) if args.json else _text(report, chosen, options), flush=True)


def _column_and_tokenizer(args: argparse.Namespace) -> tuple[str | None, ExampleTokenizer | None]:
    column, *others = args.column or [None]
    if others:
        raise ValueError(
            f"--column was given {1 + len(others)} times, and names one column. With --tokenizer, "
            "the columns of a prompt and its answer are found without it"
        )
    whole_number("--show", args.show, least=0)
    if not args.tokenizer:
        for flag in ("chat_template", *_TEXT_OPTIONS, "show"):
            if getattr(args, flag):
                raise ValueError(f"--{flag.replace('_', '-')} needs --tokenizer")
        return column, None
    try:
        template = args.chat_template and args.chat_template.read_text(encoding="utf-8")
    except OSError as error:
        raise ValueError(f"cannot read --chat-template: {error}") from error
    given = {name: value for name in _TEXT_OPTIONS if (value := getattr(args, name))}
    given["rename"] = dict(args.rename or ())
    keep = [name for name, _ in args.budget or ()]
    return column, ExampleTokenizer(
        args.tokenizer, column=column, chat_template=template, keep=keep, **given
    )


def _fill(kind: Any, values: dict[str, Any]) -> Any:
    """The dataclass `kind`, made from those of `values` that it has fields for."""
    return kind(**{f.name: values[f.name] for f in dataclasses.fields(kind) if f.name in values})


def _progress(batches: Iterable[pa.Table], verb: str, every_s: float) -> Iterator[pa.Table]:
    progress = ProgressLine(f"{verb} {{:,}} sequences", every_s)
    for batch in batches:
        yield batch
        progress.add(len(batch))
    progress.close()


def _histogram(lengths: np.ndarray) -> list[dict[str, int]]:
    """Counts of the sequences that are not empty, in bins that end on powers of two."""
    lengths = lengths[lengths > 0]
    powers = range(int(lengths.min() - 1).bit_length(), int(lengths.max() - 1).bit_length() + 1)
    bins = [(2**power // 2 + 1, 2**power) for power in powers]
    return [
        {"from": low, "to": high, "sequences": int(((low <= lengths) & (lengths <= high)).sum())}
        for low, high in bins
    ]


def _layouts(
    found: Sizes, estimates: dict[str, Estimate], options: PackOptions, job: Job
) -> dict[str, dict[str, Any]]:
    """The rows, padding and steps of the same tokens, unpacked and under each algorithm."""
    items = cut_to_fit(found, options)
    kept = items.lengths + (0 if items.shared is None else items.shared)
    starts = np.arange(0, len(kept), job.batch_size)
    batched = int(np.maximum.reduceat(kept, starts) @ np.diff(starts, append=len(kept)))
    sizes = {
        "unpacked": (len(kept), len(kept) * options.max_length, int(kept.sum())),
        "unpacked_dynamic": (len(kept), batched, int(kept.sum())),
        **{n: (e.packs, e.packs * options.max_length, e.tokens) for n, e in estimates.items()},
    }
    return {
        name: {
            "rows": rows,
            "padding": 1 - tokens / positions if positions else 0.0,
            "steps_per_epoch": job.steps(rows),
        }
        for name, (rows, positions, tokens) in sizes.items()
    }


def _text(report: dict[str, Any], chosen: Estimate, options: PackOptions) -> str:
    counts = ", ".join(f"{name}: {count:,}" for name, count in report["input"].items())
    lines = [counts, f"scored: {report['scored_share']:.1%} of the tokens"]
    if report["shareable_tokens"] and not options.share_prefix:
        saved = report["shareable_tokens"] / report["input"]["tokens"]
        lines.append(f"--share-prefix would save {saved:.1%} of the tokens")
    lines += ["", f"{'length':>19}{'sequences':>14}"]
    most = max(row["sequences"] for row in report["histogram"])
    for row in report["histogram"]:
        span, bar = f"{row['from']:,} to {row['to']:,}", "#" * -(-40 * row["sequences"] // most)
        lines.append(f"{span:>19}{row['sequences']:>14,}  {bar}".rstrip())

    names = {
        "unpacked": f"unpacked, padded to {options.max_length:,}",
        "unpacked_dynamic": "unpacked, padded in each batch",
    }
    lines += ["", f"{'':<33}{'rows':>13}{'padding':>10}{'steps':>12}"]
    for name, row in report["layouts"].items():
        numbers = f"{row['rows']:>13,}{row['padding']:>10.2%}{row['steps_per_epoch']:>12,}"
        lines.append(f"{names.get(name, f'packed, {name}'):<33}{numbers}")
    lines += ["", f'With algorithm="{options.algorithm}", overlong="{options.overlong}":']
    return "\n".join([*lines, str(chosen)])
