"""Bin packing in several dimensions: tokens, and budgets such as images. All in integers."""

import numpy as np

from ..._common.runs import ceil_div, offsets_of
from .kernels import kernel

_SCALE = 1 << 20  # A full pack, in each dimension.
_PACKS_AT_ONCE = 64  # `"tight"` compares each item with this many packs.


def plan_within(limits: list[tuple[np.ndarray, int]], tight: bool) -> tuple[np.ndarray, np.ndarray]:
    """A plan's order and offsets. Each limit is what every item uses and the most in a pack."""
    most = np.array([min(most, max(1, int(uses.sum()))) for uses, most in limits], np.int64)
    ranked = _falling(limits[0][0])
    uses = np.stack([uses[ranked] for uses, _ in limits], axis=1)
    packs = _first_fit(uses, most)
    if tight and packs.max() >= (bound := int(ceil_div(uses.sum(axis=0), most).max())):
        packs = min(packs, _by_match(uses, most, bound), key=np.max)
    sizes = np.bincount(packs)
    return ranked[_falling(-packs)], offsets_of(sizes[sizes > 0])


def _falling(keys: np.ndarray) -> np.ndarray:
    """A stable argsort by falling key. Sorting plain numbers is several times as fast."""
    bits, top = len(keys).bit_length(), int(keys.max())
    if (top - int(keys.min())).bit_length() + bits > 62:
        return np.argsort(-keys, kind="stable")
    return np.sort((top - keys) << bits | np.arange(len(keys))) & ((1 << bits) - 1)


def _first_fit(uses: np.ndarray, most: np.ndarray) -> np.ndarray:
    """Each item's pack, for items by falling length."""
    leaves = 1 << max(0, len(uses) - 1).bit_length()
    least = np.full((2 * leaves, len(most)), np.iinfo(np.int64).max)
    least[leaves : leaves + len(uses)] = uses
    packs = np.empty(len(uses), np.int64)
    _fill_in_turn(least, most, packs)
    return packs


def _by_match(uses: np.ndarray, most: np.ndarray, bound: int) -> np.ndarray:
    """Open `bound` packs, and put each item where the room left is most like it."""
    shares = uses * _SCALE // most
    order = _falling(shares.sum(axis=1))
    packs = np.full(len(uses), -1)
    _match(uses, shares, most, order, bound, max(1, bound // _PACKS_AT_ONCE), packs)
    if len(left := np.flatnonzero(packs < 0)):
        packs[left] = bound + _first_fit(uses[left], most)
    return packs


@kernel
def _fill_in_turn(least: np.ndarray, most: np.ndarray, packs: np.ndarray) -> None:
    """Fill one pack at a time with the first items that fit, which is what first fit comes to.

    `least` is a tree over the items: a node has the least that any item below it uses.
    """
    leaves, dimensions = len(least) // 2, len(most)
    for node in range(leaves - 1, 0, -1):
        for d in range(dimensions):
            least[node, d] = min(least[2 * node, d], least[2 * node + 1, d])
    room, placed, pack = most.copy(), 0, 0
    while placed < len(packs):
        room[:] = most
        node = 1
        while node:
            fits = True
            for d in range(dimensions):
                fits &= least[node, d] <= room[d]
            if fits and node < leaves:
                node *= 2
                continue
            if fits:
                packs[node - leaves] = pack
                placed += 1
                for d in range(dimensions):
                    room[d] -= least[node, d]
                    least[node, d] = np.iinfo(np.int64).max
                    above = node >> 1
                    while above:
                        lowest = min(least[2 * above, d], least[2 * above + 1, d])
                        if lowest == least[above, d]:
                            break
                        least[above, d] = lowest
                        above >>= 1
            while node & 1:  # Up to the next subtree on the right, or out of the tree.
                node >>= 1
            node += node > 0
        pack += 1


@kernel
def _match(
    uses: np.ndarray,
    shares: np.ndarray,
    most: np.ndarray,
    order: np.ndarray,
    bound: int,
    groups: int,
    packs: np.ndarray,
) -> None:
    """The packs form groups. An item is matched within the roomier of two of those."""
    dimensions = len(most)
    room, left = np.empty((dimensions, bound), np.int64), np.full((dimensions, bound), _SCALE)
    spare = np.zeros((dimensions, groups), np.int64)
    edges = np.arange(groups + 1) * bound // groups
    for d in range(dimensions):
        room[d] = most[d]
        spare[d] = np.diff(edges) * _SCALE
    scores = np.empty(bound // groups + 1, np.int64)
    for turn, item in enumerate(order):
        group, other, lead = turn % groups, turn * 7919 // 3 % groups, 0
        for d in range(dimensions):
            lead += shares[item, d] * (spare[d, other] - spare[d, group])
        group = other if lead > 0 else group
        first, count = edges[group], edges[group + 1] - edges[group]
        scores[:count] = 0
        for d in range(dimensions):
            use, share = uses[item, d], shares[item, d]
            rooms, lefts = room[d, first : first + count], left[d, first : first + count]
            for i in range(count):
                scores[i] += share * lefts[i] if rooms[i] >= use else -(1 << 50)
        best = scores[:count].argmax()
        if scores[best] >= 0:
            packs[item] = first + best
            for d in range(dimensions):
                room[d, first + best] -= uses[item, d]
                left[d, first + best] -= shares[item, d]
                spare[d, group] -= shares[item, d]
