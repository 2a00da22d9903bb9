"""The actor behind a set of splits. It hands out references to blocks, never their data."""

import asyncio
from dataclasses import replace
from typing import Any

import ray
from ray.data import DataContext, Dataset

from .. import _ray
from .alerts import Alerts
from .epoch import Epoch
from .errors import StateError
from .messages import Claim, EpochSummary, Reply, Span
from .options import SplitOptions
from .position import Position
from .schedule import Schedule
from .source import Source
from .state import State
from .streams import first_blocks, in_thread


class Coordinator:
    """An async actor: a waiting split costs a future, not a thread."""

    def __init__(self, ds: Dataset, options: SplitOptions) -> None:
        _ray.allow_blocking_calls()
        self._options = options
        self._source = Source(ds, options)
        self._schedule = Schedule(self._source, before_pull=self._check_laggards)
        self._alerts = Alerts()
        self._summaries: dict[int, EpochSummary] = {}
        self._peeks: dict[tuple[int, int], asyncio.Task[list[_ray.Block]]] = {}

    def __ray_shutdown__(self) -> None:
        for execution in list(self._source.running):
            execution.stop()

    async def shutdown_executor(self) -> None:
        """Ray Train calls this when its workers have stopped. It expects an answer."""
        actor = ray.get_runtime_context().current_actor

        def end() -> None:
            self.__ray_shutdown__()
            ray.kill(actor)

        asyncio.get_running_loop().call_later(0.5, in_thread, end)

    # Reading an epoch: claim, take until the last reply, then finish or leave.

    async def claim(self, split: int, batch_size: int) -> Claim:
        epoch = self._schedule.claim(split, batch_size)
        self._alerts.check_side_by_side(self._schedule.epochs)
        seed = (epoch.seed, split // self._options.replicas)
        return Claim(epoch.number, self._schedule.seats[split].ticket, seed, self._alerts.news())

    async def take(self, split: int, ticket: int) -> Reply:
        spans, last = await self._schedule.epoch_of(split, ticket).take(split)
        epoch = self._schedule.epoch_of(split, ticket)  # The split may have left while it waited.
        self._alerts.check_dropped(epoch)
        return Reply(spans, last, self._alerts.news())

    async def finish(self, split: int, ticket: int, waited_s: float) -> list[str]:
        self._finish(split, self._schedule.epoch_of(split, ticket), waited_s)
        return self._alerts.news()

    async def leave(
        self, split: int, ticket: int, waited_s: float, read_all: bool, only_looked: bool
    ) -> None:
        """The loop was left. Nobody waits for the answer, and the split may have moved on."""
        seat = self._schedule.seats[split]
        if seat.epoch is None or seat.ticket != ticket:
            return
        seat.epoch.staggered |= only_looked
        if read_all:
            self._finish(split, seat.epoch, waited_s)
        else:
            self._schedule.leave(split, seat.epoch)

    def _finish(self, split: int, epoch: Epoch, waited_s: float) -> None:
        dealer, total = epoch.dealer, self._source.total
        cut_off = total - dealer.seen if total is not None and dealer.full else 0
        self._summaries[split] = EpochSummary(
            epoch.number, epoch.taken[split], dealer.dropped + cut_off, dealer.padded, waited_s
        )
        self._schedule.finish(split, epoch)
        self._check_laggards()

    async def set_epoch(self, split: int, number: int) -> None:
        self._schedule.set_epoch(split, number)

    async def close(self, split: int) -> None:
        self._schedule.close(split, f"split {split} is closed: close() was called on it")

    def _check_laggards(self) -> None:
        """Called when some split has nothing left to read, so that a backlog is a lag behind it."""
        backlog, limit = self._schedule.backlog, self._options.max_lag_bytes
        if limit and max(backlog) > limit:
            for split, nbytes in enumerate(backlog):
                if nbytes > limit:
                    self._schedule.close(
                        split,
                        f"split {split} was cut off: its {nbytes:,} unread bytes passed "
                        f"max_lag_bytes={limit:,}; read it sooner, or raise the limit",
                    )
        if self._source.stored is None:
            self._alerts.check_backlog(backlog, self._source.store_bytes)

    # Resume

    async def state_within(self, split: int, ticket: int, rows: int) -> State:
        return await self._schedule.epoch_of(split, ticket).state(rows)

    async def state_between(self, split: int) -> State:
        seat = self._schedule.seats[split]
        start = Position(self._options.layout)
        return seat.next_resume or State(seat.next_epoch, start, total=self._source.total)

    async def load(self, split: int, state: State, check_stream: bool) -> None:
        saved, total = state.position.layout, self._source.total
        if state.position.frontier and saved.interleave != self._options.interleave:
            raise StateError(
                f"the state was saved mid-epoch with interleave={saved.interleave}, and this job "
                f"has interleave={self._options.interleave}; use the saved value"
            )
        if not check_stream:
            state = replace(state, fingerprint="", total=None)
        if None not in (state.total, total) and state.total != total:
            raise StateError(
                f"the stream differs from the saved one: it has {total:,} rows, and the saved one "
                f"had {state.total:,}. If that is intended, pass check_stream=False"
            )
        self._schedule.load(split, state)

    # Questions that use up no epoch

    async def summary(self, split: int) -> EpochSummary | None:
        return self._summaries.get(split)

    async def total_rows(self) -> int | None:
        return self._source.total

    async def context(self) -> DataContext:
        return self._source.ds.context

    async def stats(self) -> str:
        return await in_thread(self._source.stats)

    async def schema(self, split: int) -> Any:
        if self._source.schema is None:
            await self.peek(split, 1)
        if self._source.schema is None:
            return None
        context, flag = self._source.ds.context, self._options.padding_column
        return _ray.schema_of(self._source.schema, context, flag)

    async def peek(self, split: int, rows: int) -> list[Span]:
        key = self._schedule.seats[split].next_epoch, rows
        if key not in self._peeks:  # Ranks that ask at the same time share one run.
            self._peeks[key] = asyncio.create_task(first_blocks(self._source, *key))
            self._peeks[key].add_done_callback(lambda _: self._peeks.pop(key))
        spans = []
        for block in await self._peeks[key]:
            spans.append(Span(block.ref, block.rows, range(block.rows)[:rows], False, block.nbytes))
            rows -= block.rows
        return spans
