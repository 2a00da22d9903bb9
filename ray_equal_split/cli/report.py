"""What the `plan` command says of packing a corpus's first epoch."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np
import pyarrow as pa
from tabulate import tabulate

from .._common.arrow import is_list, values_of
from .._common.names import IGNORED, LABELS
from .._common.runs import ceil_div
from ..corpus.chunk.making import make_chunk
from ..corpus.chunk.stages import Ending
from ..corpus.corpus import Corpus
from ..corpus.options import UNNAMED
from ..corpus.parallel import with_progress
from ..packing.arrow.packer import Packer
from ..packing.options import BIN_PACKING, PackOptions
from ..packing.planning.cutting import Sizes, cut_to_fit
from ..packing.planning.steps import Estimate, Job, estimate_windows
from ..text.tokenizer import ExampleTokenizer


def packing_report(
    corpus: Corpus, examples: ExampleTokenizer | None, options: PackOptions, job: Job
) -> tuple[dict[str, Any], str]:
    """As JSON, and as text."""
    windows, unscored = _read(corpus, options)
    lengths = np.concatenate([np.zeros(0, np.int64), *(sizes.lengths for sizes in windows)])
    if not (tokens := int(lengths.sum())):
        raise ValueError(f"found no tokens in {', '.join(corpus.indexes[UNNAMED].paths)}")
    # The others are only there to compare with, and must not refuse what the chosen one takes.
    lenient = replace(options, overlong="split") if options.algorithm == "concat" else options
    estimates = {
        algorithm: estimate_windows(
            with_progress(windows, f"Planning by {algorithm}"),
            replace(lenient, algorithm=algorithm),
            job,
        )
        for algorithm in dict.fromkeys([*BIN_PACKING, options.algorithm])
    }
    chosen, files = estimates[options.algorithm], corpus.indexes[UNNAMED].files
    if invalid := examples.dropped if examples else 0:
        chosen.warnings.append(f"left out {invalid:,} invalid examples")
    if blank := examples.blank if examples else 0:
        chosen.warnings.append(f"left out {blank:,} blank rows")
    report = {
        **asdict(chosen),
        "input": {"files": len(files), "sequences": len(lengths), "tokens": tokens},
        "scored_share": (tokens - unscored) / tokens,
        "shareable_tokens": sum(int(each.groups.shared.sum()) for each in windows if each.groups),
        "invalid": invalid,
        "histogram": _histogram(lengths),
        "layouts": _layouts(windows, estimates, lenient, job),
    }
    return report, _text(report, chosen, options)


def _read(corpus: Corpus, options: PackOptions) -> tuple[list[Sizes], int]:
    """The sizes of the rows in each window that a job would pack, and their unscored tokens."""
    # It always finds what could be shared. The options of the estimate say whether it is.
    packer = Packer(**asdict(replace(options, algorithm="ffd", share_prefix=True)))
    windows, unscored = list[Sizes](), []

    def measure(table: pa.Table, order: np.ndarray | None) -> list[pa.Table]:
        prepared = packer.prepare(table)
        windows.extend(packer.window_sizes(prepared, order))
        if LABELS in prepared.column_names and is_list(prepared[LABELS].type):
            unscored.append(np.count_nonzero(values_of(prepared[LABELS]).to_numpy() == IGNORED))
        return [table[:0]]

    recipe = replace(corpus.recipe, ending=Ending("plan", measure, {}, options.window))
    for chunk in with_progress(corpus.chunks(0, 0), "Reading chunks"):
        list(make_chunk(recipe, chunk))
    return windows, int(sum(unscored))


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
    windows: list[Sizes], estimates: dict[str, Estimate], options: PackOptions, job: Job
) -> dict[str, dict[str, Any]]:
    """The rows, padding and steps of the same tokens, unpacked and under each algorithm."""
    cut = (cut_to_fit(sizes, options) for sizes in windows)
    kept = np.concatenate([items.lengths + items.shared for items in cut])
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
    head = f"{counts}\nscored: {report['scored_share']:.1%} of the tokens"
    if report["shareable_tokens"] and not options.share_prefix:
        saved = report["shareable_tokens"] / report["input"]["tokens"]
        head += f"\n--share-prefix would save {saved:.1%} of the tokens"
    bins = [row.values() for row in report["histogram"]]
    most = max(count for *_, count in bins)
    bars = [(f"{a:,} to {b:,}", count, "#" * ceil_div(40 * count, most)) for a, b, count in bins]
    names = {
        "unpacked": f"unpacked, padded to {options.max_length:,}",
        "unpacked_dynamic": "unpacked, padded in each batch",
    }
    layouts = [
        (names.get(name, f"packed, {name}"), *row.values())
        for name, row in report["layouts"].items()
    ]
    paragraphs = (
        head,
        tabulate(bars, ("length", "sequences", ""), "plain", intfmt=",", colalign=["right"]),
        tabulate(layouts, ("", "rows", "padding", "steps"), "plain", floatfmt=".2%", intfmt=","),
        f'With algorithm="{options.algorithm}", overlong="{options.overlong}":\n{chosen}',
    )
    return "\n\n".join(paragraphs)
