"""The compiled loops.

Sequences of one length are interchangeable, so the planner works on a histogram: a *kind* is a
distinct length, and kinds are numbered from the longest down. It fills one pack at a time with the
longest sequence that still fits, which gives the same packs as first-fit decreasing, and then
repeats that *pattern* for as long as its kinds last.

Callers always pass the same array types, so that each kernel is compiled once. They also allocate
the large arrays, because NumPy asks for huge pages and Numba does not.
"""

from collections.abc import Callable
from typing import Any

import numba
import numba.extending
import numpy as np
from numba.core import cgutils


def intrinsic(function: Callable[..., Any]) -> Callable[..., Any]:
    """Numba's `intrinsic`, with no static type: kernels call one without its first parameter."""
    return numba.extending.intrinsic(function)


def kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    try:
        return numba.njit(function, nogil=True, cache=True)
    except RuntimeError:  # No folder to cache in is writable, so each process compiles.
        return numba.njit(function, nogil=True)


@kernel
def counting_sort(
    lengths: np.ndarray, longest: int, ranked: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Fill `ranked` with the indices by falling length. Returns each kind's size and count."""
    table = np.zeros(longest + 1, np.uint32)
    for length in lengths.view(np.uint64):  # Unsigned indices skip the check for negative ones.
        table[length] += 1
    sizes = np.empty(min(longest, len(lengths)) + 1, np.int64)
    counts = np.empty_like(sizes)
    kinds = position = 0
    for size in range(longest, -1, -1):
        count = table[size]
        table[size] = position
        position += count
        sizes[kinds], counts[kinds] = size, count
        kinds += count > 0
    for index, length in enumerate(lengths.view(np.uint64)):
        ranked[table[length]] = index
        table[length] += 1
    return sizes[:kinds], counts[:kinds]


@kernel
def fill_packs(
    ranked: np.ndarray,
    sizes: np.ndarray,
    counts: np.ndarray,
    capacity: int,
    max_sequences: int,
    exact_room: int,
    order: np.ndarray,
    offsets: np.ndarray,
) -> int:
    """Write a plan's `order` and `offsets`, and return its number of packs.

    A pattern is completed by subset sum as soon as it has no more than `exact_room` to fill.
    """
    kinds = len(sizes)
    pattern = np.empty(len(ranked), np.int64)
    left = counts.copy()
    cursor = np.empty(kinds, np.uint32)  # Where each kind's next sequence is in `ranked`.
    skip = np.empty(kinds, np.int64)
    copies = np.zeros(kinds, np.int64)
    position = 0
    for kind in range(kinds):
        cursor[kind] = position
        position += counts[kind]
        skip[kind] = kind + 1
    reached = np.empty(exact_room // 64 + 1, np.uint64)
    via = np.empty(exact_room + 1, np.int64)

    offsets[0] = packs = placed = longest = 0
    while placed < len(ranked):
        kind = longest = _in_stock(left, skip, longest)
        room, size, solve = capacity, 0, True
        while kind < kinds and size < max_sequences:
            pattern[size] = kind
            size += 1
            left[kind] -= 1
            room -= sizes[kind]
            if solve and 0 < room <= exact_room:
                solve = False
                total = _subset_sum(sizes, left, skip, room, reached, via)
                end = size
                while total:
                    pattern[end] = via[total]
                    total -= sizes[via[total]]
                    end += 1
                while size < end <= max_sequences:  # A solution with too many is left unused.
                    left[pattern[size]] -= 1
                    room -= sizes[pattern[size]]
                    size += 1
            kind = _in_stock(left, skip, _first_fitting(sizes, room, kind))

        repeats = _repeat(pattern[:size], left, copies)
        for _ in range(1 + repeats):
            for i in range(size):
                slot = np.uint64(pattern[i])
                order[np.uint64(placed + i)] = ranked[cursor[slot]]
                cursor[slot] += 1
            placed += size
            packs += 1
            offsets[packs] = placed
    return packs


@kernel
def _repeat(pattern: np.ndarray, left: np.ndarray, copies: np.ndarray) -> int:
    """Take the pattern out of `left` as many more times as it goes. `copies` is zeroed scratch."""
    for kind in pattern:
        if left[kind] == 0:
            return 0
    for kind in pattern:
        copies[kind] += 1
    repeats = left[pattern[0]]
    for kind in pattern:
        repeats = min(repeats, left[kind] // copies[kind])
    for kind in pattern:
        left[kind] -= repeats
        copies[kind] = 0
    return repeats


@kernel
def _first_fitting(sizes: np.ndarray, room: int, start: int) -> int:
    """The first kind from `start` on that is no longer than `room`."""
    if sizes[start] <= room:
        return start
    span = len(sizes) - start
    while span > 1:  # A binary search with no branch to mispredict.
        half = span >> 1
        start += half * (sizes[np.uint64(start + half)] > room)
        span -= half
    return start + 1


@kernel
def _in_stock(left: np.ndarray, skip: np.ndarray, kind: int) -> int:
    """The first kind from `kind` on that is not used up. `skip` remembers the gaps crossed."""
    found = kind
    while found < len(left) and left[found] == 0:
        found = skip[found]
    while kind < found:
        following = skip[kind]
        skip[kind] = found
        kind = following
    return found


@kernel
def _subset_sum(
    sizes: np.ndarray,
    left: np.ndarray,
    skip: np.ndarray,
    room: int,
    reached: np.ndarray,
    via: np.ndarray,
) -> int:
    """The largest total within `room` that the sequences left can make.

    Bit `t` of `reached` says that the total `t` can be made, and `via[t]` is the kind that was
    added last to make it. Long kinds are tried first, which saves the short ones for later gaps.
    """
    top = room >> 6
    reached[: top + 1] = 0
    reached[0] = 1
    within = ~np.uint64(0) >> np.uint64(63 - (room & 63))
    best = 0
    kind = _in_stock(left, skip, _first_fitting(sizes, room, 0))
    while kind < len(sizes) and sizes[kind] > 0:
        size = sizes[kind]
        words, bits = size >> 6, np.uint64(size & 63)
        for _ in range(left[kind]):
            rest = room - size
            if reached[rest >> 6] >> np.uint64(rest & 63) & np.uint64(1):
                via[room] = kind
                return room
            grew = False
            word = top
            while word >= words:
                new = reached[word - words] << bits
                if bits and word > words:
                    new |= reached[word - words - 1] >> (np.uint64(64) - bits)
                new &= ~reached[word] & (within if word == top else ~np.uint64(0))
                reached[word] |= new
                while new:
                    total = (word << 6) + _trailing_zeros(new)
                    via[total] = kind
                    best = max(best, total)
                    new &= new - np.uint64(1)
                    grew = True
                # No total lies between 0 and `size`, so none is new between it and its double.
                word = words if words < word <= 2 * words else word - 1
            if not grew:
                break
        kind = _in_stock(left, skip, kind + 1)
    return best


@kernel
def copy_runs(
    source: np.ndarray, starts: np.ndarray, sizes: np.ndarray, out: np.ndarray, targets: np.ndarray
) -> None:
    """Copy the bytes `source[start : start + size]` to `out[target : target + size]`."""
    for i in range(len(starts)):
        _memcpy(out.ctypes.data + targets[i], source.ctypes.data + starts[i], sizes[i])


@kernel
def count_leading(values: np.ndarray, value: Any, starts: np.ndarray, counts: np.ndarray) -> None:
    """Lower each of `counts` to the number of values from its start on that equal `value`."""
    for i in range(len(counts)):
        run, same = values[starts[i] : starts[i] + counts[i]], 0
        while same < len(run) and run[np.uint64(same)] == value:
            same += 1
        counts[i] = same


@kernel
def count_equal(values: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> None:
    """Lower each of `counts` to the number of values that its run and the one before begin with."""
    for i in range(1, len(counts)):
        run, before = values[starts[i] : starts[i] + counts[i]], values[starts[i - 1] :]
        differs = False  # Mostly they agree, and a loop with no exit is vectorized.
        for place in range(len(run)):
            differs |= run[place] != before[place]
        if differs:
            counts[i] = (run != before[: len(run)]).argmax()


@intrinsic
def _trailing_zeros(typing_context: Any, word: Any) -> tuple[Any, Any]:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return numba.int64(numba.uint64), emit


@intrinsic
def _memcpy(typing_context: Any, target: Any, source: Any, size: Any) -> tuple[Any, Any]:
    """C's `memcpy` on addresses. Numba compiles a slice assignment to a much slower loop."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(address, cgutils.voidptr_t) for address in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return numba.void(numba.intp, numba.intp, numba.intp), emit
