"""Warnings about a corpus that mixes badly, or reads or repeats too much."""

import numpy as np

from .index.source_index import SourceIndex
from .options import CorpusOptions
from .order.mixture import Era

_LEAST_PIECES_PER_CHUNK = 8
_MOST_BYTES_READ = 1.5  # For each byte used.
_MOST_QUIET_PASSES = 4  # In one epoch. Beyond about this many, repeated data stops helping.


def layout_warnings(indexes: dict[str, SourceIndex], options: CorpusOptions) -> list[str]:
    total = sum(index.nbytes for index in indexes.values())
    chunk_bytes = options.chunk_bytes
    if total <= chunk_bytes or options.part == "holdout":
        return []
    cuts = bool(options.weights) or len(indexes) > 1
    found, read, largest = [], 0.0, 0.0
    for name, index in indexes.items():
        nbytes, pieces = index.units["nbytes"], index.units["pieces"]
        seeks = np.array([known.reader.seeks_within_units for known in index.files])[index.file_of]
        unit = float(np.average(np.where(seeks, nbytes / pieces, nbytes), weights=nbytes))
        largest = max(largest, unit)
        # A piece costs what precedes it in its unit too, and each cut reads one more piece.
        cost = np.where(seeks, 1, (pieces + 1) / 2)
        read += float(nbytes @ cost) / total
        read += cuts * float(np.average(nbytes / pieces * cost, weights=nbytes)) / chunk_bytes
        if options.shuffle and unit * _LEAST_PIECES_PER_CHUNK > chunk_bytes:
            found.append(
                f"source {name!r} mixes poorly: its row groups or files take about {_mb(unit)} "
                f"when decoded, so chunks of chunk_bytes={_mb(chunk_bytes)} draw on only a few of "
                f"them. Unless its rows are in random order already, {_way_out(unit)}"
            )
    if read > _MOST_BYTES_READ:
        found.append(
            f"this corpus reads about {read:.1f} bytes for each one that it uses, because chunks "
            f"of chunk_bytes={_mb(chunk_bytes)} take parts of row groups or files of up to "
            f"{_mb(largest)}; {_way_out(largest)}"
        )
    return found


def repeat_warnings(era: Era, unit: str = "tokens") -> dict[str, str]:
    """Warnings about sources that repeat often or run out, by topic. Weights count in `unit`."""
    if not era.weights:
        return {}
    # An epoch can differ from the one before it only near the start of a phase.
    starts = {start // era.epoch_tokens for start in era.phase_starts}
    epochs = {epoch: era.passes_in(epoch) for epoch in sorted(starts | {n + 1 for n in starts})}
    found = {}
    for name in sorted(set(era.sizes) - set(era.max_passes)):
        many = [epoch for epoch in epochs if round(epochs[epoch][name], 2) > _MOST_QUIET_PASSES]
        for epoch in many[:1]:
            passes = epochs[epoch][name]
            found[f"source {name}"] = (
                f"source {name!r} is read {passes:,.1f} times in epoch {epoch}, so its rows "
                "repeat that often. To set a limit, or to confirm that you want this, pass it as "
                "Source(paths, max_passes=...)"
            )
    if (last := era.ends_after) is not None:
        found[f"end {last}"] = (
            f"the data ends after {last:,} {unit}, in epoch {max(0, last - 1) // era.epoch_tokens}"
            f" of {era.epoch_tokens:,} each, since every source has then reached its max_passes"
        )
    return found


def _way_out(unit: float) -> str:
    return (
        f"raise chunk_bytes to {_mb(unit * _LEAST_PIECES_PER_CHUNK)}, or write smaller row groups"
    )


def _mb(nbytes: float) -> str:
    return f"{nbytes / 2**20:,.3g} MB" if nbytes < 2**29 else f"{nbytes / 2**20:,.0f} MB"
