"""The compiled loops of `plan_step`. A *slot* is one micro-batch of one rank."""

import numpy as np

from .kernels import kernel

_CLOSE_ENOUGH = 1.0005  # The busiest rank's cost, over the mean.
_MOST_TRIALS = 10_000_000  # Of exchanges. It bounds the time where few of them fit.


@kernel
def place_evenly(
    lengths: np.ndarray,
    costs: np.ndarray,
    falling: np.ndarray,
    ranks: int,
    micros: int,
    max_tokens: int,
    slots: np.ndarray,
) -> bool:
    """Put each sample into the emptiest slot of the lightest rank with room. False if none has."""
    loads, filled = np.zeros(ranks), np.zeros((ranks, micros), np.int64)
    emptiest = np.zeros(ranks, np.int64)
    for sample in falling:
        best = -1
        for rank in range(ranks):
            fits = filled[rank, emptiest[rank]] + lengths[sample] <= max_tokens
            if fits and (best < 0 or loads[rank] < loads[best]):
                best = rank
        if best < 0:
            return False
        slots[sample] = best * micros + emptiest[best]
        loads[best] += costs[sample]
        filled[best, emptiest[best]] += lengths[sample]
        emptiest[best] = filled[best].argmin()
    return True


@kernel
def fill_empty(falling: np.ndarray, slots: np.ndarray, count: int) -> None:
    """Give each empty slot a sample from a slot that has several, the shortest samples first."""
    held, empty = np.bincount(slots, minlength=count), 0
    for sample in falling[::-1]:
        while empty < count and held[empty]:
            empty += 1
        if empty < count and held[slots[sample]] > 1:
            held[slots[sample]] -= 1
            slots[sample], held[empty] = empty, 1


@kernel
def even_out(
    lengths: np.ndarray,
    costs: np.ndarray,
    ranks: int,
    micros: int,
    max_tokens: int,
    slots: np.ndarray,
) -> None:
    """Lighten the busiest rank again and again, by moving a sample or by exchanging two."""
    loads, room = np.zeros(ranks), np.full(ranks * micros, max_tokens)
    held, owners = np.bincount(slots, minlength=ranks * micros), slots // micros
    for sample in range(len(slots)):
        loads[owners[sample]] += costs[sample]
        room[slots[sample]] -= lengths[sample]
    trials = 0
    while loads.max() > _CLOSE_ENOUGH * loads.mean() and trials < _MOST_TRIALS:
        busiest = loads.argmax()
        # The best step so far: by how much it lowers the higher of two loads, and what it moves.
        gain, given, taken, target = 0.0, -1, -1, -1
        for sample in [each for each in range(len(slots)) if owners[each] == busiest]:
            for slot in range(len(room) if held[slots[sample]] > 1 else 0):
                found = min(costs[sample], loads[busiest] - loads[slot // micros] - costs[sample])
                if found > gain and lengths[sample] <= room[slot]:
                    gain, given, taken, target = found, sample, -1, slot
            for other in range(len(slots)):
                less = costs[sample] - costs[other]
                found = min(less, loads[busiest] - loads[owners[other]] - less)
                if found > gain and lengths[sample] - lengths[other] <= room[slots[other]]:
                    gain, given, taken, target = found, sample, other, slots[other]
            trials += len(slots) + len(room)
            if gain > (loads[busiest] - loads.mean()) / 2 or trials >= _MOST_TRIALS:
                break
        if given < 0:
            return
        for sample, slot in ((taken, slots[given]), (given, target)):
            if sample >= 0:
                loads[owners[sample]] -= costs[sample]
                room[slots[sample]] += lengths[sample]
                held[slots[sample]] -= 1
                slots[sample], owners[sample] = slot, slot // micros
                loads[owners[sample]] += costs[sample]
                room[slot] -= lengths[sample]
                held[slot] += 1
