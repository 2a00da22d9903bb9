"""The `plan` command."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from .._progress import Progress
from ..corpus import list_files
from ..packing.options import ALGORITHMS, OVERLONG, PackOptions
from ..packing.planning import Estimate, Job, cut, estimate_windows
from .files import Tokenizer, read_lengths


def add_parser(commands: Any) -> None:
    about = "Count the packs, padding and steps that a dataset gives. No cluster is started."
    plan = commands.add_parser("plan", help=about, description=about)
    plan.set_defaults(run=run)
    plan.add_argument("data", nargs="+", help="files, folders, globs or URLs, as for read_corpus()")
    plan.add_argument("--column", help="default: input_ids, or text with --tokenizer")
    plan.add_argument("--tokenizer", help="a Hugging Face name or folder, to tokenize text with")
    plan.add_argument("--json", action="store_true", help="print JSON, for scripts")

    add = plan.add_argument_group("packing, as in pack()").add_argument
    add("--max-length", type=int, required=True, metavar="N", help="positions in a pack")
    add("--algorithm", choices=ALGORITHMS, default=PackOptions.algorithm, help="default: ffd")
    add("--overlong", choices=OVERLONG, default="truncate", help="default: truncate")
    add("--window", type=int, default=PackOptions.window, metavar="N", help="default: %(default)s")
    add("--align", type=int, default=1, metavar="N", help="round each length up to a multiple")
    add("--max-sequences", type=int, metavar="N", help="the most sequences in a pack")
    add("--balance", type=int, metavar="N", help="packs in a run of like cost")
    add("--seed", type=int, default=0, metavar="N", help="of the order of packs")

    add = plan.add_argument_group("training").add_argument
    add("--world-size", type=int, default=1, metavar="N", help="data-parallel ranks")
    add("--batch-size", type=int, default=1, metavar="N", help="packs in one rank's batch")
    add("--grad-accum", type=int, default=1, metavar="N", help="batches in an optimizer step")
    add("--remainder", choices=("drop", "pad"), default="drop", help="default: drop")


def run(args: argparse.Namespace, progress_every_s: float) -> None:
    args.column = args.column or ("text" if args.tokenizer else PackOptions.column)
    options, job = (_fill(kind, vars(args)) for kind in (PackOptions, Job))
    files, passed_over = list_files(args.data)
    if passed_over:
        count, name = len(passed_over), passed_over[0].name
        print(f"passed over {count:,} files of other formats, such as {name}", file=sys.stderr)
    tokenizer = _load_tokenizer(args.tokenizer) if args.tokenizer else None
    batches = (batch for file in files for batch in read_lengths(file, args.column, tokenizer))
    lengths = np.concatenate([np.zeros(0, np.int64), *_progress(batches, "read", progress_every_s)])
    if not lengths.any():
        raise ValueError(f"found no tokens in {', '.join(args.data)}")

    estimates = {}
    for algorithm in ALGORITHMS:
        windows = np.split(lengths, range(options.window, len(lengths), options.window))
        estimates[algorithm] = estimate_windows(
            _progress(windows, f"{algorithm}: planned", progress_every_s),
            dataclasses.replace(options, algorithm=algorithm),
            job,
        )
    chosen = estimates[options.algorithm]
    report = {
        **dataclasses.asdict(chosen),
        "input": {"files": len(files), "sequences": len(lengths), "tokens": int(lengths.sum())},
        "histogram": _histogram(lengths),
        "layouts": _layouts(lengths, estimates, options, job),
    }
    print(json.dumps(report, indent=2) if args.json else _text(report, chosen, options), flush=True)


def _fill(kind: Any, values: dict[str, Any]) -> Any:
    """The dataclass `kind`, made from those of `values` that it has fields for."""
    return kind(**{f.name: values[f.name] for f in dataclasses.fields(kind) if f.name in values})


def _load_tokenizer(name: str) -> Tokenizer:
    try:
        from transformers import AutoTokenizer
    except ImportError:
        raise ValueError("--tokenizer needs Transformers: pip install transformers") from None
    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise ValueError(f"cannot load the tokenizer {name!r}: {error}") from error
    return lambda texts: tokenizer(texts, return_attention_mask=False, verbose=False)["input_ids"]


def _progress(batches: Iterable[np.ndarray], verb: str, every_s: float) -> Iterator[np.ndarray]:
    progress = Progress(f"{verb} {{:,}} sequences", every_s)
    for batch in batches:
        yield batch
        progress.add(len(batch))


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
    lengths: np.ndarray, estimates: dict[str, Estimate], options: PackOptions, job: Job
) -> dict[str, dict[str, Any]]:
    """The rows, padding and steps of the same tokens, unpacked and under each algorithm."""
    *_, kept = cut(lengths, options)
    starts = np.arange(0, len(kept), job.batch_size)
    batched = int(np.maximum.reduceat(kept, starts) @ np.diff(starts, append=len(kept)))
    sizes = {
        "unpacked": (len(kept), len(kept) * options.max_length),
        "unpacked_dynamic": (len(kept), batched),
        **{name: (e.packs, e.packs * options.max_length) for name, e in estimates.items()},
    }
    return {
        name: {
            "rows": rows,
            "padding": 1 - int(kept.sum()) / positions if positions else 0.0,
            "steps_per_epoch": job.steps(rows),
        }
        for name, (rows, positions) in sizes.items()
    }


def _text(report: dict[str, Any], chosen: Estimate, options: PackOptions) -> str:
    lines = [", ".join(f"{name}: {count:,}" for name, count in report["input"].items()), ""]
    lines.append(f"{'length':>19}{'sequences':>14}")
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
