"""Divides the samples of one step among the ranks, for reinforcement learning."""

import numpy as np
from numpy.typing import ArrayLike

from ..._common.checks import whole_number
from ..._common.runs import ceil_div, offsets_of
from .balance import cost
from .plan import as_array, plan_packs


def plan_step(lengths: ArrayLike, ranks: int, max_tokens: int) -> list[list[list[int]]]:
    """Divide a step's samples into micro-batches. `step[rank][micro]` lists their indices.

    Every rank gets the same number of micro-batches, as few as fit, and nearly the same cost, which
    counts tokens and attention as `pack`'s `balance` does. A micro-batch is empty only if there are
    too few samples. The plan depends on the arguments alone, so each rank can compute it.

    >>> plan_step([9, 8, 5, 4, 3, 3], ranks=2, max_tokens=10)
    [[[0], [3, 5]], [[1], [2, 4]]]

    Args:
        lengths: Each sample's tokens.
        ranks: How many data-parallel ranks there are.
        max_tokens: The most tokens in one micro-batch.
    """
    from .step_kernels import even_out, fill_empty, place_evenly

    ranks = whole_number("ranks", ranks)
    max_tokens = whole_number("max_tokens", max_tokens)
    lengths = as_array("lengths", lengths)
    if not len(lengths):
        return [[] for _ in range(ranks)]
    if not 0 <= lengths[worst := lengths.view(np.uint64).argmax()] <= max_tokens:
        raise ValueError(
            f"lengths[{worst}] is {lengths[worst]:,}, outside 0 to max_tokens={max_tokens}"
        )
    max_tokens = min(max_tokens, max(1, int(lengths.sum())))
    costs = cost(lengths.astype(np.float64))
    falling = np.argsort(-lengths, kind="stable")
    slots = np.empty(len(lengths), np.int64)  # Micro-batch `m` of rank `r` is `r * micros + m`.

    micros = max(1, ceil_div(int(lengths.sum()), ranks * max_tokens))  # No fewer can do.
    if not place_evenly(lengths, costs, falling, ranks, micros, max_tokens, slots):
        packs = plan_packs(lengths, max_tokens, algorithm="tight")
        least, micros = micros, ceil_div(packs.num_packs, ranks)
        if micros == least or not place_evenly(
            lengths, costs, falling, ranks, micros, max_tokens, slots
        ):
            slots[packs.order] = np.repeat(
                _deal(packs.totals(costs), ranks, micros), np.diff(packs.offsets)
            )
    fill_empty(falling, slots, ranks * micros)
    even_out(lengths, costs, ranks, micros, max_tokens, slots)

    edges = offsets_of(np.bincount(slots, minlength=ranks * micros)).tolist()
    samples = np.argsort(slots, kind="stable").tolist()
    # The dearest come first on every rank, since sharded models wait for each other in each one.
    by_cost = np.argsort(
        -np.bincount(slots, costs, ranks * micros).reshape(ranks, -1), kind="stable"
    )
    in_order = (by_cost + micros * np.arange(ranks)[:, None]).tolist()
    return [[samples[edges[slot] : edges[slot + 1]] for slot in own] for own in in_order]


def _deal(pack_costs: np.ndarray, ranks: int, micros: int) -> np.ndarray:
    """A slot for each pack. In each round the dearest pack goes to the rank with the least."""
    slots = np.empty(len(pack_costs), np.int64)
    loads = np.zeros(ranks)
    falling = np.argsort(-pack_costs, kind="stable")
    for micro in range(micros):
        packs = falling[micro * ranks : (micro + 1) * ranks]
        takers = np.argsort(loads, kind="stable")[: len(packs)]
        slots[packs] = takers * micros + micro
        loads[takers] += pack_costs[packs]
    return slots
