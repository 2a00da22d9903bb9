"""Where a training run is in its data, and what comes next. It is pure: no Ray, and no torch.

The coordinator says where a split is. The number of steps that are left and the end of the run
both follow from that one `Place`, so they cannot disagree with each other or with the state.
"""

from typing import NamedTuple

from .._common.runs import ceil_div


class Place(NamedTuple):
    """A point between two optimizer steps.

    >>> place = Place(epoch=0, row=8, following=2)
    >>> place.steps_left(rows=20, global_batch=8), place.in_next_epoch()
    (2, Place(epoch=2, row=0, following=3))

    Attributes:
        epoch: The epoch that the next step comes from, if it has a row left.
        row: How many rows of that epoch's stream have been handed out, over all ranks.
        following: The epoch that is read after it. `set_epoch` can make that any epoch.
    """

    epoch: int
    row: int
    following: int

    def is_before(self, end: int | None) -> bool:
        """Whether a run of so many epochs has something left to read."""
        return end is None or self.epoch < end

    def steps_left(self, rows: int, global_batch: int) -> int:
        """In its epoch, if that has so many `rows`."""
        return ceil_div(max(0, rows - self.row), global_batch)

    def after(self, steps: int, rows: int, global_batch: int) -> "Place":
        """The place after so many steps of its epoch, of which the last may be short."""
        return self._replace(row=min(rows, self.row + steps * global_batch))

    def in_next_epoch(self) -> "Place":
        return Place(self.following, 0, self.following + 1)
