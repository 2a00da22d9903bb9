"""What the coordinator and a split tell each other."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .._common.runs import ceil_div
from .._ray.blocks import ticket_for
from .dealing.lanes import Lanes

REPORT_EVERY_S = 1.0

Changes = dict[str, Any]  # Of the options, for one epoch. Every split asks for the same.
EVERY_ROW: Changes = {"equal": True, "remainder": "pad"}


def report_every_s(n: int) -> float:
    """Reports from many splits come more rarely, or they would fill the coordinator's time."""
    return REPORT_EVERY_S * ceil_div(n, 64)


@dataclass(frozen=True)
class Span:
    """Rows of one block. The split fetches the block and slices it.

    Attributes:
        block_rows: How many rows the whole block has, and `block_bytes` how many bytes.
        shared: The block's id, if other splits read it too and Ray may have to rebuild it.
        place: Under `Lanes`, where these rows begin in the stream. The split picks its own of them.
        dealt: Under `Lanes`, how many rows of the stream had been released with these.
        is_cutout: The reference is to a `Cutout`, which holds only the split's own rows of these.
    """

    ref: Any
    block_rows: int
    block_bytes: int
    rows: range
    padding: bool = False
    shared: bytes = b""
    place: int = 0
    dealt: int = 0
    is_cutout: bool = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Span, tuple(getattr(self, each.name) for each in fields(self))

    @cached_property
    def ticket(self) -> Any:
        """What a split is sent. It is made once, since many splits may need the same span."""
        return ticket_for(self)

    @property
    def nbytes(self) -> int:
        """The part of the block that this span keeps alive."""
        reach = min(len(self.rows) * self.rows.step, self.block_rows)
        return self.block_bytes * reach // self.block_rows

    def pick(self, lanes: Lanes, shard: int) -> tuple[np.ndarray, np.ndarray]:
        """The shard's rows of the block, and which of them are padding."""
        in_stream = range(self.place, self.place + len(self.rows))
        places, is_padding = lanes.pick(shard, in_stream, self.dealt)
        return self.rows.start + places, is_padding | self.padding


class Cutout(NamedTuple):
    """One shard's rows of a block, cut out on the node that holds the block."""

    block: Any
    whole_rows: int  # Those of the block that it was cut from.
    whole_hash: int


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
    lanes: Lanes | None = None  # If the split is to pick its own rows from each span.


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
    """The tickets of a split's next spans, and whether they are its last."""

    tickets: list[Any]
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


class LoopEnd(NamedTuple):
    """How a split's loop ended."""

    activity: Activity
    read_all: bool = True
    only_looked: bool = False  # It was left after one batch.
    stateless: str = ""  # Why no state can say where it ended.


@dataclass(frozen=True)
class EpochSummary:
    """What `SplitIterator.summary()` returns about an epoch that the split has read to its end.

    Attributes:
        epoch: Its number, from 0.
        rows_per_split: The rows that this split got, including padding rows.
        total_dropped: The rows of the Dataset that no split got.
        total_padded: The padding rows of all shards.
        waited_s: How long this split's loop waited for batches.
    """

    epoch: int
    rows_per_split: int
    total_dropped: int
    total_padded: int
    waited_s: float
