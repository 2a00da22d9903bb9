"""Plans the packs of one window from its lengths. `Packer` and `estimate` both use this."""

import functools
import hashlib
import zlib
from dataclasses import dataclass, replace

import numpy as np

from ..._common.runs import ceil_div, offsets_of, ranges
from ..counts import TOLERATED_LOOSENESS, Counts
from ..options import PackOptions
from . import balance
from .cutting import Items, Sizes, aligned, cut_to_fit, end_to_end
from .plan import PackPlan, plan_packs


@dataclass(frozen=True, eq=False)
class WindowPlan:
    """The packs of one window."""

    items: Items
    costs: np.ndarray  # Of each item's attention.
    plan: PackPlan  # Of the items. Its packs are in the order in which they leave.
    counts: Counts


def lay_out(sizes: Sizes, options: PackOptions) -> WindowPlan:
    items = (end_to_end if options.algorithm == "concat" else cut_to_fit)(sizes, options)
    own = aligned(items.lengths, options)

    positions = items.per_item(np.add, own)
    costs = items.per_item(np.add, balance.cost(own, items.shared))
    limits = [(sizes.budgets[name][items.rows], most) for name, most in options.budgets.items()]
    max_sequences = options.max_sequences
    if max_sequences and (items.group_sizes is not None or options.algorithm == "bucket"):
        limits.append((items.per_item(np.add, np.ones_like(own)), max_sequences))
        max_sequences = None

    packed = functools.partial(
        plan_packs, positions, options.capacity, max_sequences=max_sequences, budgets=limits
    )
    if options.algorithm == "concat":
        plan = _in_order(positions, options)
    elif options.algorithm == "bucket":
        plan = _buckets(items, own, limits, options)
    else:
        plan = packed(algorithm=options.algorithm)
    needed, avoidable = plan.num_packs, 0
    if options.budgets and options.algorithm == "ffd":
        bounds = [(positions, options.capacity), *limits]
        least = max(ceil_div(int(uses.sum()), most) for uses, most in bounds)
        if needed - least > TOLERATED_LOOSENESS * needed:
            avoidable = needed - packed(algorithm="tight").num_packs
    slack = options.capacity - int(plan.totals(positions).min(initial=options.capacity))
    run = options.balance or 1
    plan = balance.round_up(plan, positions, run, max_sequences, limits, costs)
    plan = _ordered(plan, positions, costs, options)
    tokens = int(items.lengths.sum())
    shared = int(items.shared.sum())
    counts = Counts(
        windows=1,
        rows=len(sizes.lengths),
        sequences=len(items.lengths),
        tokens=tokens,
        packs=plan.num_packs,
        empty=len(sizes.lengths) - int(np.count_nonzero(sizes.lengths)),
        overlong=items.overlong,
        lost_tokens=int(sizes.lengths.sum()) - tokens - shared,
        slack=slack,
        extra_packs=plan.num_packs - needed,
        short_runs=int(plan.num_packs % run > 0),
        padded=0 if sizes.padded is None else int(sizes.padded.sum()),
        avoidable_packs=avoidable,
        shared_tokens=shared,
    )
    return WindowPlan(items, costs, plan, counts)


def _in_order(positions: np.ndarray, options: PackOptions) -> PackPlan:
    """Packs of pieces that were cut at every multiple of the capacity."""
    edges = offsets_of(positions)
    offsets = np.flatnonzero((edges % options.capacity == 0) | (edges == edges[-1]))
    return PackPlan(np.arange(len(positions)), offsets, int(edges[-1]), options.capacity)


def _buckets(
    items: Items, positions: np.ndarray, limits: list[tuple[np.ndarray, int]], options: PackOptions
) -> PackPlan:
    """Runs of items by falling length, in which sequences x the longest fits the capacity."""
    longest = items.per_item(np.maximum, positions)
    total = items.per_item(np.add, positions)
    order = np.argsort(-longest, kind="stable")
    rows = offsets_of(items.per_item(np.add, np.ones_like(positions))[order])
    filled = offsets_of(total[order])
    used = [(offsets_of(uses[order]), most) for uses, most in limits]
    most_padding = min(options.capacity // 48, 5 * int(filled[-1]) // max(1, len(order)))
    offsets = [0]
    while (start := offsets[-1]) < len(order):
        width = int(longest[order[start]])
        caps = [(rows, options.capacity // width), *used]
        stop = min(int(sums.searchsorted(sums[start] + most, "right")) - 1 for sums, most in caps)
        # Among the rare, long sequences a full bucket would be mostly padding, so it ends early.
        padding = (rows[start + 1 : stop + 1] - rows[start]) * width
        padding -= filled[start + 1 : stop + 1] - filled[start]
        offsets.append(start + max(1, int(np.count_nonzero(padding <= most_padding))))
    return PackPlan(order, np.array(offsets), int(filled[-1]), options.capacity)


def _ordered(
    plan: PackPlan, positions: np.ndarray, costs: np.ndarray, options: PackOptions
) -> PackPlan:
    """The plan with its packs grouped into runs of like cost, and shuffled."""
    packs = np.arange(plan.num_packs)
    run = options.balance or 1
    if run > 1:
        packs = np.argsort(-plan.totals(costs), kind="stable")
    if options.shuffle:
        whole = plan.num_packs - plan.num_packs % run
        whole -= options.algorithm == "concat" and whole > 0  # Its part-filled pack stays last.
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
