"""The coordinator: the actor that every split of a job calls."""

import asyncio
import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import ray
from ray.data import DataContext, Dataset

from ... import _ray
from ..dataset import SplitDataset
from ..errors import SplitError, StateError
from ..messages import Activity, Changes, EpochSummary, Loop, Outcome, Reply, Span
from ..options import SplitOptions
from ..progress import Progress
from ..resume.origin import Origin
from ..resume.state import State
from ..threads import SharedWork, in_thread
from .alerts import Alerts
from .feeders import Feeders
from .jobs import follow_jobs
from .lag import backlog_of
from .lifecycle import Lifecycle, Phase
from .loans import Loans
from .monitor import Monitor
from .nodes import NodeWatch
from .pipeline import count_rows, first_blocks

_MOST_COPIED_BYTES = 2**30
_HAS_READ = (Phase.READING, Phase.FINISHED, Phase.LEFT)


class Coordinator:
    """Passes out references to blocks. It is async, so a waiting split costs no thread.

    It only routes calls. The `Lifecycle` says who reads which epoch, the `Origin` where epochs
    start, `Feeders` deal their blocks, and the `Monitor` and `Alerts` say how that goes.
    """

    def __init__(self, ds: Dataset, options: SplitOptions) -> None:
        _ray.allow_blocking_calls()
        _ray.look_at_tasks_often()
        self._options, self._own_id = options, ds.get_dataset_id()
        self._alerts = Alerts(options.global_batch)
        self._data = SplitDataset(ds, options)
        self._origin = Origin(self._data, functools.partial(count_rows, self._data))
        self._lifecycle = Lifecycle(options.n, repeatable=bool(options.deterministic))
        self._feeders = Feeders(self._data, self._origin, self._lifecycle, self._alerts)
        self._nodes = NodeWatch(self._data, self._alerts)
        backlog = functools.partial(backlog_of, self._feeders.by_run)
        self._monitor = Monitor(self._data.name, self._lifecycle, backlog)
        self._loans = Loans(options.n)
        self._peeks = SharedWork[list[_ray.Block]](keep=False)

    def __ray_shutdown__(self) -> None:
        for execution in list(self._data.running):
            execution.stop()

    async def shutdown_executor(self) -> None:
        """Ray Train calls this when its workers have stopped. It expects an answer."""
        actor = ray.get_runtime_context().current_actor

        def end() -> None:
            self.__ray_shutdown__()
            ray.kill(actor)

        asyncio.get_running_loop().call_later(0.5, in_thread, end)

    async def serve_jobs(self, jobs: Sequence[str]) -> bool:
        """For a detached actor: close each split when its Ray job ends, and end with the last.

        Returns whether it needs nothing more of the process that started it.
        """
        self._watching = asyncio.create_task(follow_jobs(jobs, self.close, self.shutdown_executor))
        copied = await in_thread(_ray.take_over_blocks, self._data.ds, _MOST_COPIED_BYTES)
        self._data.find_stored_blocks()
        return copied

    async def open_early(self) -> None:
        """Nobody waits for the answer, so a rank may have begun or loaded a state by now."""
        if all(status.phase is Phase.NEW for status in self._lifecycle.splits):
            self._feeders.expect(0)

    # Reading an epoch: claim, take until the last reply, then finish or leave.

    async def claim(
        self, split: int, batch_size: int, changes: Changes | None = None, goes_on: bool = False
    ) -> Loop:
        feeder = self._feeders.claim(split, batch_size, changes or {}, goes_on)
        loop = self._lifecycle.splits[split].loop
        assert loop
        self._monitor.begin(split)
        seed = (feeder.seed, self._options.shard_of(split))
        return loop._replace(seed=seed, warnings=self._alerts.take(), lanes=feeder.lanes)

    async def take(
        self,
        split: int,
        loop: int,
        hashes: dict[bytes, int] | None = None,
        may_be_look: bool = True,
    ) -> Reply:
        """`hashes` are of the shared blocks in the split's last reply."""
        feeder = self._feeders.of(split, loop)
        self._nodes.look_if_due()
        if hashes:
            await feeder.check_blocks(hashes)
        is_current = functools.partial(self._lifecycle.is_current, split, loop)
        spans, last = await feeder.take(split, is_current, may_be_look)
        run = self._lifecycle.run_of(split, loop)  # The split may have left while it waited.
        if feeder.stream_length:
            self._alerts.check_length(run.epoch, feeder.dealer, *feeder.stream_length)
        self._loans.add(split, spans)
        return Reply(spans, last, self._alerts.take(), feeder.overlap)

    async def send_again(self, refs: list[Any]) -> list[Any]:
        return refs

    async def report(self, split: int, loop: int, activity: Activity) -> None:
        if self._lifecycle.is_current(split, loop):
            feeder = self._feeders.of(split, loop)
            feeder.report(split, activity.rows)
            if activity.batches > 2:  # One more than a look, for a caller that reads ahead.
                feeder.forget_look(split)
            execution = feeder.execution
            self._monitor.record(split, activity, execution.id if execution else self._own_id)

    async def finish(self, split: int, loop: int, outcome: Outcome) -> list[str]:
        await self.report(split, loop, outcome.activity)
        run = self._lifecycle.run_of(split, loop)
        overlap = self._feeders.of(split, loop).overlap
        self._feeders.end_loop(split, loop, outcome)
        if overlap and outcome.activity.rows > overlap.rows:
            raise SplitError(overlap.error)
        if not run.members:
            await self._nodes.look()
        return self._alerts.take()

    async def leave(self, split: int, loop: int, outcome: Outcome) -> None:
        """The loop was left. Nobody waits for the answer, and the split may have moved on."""
        await self.report(split, loop, outcome.activity)
        if self._lifecycle.is_current(split, loop):
            self._feeders.end_loop(split, loop, outcome)

    async def set_epoch(self, split: int, epoch: int) -> None:
        self._lifecycle.set_epoch(split, epoch)
        self._feeders.left_at.pop(split, None)
        self._feeders.follow()

    async def close(self, split: int) -> None:
        self._feeders.close(split)

    async def progress(self) -> Progress:
        return self._monitor.progress(self._feeders.latest)

    # Resume

    async def state_within(self, split: int, loop: int, rows: int) -> State:
        return self._with_lengths(await self._feeders.of(split, loop).state(rows))

    async def state_between(self, split: int) -> State:
        """The state of a split whose caller has no loop open."""
        status = self._lifecycle.splits[split]
        if status.phase is Phase.READING:
            raise StateError(
                f"another copy of split {split} is in the middle of an epoch, and only that copy "
                "knows how many rows it has handed out; call state_dict() on the one that iterates"
            )
        self._check_reads_too(split)
        if left_at := self._feeders.left_at.get(split):
            return self._with_lengths(await asyncio.shield(left_at))
        epoch, layout = status.next_epoch, self._options.layout
        state = status.next_resume or await self._origin.resumption.state_before(epoch, layout)
        return self._with_lengths(state)

    def _check_reads_too(self, split: int) -> None:
        """A replica that does not read knows no place, and its state may be the saved one."""
        options, splits = self._options, self._lifecycle.splits
        if options.copies == 1 or splits[split].has_named or splits[split].phase in _HAS_READ:
            return
        for peer in (peer for peer, status in enumerate(splits) if status.phase in _HAS_READ):
            if options.shard_of(peer) == options.shard_of(split):
                raise StateError(
                    f"split {split} has not read, and its replica {peer} has, so its state would "
                    "name the wrong place. Read on every replica, or close() this split and leave "
                    "it out of this rank's checkpoint"
                )

    def _with_lengths(self, state: State) -> State:
        return replace(state, lengths=dict(self._origin.lengths))

    async def load(self, split: int, state: State, check_stream: bool, remix: bool) -> list[str]:
        """Returns what the caller should warn of."""
        state, resumption = await self._origin.prepare(state, check_stream, remix)
        self._lifecycle.load(split, state)
        self._origin.go_on(state, resumption)
        self._feeders.left_at.pop(split, None)
        self._feeders.follow()
        self._feeders.expect(split)
        return self._alerts.take()

    # Questions that use up no epoch

    async def summary(self, split: int) -> EpochSummary | None:
        return self._feeders.summaries.get(split)

    async def num_rows(self, split: int, epoch: int | None, may_count: bool) -> int | None:
        status = self._lifecycle.splits[split]
        if epoch is None:
            epoch = status.run.epoch if status.run and not status.has_named else status.next_epoch
        total = await self._origin.length(epoch, may_count)
        return None if total is None else self._options.layout.share(total)

    async def lengths(self, epochs: range) -> list[int | None]:
        """The rows of each epoch's stream."""
        return [await self._origin.length(epoch, True) for epoch in epochs]

    async def next_epoch(self, split: int) -> int:
        return self._lifecycle.splits[split].next_epoch

    async def next_rows(self, split: int) -> int | None:
        status, layout = self._lifecycle.splits[split], self._options.layout
        state = status.next_resume
        total = await self._origin.length(status.next_epoch, True)
        earlier, level = state.position.consumed_under(layout) if state else (0, 0)
        return None if total is None else layout.share(max(0, total - earlier)) - level

    async def context(self) -> DataContext:
        return self._data.ds.context

    async def stats(self) -> str:
        return await in_thread(self._data.stats)

    async def schema(self, split: int) -> Any:
        if self._data.schema is None:
            await self.peek(split, 1)
        if self._data.schema is None:
            return None
        context, flag = self._data.ds.context, self._options.padding_column
        return _ray.schema_of(self._data.schema, context, flag)

    async def peek(self, split: int, rows: int) -> list[Span]:
        epoch = self._lifecycle.splits[split].next_epoch
        ds = self._origin.resumption.dataset(None)
        find = functools.partial(first_blocks, self._data, ds, epoch, rows)
        spans = []
        for block in await self._peeks.result((epoch, rows), find):
            spans.append(Span(block.ref, block.rows, range(block.rows)[:rows], False, block.nbytes))
            rows -= block.rows
        return spans
