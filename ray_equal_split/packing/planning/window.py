"""Everything about one window that follows from its lengths. `Packer` and `estimate` share it."""

import hashlib
import zlib
from dataclasses import dataclass, replace

import numpy as np

from ..._runs import offsets_of, ranges
from ..counts import Counts
from ..options import PackOptions
from . import balance
from .plan import PackPlan, plan_packs


@dataclass(frozen=True, eq=False)
class WindowPlan:
    """Sequence `i` is `lengths[i]` tokens of input row `rows[i]`, after its first `skips[i]`."""

    rows: np.ndarray
    skips: np.ndarray
    lengths: np.ndarray
    positions: np.ndarray  # The lengths, rounded up to `align`.
    plan: PackPlan  # Its packs are in the order in which they leave.
    counts: Counts


def lay_out(row_lengths: np.ndarray, options: PackOptions) -> WindowPlan:
    rows, skips, lengths = cut(row_lengths, options)
    positions = lengths if options.align == 1 else lengths + -lengths % options.align
    plan = plan_packs(
        positions,
        options.capacity,
        algorithm=options.algorithm,
        max_sequences=options.max_sequences,
    )
    needed = plan.num_packs
    slack = options.capacity - int(plan.totals(positions).min(initial=options.capacity))
    run = options.balance or 1
    plan = balance.round_up(plan, positions, run, options.max_sequences)
    plan = _ordered(plan, positions, options)
    tokens = int(lengths.sum())
    counts = Counts(
        windows=1,
        rows=len(row_lengths),
        sequences=len(lengths),
        tokens=tokens,
        packs=plan.num_packs,
        empty=len(row_lengths) - int(np.count_nonzero(row_lengths)),
        overlong=int(np.count_nonzero(row_lengths > options.capacity)),
        lost_tokens=int(row_lengths.sum()) - tokens,
        slack=slack,
        extra_packs=plan.num_packs - needed,
        short_runs=int(plan.num_packs % run > 0),
    )
    return WindowPlan(rows, skips, lengths, positions, plan, counts)


def cut(lengths: np.ndarray, options: PackOptions) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The rows, skips and lengths of the sequences that remain, none empty and none overlong."""
    capacity = options.capacity
    longest = lengths.max(initial=0)
    if longest > capacity and options.overlong == "error":
        aligned = f" ({capacity} at align={options.align})" if capacity < options.max_length else ""
        raise ValueError(
            f"sequence of {longest:,} tokens in column {options.column!r} exceeds "
            f'max_length={options.max_length}{aligned}; pass overlong="truncate", "split" or "drop"'
        )
    if options.overlong == "split":
        pieces = -(-lengths // capacity)
        rows = np.repeat(np.arange(len(lengths)), pieces)
        skips = ranges(np.zeros_like(pieces), pieces) * capacity
    else:
        kept = lengths > 0
        if options.overlong == "drop":
            kept &= lengths <= capacity
        rows = np.flatnonzero(kept)
        skips = np.zeros_like(rows)
    return rows, skips, np.minimum(lengths[rows] - skips, capacity)


def _ordered(plan: PackPlan, positions: np.ndarray, options: PackOptions) -> PackPlan:
    """The plan with its packs grouped into runs of like cost, and shuffled."""
    packs = np.arange(plan.num_packs)
    run = options.balance or 1
    if run > 1:
        packs = np.argsort(-plan.totals(balance.cost(positions)), kind="stable")
    if options.shuffle:
        whole = plan.num_packs - plan.num_packs % run
        keys = _random_keys(whole, options.seed, positions).reshape(-1, run)
        # Each run is shuffled too, or rank 0 would always get the dearest pack of its step.
        runs = np.take_along_axis(packs[:whole].reshape(-1, run), keys.argsort(kind="stable"), 1)
        packs[:whole] = runs[keys[:, 0].argsort(kind="stable")].ravel()
    sizes = np.diff(plan.offsets)[packs]
    order = plan.order[ranges(plan.offsets[packs], sizes)]
    return replace(plan, order=order, offsets=offsets_of(sizes))


def _random_keys(count: int, seed: int, lengths: np.ndarray) -> np.ndarray:
    """Random numbers from a standard hash, since NumPy's streams may change between versions.

    The lengths are mixed in so that each window gets a shuffle of its own.
    """
    salt = f"{seed}/{zlib.crc32(lengths.astype('<i8', copy=False).data)}"
    return np.frombuffer(hashlib.shake_128(salt.encode()).digest(8 * count), "<u8")
