"""What the coordinator and a split tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from .._common.runs import ceil_div
from .dealing.lanes import Lanes

REPORT_EVERY_S = 1.0

Changes = dict[str, Any]  # Of the options, for one epoch. Every split asks for the same.
EVERY_ROW: Changes = {"equal": True, "remainder": "pad"}


def report_every_s(n: int) -> float:
    """Reports from many splits come more rarely, or they would fill the coordinator's time."""
    return REPORT_EVERY_S * ceil_div(n, 512)


class Span(NamedTuple):
    """Rows of one block. The split fetches the block and slices it."""

    ref: Any
    block_rows: int
    rows: range
    padding: bool
    nbytes: int  # The part of the block that this span keeps alive.
    shared: bool = False  # Other splits read the block too, and Ray may have to rebuild it.
    small: bool = False  # Ray may keep the block in the coordinator, and not in the object store.

    @property
    def block_bytes(self) -> float:
        """About how large the whole block is."""
        return self.nbytes * self.block_rows / max(1, self.rows.stop - self.rows.start)


@dataclass(frozen=True)
class LoopPlan:
    """How a loop wants to read its epoch.

    Attributes:
        changes: To the split's options. Only an evaluation has any, and it reads epoch 0's rows.
        continues: If the split has left an epoch early, the loop reads the rest of that one. Even
            the first batch of such a loop counts as consumed.
        goes_on: The next epoch will be read too, so its pipeline starts early.
        upcoming: After how many of its steps the next planned phase begins, and that phase.
    """

    changes: Changes = field(default_factory=dict)
    continues: bool = False
    goes_on: bool = False
    upcoming: tuple[int, dict[str, Any]] | None = None


NEXT_EPOCH = LoopPlan()


class Loop(NamedTuple):
    """One iteration of one split over one epoch. It is the coordinator's answer to a claim."""

    epoch: int
    id: int  # Tells this iteration from a later one of the same split.
    seed: tuple[int, ...] = ()  # For a local shuffle. Replicas get the same.
    warnings: Sequence[str] = ()
    lanes: Lanes | None = None  # If the split is to pick its rows from the whole stream.


class OpenLoop(NamedTuple):
    """A loop that is under way, and the rows that it has used."""

    id: int
    rows: int
    is_own: bool  # Whether it belongs to the `Steps` that asks.


class Overlap(NamedTuple):
    """A peer has left the epoch after so many `rows`, and is reading a later one."""

    rows: int
    error: str  # For a split that reads further.


class Reply(NamedTuple):
    """A split's next spans, and whether they are its last."""

    spans: list[Span]
    last: bool
    warnings: list[str]
    overlap: Overlap | None = None


class Activity(NamedTuple):
    """What a split's loop has done so far."""

    rows: int = 0
    batches: int = 0
    waited_s: float = 0.0
    elapsed_s: float = 0.0
    idle_s: float = 0.0
    waiting: bool = True
    seconds: tuple[tuple[str, float], ...] = ()  # Spent on each kind of work, by Ray's names.


class Outcome(NamedTuple):
    """How a split's loop ended."""

    activity: Activity
    read_all: bool = True
    only_looked: bool = False  # It was left after one batch.
    stateless: str = ""  # Why no state can say where it ended.


@dataclass(frozen=True)
class EpochSummary:
    """An epoch that a split has read to its end."""

    epoch: int
    rows_per_split: int  # Rows dealt to this split, padding included.
    total_dropped: int  # Rows of the stream that no split got.
    total_padded: int  # Repeats, over all shards.
    waited_s: float  # How long this split's caller waited for batches.
