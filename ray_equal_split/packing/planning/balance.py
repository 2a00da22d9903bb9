"""Attention cost, and runs of packs that cost nearly the same."""

import dataclasses
import heapq
from collections.abc import Sequence

import numpy as np

from ..._common.runs import offsets_of
from .plan import PackPlan

# At this length attention costs as much as the rest of a transformer that is 4,096 wide.
BREAK_EVEN = 49_152


def cost(lengths: np.ndarray, shared: np.ndarray | int = 0) -> np.ndarray:
    """`len + len² / BREAK_EVEN`, scaled to integers so that every machine sorts it alike.

    A sequence also attends to the `shared` tokens before its own, whose other work is done once.
    """
    return lengths * (lengths + 2 * shared + BREAK_EVEN)


def idle_share(
    costs: np.ndarray, world_size: int, step_rows: int | None = None, in_turn: bool = True
) -> float:
    """The share of time that ranks wait for the slowest in each step.

    A step's packs go to the ranks `in_turn`, or else each rank takes one slice of them.
    """
    step_rows = step_rows or world_size
    if not (steps := len(costs) // step_rows):
        return 0.0
    dealt = costs[: steps * step_rows].reshape(steps, step_rows)
    turns = np.arange(step_rows) % world_size
    work = np.zeros((world_size, steps))
    np.add.at(work, turns if in_turn else np.sort(turns), dealt.T)
    return float(max(0, 1 - work.mean() / work.max(axis=0).mean()))


def round_up(
    plan: PackPlan,
    lengths: np.ndarray,
    run: int,
    max_sequences: int | None,
    budgets: Sequence[tuple[np.ndarray, int]] = (),
    costs: np.ndarray | None = None,
) -> PackPlan:
    """Spread the plan over a multiple of `run` packs, if it has enough sequences for that.

    The new packs are filled from the cheapest old ones. At least a whole run of those give, so
    that no step is left nearly empty.
    """
    extra = -plan.num_packs % run
    if not extra or plan.num_packs + extra > len(lengths):
        return plan
    costs = cost(lengths) if costs is None else costs
    uses = np.array([uses for uses, _ in budgets], np.int64).reshape(len(budgets), len(lengths)).T
    room = np.tile(np.array([most for _, most in budgets], np.int64), (extra, 1))
    pack_costs = plan.totals(costs)
    sizes = np.diff(plan.offsets)
    by_cost = np.argsort(pack_costs, kind="stable")
    can_give = by_cost[sizes[by_cost] > 1][: 2 * run - extra]

    # The dearest giver hands its last sequence, a short one, to the cheapest taker, until that
    # no longer helps. Empty takers are the cheapest, so each of them gets a sequence.
    givers = sorted((-int(pack_costs[p]), int(p), int(plan.offsets[p + 1]) - 1) for p in can_give)
    takers = [(0, plan.num_packs + i, 0, 0) for i in range(extra)]
    pack_at = np.repeat(np.arange(plan.num_packs), sizes)
    while givers:
        debt, giver, last = heapq.heappop(givers)
        load, taker, filled, held = takers[0]
        sequence = plan.order[last]
        moved = int(costs[sequence])
        filled += int(lengths[sequence])
        fits = filled <= plan.max_length and held != max_sequences
        if load + moved < -debt and fits and (uses[sequence] <= room[taker - plan.num_packs]).all():
            room[taker - plan.num_packs] -= uses[sequence]
            pack_at[last] = taker
            heapq.heapreplace(takers, (load + moved, taker, filled, held + 1))
            heapq.heappush(givers, (debt + moved, giver, last - 1))
    order = plan.order[np.argsort(pack_at, kind="stable")]
    return dataclasses.replace(plan, order=order, offsets=offsets_of(np.bincount(pack_at)))
