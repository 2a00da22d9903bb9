"""One split's loop over one epoch: it asks for spans, fetches their blocks, and cuts batches."""

import itertools
import time
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

from ray.exceptions import ObjectLostError

from ..._common.checks import check_fields, whole_number
from ..._common.warn import warn
from ..._ray import rebatch
from ..._ray.blocks import slice_rows
from ..coordinator.actor import Coordinator
from ..errors import SplitError, StateError
from ..messages import (
    REPORT_EVERY_S,
    Activity,
    LoopEnd,
    LoopPlan,
    OpenLoop,
    Overlap,
    Reply,
    Span,
    report_every_s,
)
from ..resume.state import State
from .cutting import OWN_MARK, own_rows, whole_hash
from .heartbeat import heartbeat
from .link import Link
from .prefetch import ahead
from .shuffle import shuffle

T = TypeVar("T")


@dataclass(frozen=True)
class Batching:
    """How rows become batches. The names are those of `iter_batches`."""

    batch_size: int | None = None
    drop_last: bool = False
    prefetch_batches: int = 1
    local_shuffle_buffer_size: int | None = None
    local_shuffle_seed: int | None = None

    def __post_init__(self) -> None:
        check_fields(self, whole_number, "batch_size")
        check_fields(self, whole_number, "prefetch_batches", "local_shuffle_buffer_size", least=0)
        if self.local_shuffle_buffer_size is not None and self.batch_size is None:
            raise ValueError("local_shuffle_buffer_size needs a batch_size, not None")

    def check_keeps_steps(self) -> None:
        for name in ("drop_last", "local_shuffle_buffer_size"):
            if getattr(self, name):
                raise ValueError(
                    f"{name} contradicts global_batch, which alone says which rows a step has; "
                    "leave it out"
                )


@dataclass
class Usage:
    """What one copy of an iterator has done, over all its epochs."""

    rows: int = 0
    waited_s: float = 0.0


class LoopReader:
    """The split's own side of one loop. Making it claims the split's next epoch.

    `batches` may run ahead in any thread. Rows count as consumed only when they pass through
    `deliver`, in the caller's thread, and the epoch stays claimed until that ends.

    Attributes:
        is_read_ahead: Whether its caller takes each batch a step before it is used.
        has_failed: Whether an error has ended it. Then it does not count as peeking, because
            its peers must get that same error.
    """

    def __init__(self, link: Link, batching: Batching, usage: Usage, plan: LoopPlan) -> None:
        self._began = time.perf_counter()
        self._link, self._batching, self._usage = link, batching, usage
        self._options = replace(link.options, **plan.changes) if plan.changes else link.options
        self._continues = plan.continues
        if self._options.global_batch:
            batching.check_keeps_steps()
        size = batching.batch_size or 1
        self._loop, self._first_reply = link.ask(Coordinator.begin, size, plan)
        self._layout = self._loop.lanes.layout if self._loop.lanes else self._options.layout
        self._warnings = list(self._loop.warnings)
        self._rows = self._rows_before = self._items = 0  # The second lacks the latest item.
        self.is_read_ahead = self.has_failed = False
        self._overlap: Overlap | None = None
        self._length: int | None = None  # Known from the last reply on.
        self._waited_s = 0.0
        self._waiting_since: float | None = self._began
        self._handed_at = self._began
        self._seconds: dict[str, float] = defaultdict(float)
        self._seconds["initialize"] = time.perf_counter() - self._began
        self._reported: int | None = None  # Batches, unless the last report said it was waiting.
        self._reported_at_s = 0.0
        self._hashes: dict[bytes, int] = {}  # They go to the coordinator with the next call.
        self._given_up = ""
        self.open = True
        heartbeat.add(self)

    @property
    def read_all(self) -> bool:
        """Whether it has handed out its last batch. A caller that counts never asks for more."""
        how = self._batching
        least = how.batch_size if how.drop_last and how.batch_size else 1
        return self._length is not None and self._length - self._rows < least

    @property
    def has_ended_short(self) -> bool:
        """Whether it has handed out all of a short last step. All splits know that at once."""
        return (
            bool(self._layout.global_batch and self._rows % self._layout.own_rows) and self.read_all
        )

    def as_open(self, is_own: bool) -> OpenLoop:
        """A loop that may only be peeking has used no row."""
        return OpenLoop(self._loop.id, 0 if self._may_be_look else self._used_rows, is_own)

    def timed(self, work: str, function: Callable[..., T], *args: Any) -> T:
        began = time.perf_counter()
        result = function(*args)
        self._seconds[work] += time.perf_counter() - began
        return result

    def report(self, wait: bool = False) -> None:
        """Tell the coordinator what has changed. Any thread may call this."""
        activity = self._activity()
        every_s = report_every_s(self._link.options.n)
        if activity.elapsed_s - self._reported_at_s < every_s - REPORT_EVERY_S / 2 and not wait:
            return
        if activity.batches != self._reported or activity.waiting or wait:
            self._reported = None if activity.waiting else activity.batches
            self._reported_at_s = activity.elapsed_s
            if self.open and self._link.connected:
                send: Any = self._link.call if wait else self._link.send
                send(Coordinator.report, self._link.split, self._loop.id, activity)

    def _activity(self) -> Activity:
        waited_s, since, now = self._waited_s, self._waiting_since, time.perf_counter()
        return Activity(
            self._rows,
            self._items,
            waited_s + (now - since if since else 0),
            now - self._began,
            now - self._handed_at,
            since is not None,
            tuple(self._seconds.copy().items()),
        )

    def batches(self) -> Iterator[Any]:
        """The epoch's batches, each as a block."""
        how = self._batching
        replies = ahead(self._fetch(), min(1, how.prefetch_batches))
        flagged = (pair for reply in replies for pair in reply)
        if self._options.global_batch:
            step_rows = self._layout.own_rows  # A phase may have changed the options' value.
            return _within_steps((block for block, _ in flagged), step_rows, how.batch_size)
        if how.batch_size is None:
            return (block for block, _ in flagged)
        blocks = self._mixed(flagged, how.batch_size)
        blocks = rebatch(blocks, how.batch_size)
        return (block for block in blocks if len(block) == how.batch_size or not how.drop_last)

    def _mixed(self, flagged: Iterator[tuple[Any, bool]], batch_size: int) -> Iterator[Any]:
        """The blocks after any local shuffle, which leaves the repeats at the end."""
        how = self._batching
        seed = self._loop.seed if how.local_shuffle_seed is None else how.local_shuffle_seed
        for is_repeat, pairs in itertools.groupby(flagged, lambda pair: pair[1]):
            blocks: Iterator[Any] = (block for block, _ in pairs)
            if how.local_shuffle_buffer_size is not None and not is_repeat:
                blocks = shuffle(blocks, max(how.local_shuffle_buffer_size, batch_size), seed)
            yield from blocks

    def _fetch(self) -> Iterator[list[tuple[Any, bool]]]:
        """The blocks of each reply, each with whether it holds repeats."""
        options, rows = self._options, 0
        column = options.padding_column or (OWN_MARK if options.layout.pads else None)
        how = column, self._loop.lanes, options.shard_of(self._link.split)
        while self._length is None:
            reply = self.timed("get_ref_bundles", self._take)
            fetched = self.timed("get", self._get, reply.tickets)
            blocks = [(own_rows(each, span, *how), span.padding) for each, span in fetched]
            self._hashes = {s.shared: whole_hash(each, s) for each, s in fetched if s.shared}
            del fetched
            rows += sum(len(block) for block, _ in blocks)
            self._length = rows if reply.last else None
            if reply.last and self._hashes:  # A loop that knows its length makes no further call.
                self._take()
            yield blocks
            del blocks  # Or they would stay in the store while the next ones come.

    def _get(self, tickets: list[Any]) -> list[tuple[Any, Span]]:
        try:
            return self._link.fetch(tickets)
        except ObjectLostError:
            # The coordinator lets go of a loop's blocks when it ends that loop, as for a laggard.
            self._link.ask(Coordinator.check_open, self._loop.id)
            raise

    def _take(self) -> Reply:
        hashes, self._hashes = self._hashes, {}
        reply, self._first_reply = self._first_reply, None
        reply = reply or self._link.ask(Coordinator.take, self._loop.id, hashes, self._may_be_look)
        self._overlap = reply.overlap
        self._warnings += reply.warnings
        return reply

    def deliver(self, items: Iterable[tuple[T, int]]) -> Generator[T, None, None]:
        """Yield each item, and count the rows that are paired with it."""
        for item, rows in items:
            if self._overlap and self._rows + rows > self._overlap.rows:
                raise SplitError(self._overlap.error)
            self._rows_before, self._handed_at = self._rows, self._count(rows)
            if not self._items:
                self._seconds["time_to_first_batch"] = self._waited_s
            self._items += 1
            yield item
            if self._given_up:
                raise SplitError(self._given_up)
            self._waiting_since = time.perf_counter()
        self._count(0)
        end = LoopEnd(self._activity())
        warnings = self._link.ask(Coordinator.finish, self._loop.id, end)
        self.open = False
        warn(*warnings)

    def _count(self, rows: int) -> float:
        """End a wait that has brought `rows`. Returns the time."""
        now = time.perf_counter()
        wait, self._waiting_since = now - (self._waiting_since or now), None
        self._waited_s += wait
        self._usage.waited_s += wait
        self._rows += rows
        self._usage.rows += rows
        while self._warnings:
            warn(self._warnings.pop(0))
        return now

    def give_up(self, reason: str = "") -> None:
        """Leave the rest of the epoch. This can run in a finalizer, so it waits for nothing."""
        if self.open:
            self.open, self._given_up = False, reason
            if not self._link.forked and self._link.connected:
                activity = self._activity()._replace(rows=self._used_rows)
                is_look = self._may_be_look and self._items > 0 and not self.has_failed
                read_all = self.read_all and not self.is_read_ahead
                end = LoopEnd(activity, read_all, is_look, self._why_stateless())
                self._link.tell(Coordinator.leave, self._link.split, self._loop.id, end)

    def state(self) -> State:
        if cause := self._why_stateless():
            raise StateError(cause)
        return self._link.ask(Coordinator.state_within, self._loop.id, self._used_rows)

    @property
    def _may_be_look(self) -> bool:
        return not self._continues and self._items <= 1 + self.is_read_ahead

    @property
    def _used_rows(self) -> int:
        return self._rows_before if self.is_read_ahead else self._rows

    def _why_stateless(self) -> str:
        size = self._batching.local_shuffle_buffer_size
        if size is None or self._used_rows in (0, self._length):
            return ""
        return (
            f"a state cannot be taken mid-epoch with local_shuffle_buffer_size={size}, because the "
            "rows in the buffer would be lost; take it between epochs, or shuffle in the pipeline "
            "with a seed"
        )


def _within_steps(blocks: Iterator[Any], step_rows: int, size: int | None) -> Iterator[Any]:
    """Batches of at most `size` rows, none of which reaches across two steps."""
    for step in rebatch(blocks, step_rows):
        rows = len(step)
        for start in range(0, rows, size or rows):
            yield slice_rows(step, start, min(rows, start + (size or rows)))
