"""The coordinator: the actor that every split of a job calls."""

import asyncio
import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import ray
from ray.data import DataContext, Dataset

from ... import _ray
from ..dataset import SplitDataset
from ..errors import SplitError, StateError
from ..messages import (
    NEXT_EPOCH,
    Activity,
    Changes,
    EpochSummary,
    Loop,
    LoopEnd,
    LoopPlan,
    OpenLoop,
    Reply,
    Span,
)
from ..options import SplitOptions
from ..phases import Phases
from ..place import Place
from ..progress import Progress
from ..resume.origin import Origin
from ..resume.resumption import Resumption
from ..resume.state import State
from ..threads import SharedWork, in_thread
from .alerts import Alerts
from .counting import steps_left
from .feeders import Feeders
from .jobs import follow_jobs
from .lag import backlog_of
from .lifecycle import Lifecycle, Mode
from .monitor import Monitor
from .nodes import NodeWatch
from .pipeline import count_rows, first_blocks

_MOST_COPIED_BYTES = 2**30
_HAS_READ = (Mode.READING, Mode.FINISHED, Mode.LEFT)


class Coordinator:
    """Passes out references to blocks. It is async, so a waiting split costs no thread.

    It only routes calls. The `Lifecycle` says who reads which epoch, the `Origin` where epochs
    start, `Feeders` deal their blocks, and the `Monitor` and `Alerts` say how that goes.
    """

    def __init__(self, ds: Dataset, options: SplitOptions) -> None:
        _ray.allow_blocking_calls()
        _ray.look_at_tasks_often()
        self._options, self._own_id = options, ds.get_dataset_id()
        self._alerts = Alerts()
        self._data = SplitDataset(ds, options)
        resumption, count = Resumption.of(self._data), functools.partial(count_rows, self._data)
        # States are loaded by an origin that no split follows, since it must not keep their phases.
        self._loader, first = (Origin(self._data, count, resumption) for _ in range(2))
        self._loader.lengths = first.lengths
        self._loading = SharedWork[Origin](keep=True)
        self._checking = SharedWork[None](keep=True)
        self._lifecycle = Lifecycle(
            options.n, repeatable=bool(options.deterministic), origin=first.number
        )
        self._feeders = Feeders(self._data, first, self._lifecycle, self._alerts)
        self._nodes = NodeWatch(self._data, self._alerts)
        backlog = functools.partial(backlog_of, self._feeders.by_run)
        self._monitor = Monitor(self._data.name, self._lifecycle, backlog)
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
        if all(status.mode is Mode.NEW for status in self._lifecycle.splits):
            self._feeders.expect(0)

    # Reading an epoch: claim, take until the last reply, then finish or leave.

    async def begin(self, split: int, batch_size: int, plan: LoopPlan) -> tuple[Loop, Reply | None]:
        """`claim`, and the first `take` on stored blocks, to save a short epoch one call."""
        loop = await self.claim(split, batch_size, plan)
        if self._data.stored is not None:
            with contextlib.suppress(Exception):  # The split's own `take` raises it again.
                return loop, await self.take(split, loop.id, None, not plan.continues)
        return loop, None

    async def claim(self, split: int, batch_size: int, plan: LoopPlan = NEXT_EPOCH) -> Loop:
        left_at = await self._unfinished(split) if plan.continues else None
        feeder = self._feeders.claim(split, batch_size, plan, left_at)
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
        return Reply([span.ticket for span in spans], last, self._alerts.take(), feeder.overlap)

    async def check_open(self, split: int, loop: int) -> None:
        """Raise the reason for which this loop has ended, if it has."""
        self._lifecycle.run_of(split, loop)

    async def report(self, split: int, loop: int, activity: Activity) -> None:
        if self._lifecycle.is_current(split, loop):
            feeder = self._feeders.of(split, loop)
            feeder.report(split, activity.rows)
            if activity.batches > 2:  # One more than a look, for a caller that reads ahead.
                feeder.forget_look(split)
            execution = feeder.execution
            self._monitor.record(split, activity, execution.id if execution else self._own_id)

    async def finish(self, split: int, loop: int, end: LoopEnd) -> list[str]:
        await self.report(split, loop, end.activity)
        run = self._lifecycle.run_of(split, loop)
        overlap = self._feeders.of(split, loop).overlap
        self._feeders.end_loop(split, loop, end)
        if overlap and end.activity.rows > overlap.rows:
            raise SplitError(overlap.error)
        if not run.members:
            await self._nodes.look()
        return self._alerts.take()

    async def leave(self, split: int, loop: int, end: LoopEnd) -> None:
        """The loop was left. Nobody waits for the answer, and the split may have moved on."""
        await self.report(split, loop, end.activity)
        if self._lifecycle.is_current(split, loop):
            self._feeders.end_loop(split, loop, end)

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
        feeder = self._feeders.of(split, loop)
        return feeder.origin.signed(await feeder.state(rows))

    async def place(self, split: int, open_loop: OpenLoop | None) -> Place:
        """Where a loop that continues would begin, or where the caller's own loop is."""
        status = self._lifecycle.splits[split]
        if open_loop and (open_loop.is_own or not status.has_named):
            state = await self.state_within(split, open_loop.id, open_loop.rows)
            return Place(*state.where, status.next_epoch)
        if not open_loop:
            self._check_no_copy_reads(split)
        start = await self._unfinished(split) or status.next_resume
        epoch, row = start.where if start else (status.next_epoch, 0)
        return Place(epoch, row, epoch + 1)

    async def _unfinished(self, split: int) -> State | None:
        """Where the split has left its last loop, unless that has only peeked at one batch."""
        if not (left_at := self._feeders.left_at.get(split)):
            return None
        state = await asyncio.shield(left_at)
        return state if state.epoch < self._lifecycle.splits[split].next_epoch else None

    async def state_between(self, split: int) -> State:
        """The state of a split whose caller has no loop open."""
        self._check_no_copy_reads(split)
        self._check_reads_too(split)
        left_at = self._feeders.left_at.get(split)
        state = await (asyncio.shield(left_at) if left_at else self._next_start(split))
        return self._feeders.origins[split].signed(state)

    async def _next_start(self, split: int) -> State:
        status, origin = self._lifecycle.splits[split], self._feeders.origins[split]
        epoch, layout = status.next_epoch, origin.options.layout
        return status.next_resume or await origin.resumption.state_before(epoch, layout)

    def _check_no_copy_reads(self, split: int) -> None:
        if self._lifecycle.splits[split].mode is Mode.READING:
            raise StateError(
                f"another copy of split {split} is in the middle of an epoch, and only that copy "
                "knows how many rows it has handed out; call state_dict() on the one that iterates"
            )

    def _check_reads_too(self, split: int) -> None:
        """A replica that does not read knows no place, and its state may be the saved one."""
        options, splits = self._options, self._lifecycle.splits
        if options.copies == 1 or splits[split].has_named or splits[split].mode in _HAS_READ:
            return
        for peer in (peer for peer, status in enumerate(splits) if status.mode in _HAS_READ):
            if options.shard_of(peer) == options.shard_of(split):
                raise StateError(
                    f"split {split} has not read, and its replica {peer} has, so its state would "
                    "name the wrong place. Read on every replica, or close() this split and leave "
                    "it out of this rank's checkpoint"
                )

    async def load(
        self, split: int, state: State, check_stream: bool, remix: bool, follows_phases: bool
    ) -> list[str]:
        """Returns what the caller should warn of. All ranks share the work."""
        how = state, check_stream, remix, follows_phases
        # A split that loads the state again, after a phase, must not go back to an earlier origin.
        key = how, state.lengths, state.settings
        origin = await self._loading.result(key, lambda: self._loader.loaded(*how))
        if origin.number < self._feeders.origins[split].number:
            self._loading = SharedWork[Origin](keep=True)
            origin = await self._loading.result(key, lambda: self._loader.loaded(*how))
        assert origin.state
        self._lifecycle.load(split, origin.state, origin.number)
        self._feeders.go_on(split, origin)
        self._feeders.expect(split)
        return self._alerts.take()

    # Phases

    async def check_phases(self, split: int, phases: Phases) -> None:
        await self._checking.result(phases, lambda: self._feeders.origins[split].check(phases))

    async def change(self, split: int, phase: Changes, open_loop: OpenLoop | None) -> None:
        """Begin a phase where the split is. Its loop ends, and its next one continues."""
        origin = self._feeders.origins[split]
        if open_loop:
            state = await self.state_within(split, open_loop.id, open_loop.rows)
        else:
            state = await self._unfinished(split) or await self._next_start(split)
        origin.note_change(state.where, phase)
        # Once every split has left the old run, it stops, and its CPUs are free for the change.
        self._lifecycle.change(split, state.under(origin.options.layout), origin.number)
        self._feeders.go_on(split, origin)
        after = await origin.after(state.where, phase, state)
        self._lifecycle.change(split, after.start_after(phase, state), after.number)
        self._feeders.go_on(split, after)

    async def steps_left(
        self, split: int, open_loop: OpenLoop | None, phases: Phases, epochs: int, most: float
    ) -> int:
        place = await self.place(split, open_loop)
        return await steps_left(self._feeders.origins[split], place, phases, epochs, most)

    # Questions that use up no epoch

    async def summary(self, split: int) -> EpochSummary | None:
        return self._feeders.summaries.get(split)

    async def num_rows(self, split: int, epoch: int | None, may_count: bool) -> int | None:
        status = self._lifecycle.splits[split]
        if epoch is None:
            epoch = status.run.epoch if status.run and not status.has_named else status.next_epoch
        origin = self._feeders.origins[split]
        total = await origin.length(epoch, may_count)
        return None if total is None else origin.options.layout.share(total)

    async def next_epoch(self, split: int) -> int:
        return self._lifecycle.splits[split].next_epoch

    async def next_rows(self, split: int) -> int | None:
        status, origin = self._lifecycle.splits[split], self._feeders.origins[split]
        state, layout = status.next_resume, origin.options.layout
        total = await origin.length(status.next_epoch)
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
        ds = self._feeders.origins[split].resumption.dataset(None)
        find = functools.partial(first_blocks, self._data, ds, epoch, rows)
        spans = []
        for block in await self._peeks.result((epoch, rows), find):
            # It is sent as it is, since nothing here knows when the split has fetched the block.
            spans.append(Span(block.ref, block.rows, block.nbytes, range(block.rows)[:rows]))
            rows -= block.rows
        return spans
