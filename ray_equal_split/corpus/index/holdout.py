"""Which rows of a file are held out. It is part of the stored format.

The choice follows from the file's content and the share alone, so no option and no other file can
move a row from one part to the other. The rows lie in a few runs that are spread evenly over the
file, so a small holdout touches few pieces.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from ..._common.chance import random_key
from ..._common.runs import nth_share
from ..formats.base import Reader, Unit, hash_ends
from ..formats.ranges import RangeReader

_MOST_RUNS = 16  # In a file.

# If a file does not say how many rows it has, the runs are chosen among the rows of some windows.
_WINDOWS = 32
_ROWS_SEEN_PER_HELD = 16  # With more, the lengths of the rows have less effect on their count.
_LEAST_SEEN_BYTES, _MOST_SEEN_BYTES = 1 << 16, 1 << 26

Runs = list[tuple[int, int]]  # Each is a start and a stop, in the terms of `Reader.places`.


def held_runs(reader: Reader, units: Sequence[Unit], share: float) -> Runs:
    """The places in a file whose rows are held out."""
    file = reader.file
    key = random_key((reader.mark() if reader.has_footer else hash_ends(file)).hex(), "holdout")
    exact = Fraction(str(share))
    if not isinstance(reader, RangeReader):
        return choose_runs(sum(unit.rows for unit in units), exact, key)

    held_bytes = math.ceil(file.size * exact)
    if held_bytes >= _MOST_SEEN_BYTES:  # So many bytes hold their share of the rows.
        return choose_runs(file.size, exact, key)
    seen = min(
        max(_ROWS_SEEN_PER_HELD * held_bytes, _LEAST_SEEN_BYTES), _MOST_SEEN_BYTES, file.size
    )
    windows = [(0, file.size)] if seen == file.size else _windows(file.size, seen)
    starts = [reader.row_starts(*window) for window in windows]
    seen = sum(stop - start for start, stop in windows)
    runs = choose_runs(sum(map(len, starts)), min(Fraction(1), exact * file.size / seen), key)
    places, before = [], 0
    for rows, (_, end) in zip(starts, windows, strict=True):
        edges = [*rows.tolist(), end]
        for run in runs:
            start, stop = (min(max(0, edge - before), len(rows)) for edge in run)
            if start < stop:
                places.append((edges[start], edges[stop]))
        before += len(rows)
    return places


def choose_runs(rows: int, share: Fraction, key: int) -> Runs:
    """Runs that hold `share` of so many rows, one in each of some equal stretches of them.

    The `key` rounds their total up or down, so that many small files together have their share too.
    """
    held = math.floor(rows * share + Fraction(key, 2**64))
    count = min(max(1, (math.isqrt(held) + 1) // 2), _MOST_RUNS, held)
    runs = []
    for number in range(count):
        held_before, held_after = nth_share(held, number, count)
        least, most = nth_share(rows - held, number, count)
        others_before = least + random_key(key, number) % (most - least + 1)
        runs.append((others_before + held_before, others_before + held_after))
    return runs


def _windows(size: int, seen: int) -> Runs:
    """Ranges of about `seen` bytes in all, each in the middle of an equal stretch of the file."""
    width = seen // _WINDOWS
    starts = ((size * (2 * number + 1) - seen) // (2 * _WINDOWS) for number in range(_WINDOWS))
    return [(start, start + width) for start in starts]


def held_before(runs: Runs, places: np.ndarray) -> np.ndarray:
    """For each of `places`, how many places before it are held out."""
    return sum((np.clip(places, *run) - run[0] for run in runs), np.zeros_like(places))


def are_held(runs: Runs, places: np.ndarray) -> np.ndarray:
    return np.searchsorted(np.ravel(runs), places, "right") % 2 == 1
