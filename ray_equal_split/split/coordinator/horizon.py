"""Says when the coordinator may forget an epoch's oldest blocks.

It keeps a record of each block, so that it can make a state for any step. Without forgetting, its
memory would grow with the length of the epoch.
"""

from collections.abc import Iterable

_BLOCKS_BETWEEN_LOOKS = 1024


class Horizon:
    """Follows the rows that each split has handed to its caller, as its reports give them.

    Nobody asks for a state before those. A report may overtake such a request, so the horizon stays
    one look behind what all splits have passed.
    """

    def __init__(self) -> None:
        self._consumed: dict[int, int] = {}
        self._blocks = self._passed = self._awaited = 0

    def report(self, split: int, rows: int) -> None:
        self._consumed[split] = max(rows, self._consumed.get(split, 0))

    def advance(self, blocks: int, splits: Iterable[int], dealt: int) -> int | None:
        """Count more blocks. Now and then it returns a count of rows before which all can go.

        `dealt` is how many rows the leader of the `splits` has been given.
        """
        self._blocks += blocks
        if self._blocks < _BLOCKS_BETWEEN_LOOKS:
            return None
        self._blocks = 0
        if any(self._consumed.get(split, 0) < self._awaited for split in splits):
            return None
        horizon, self._passed, self._awaited = self._passed, self._awaited, dealt
        return horizon or None
