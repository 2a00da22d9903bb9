"""The coordinator. It turns calls into lifecycle events, and keeps an `Epoch` for each run."""

import asyncio
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import ray
from ray.data import DataContext, Dataset

from ... import _ray
from ..._seekable import Seekable
from ..errors import StateError
from ..messages import REPORT_EVERY_S, Activity, Claim, EpochSummary, Outcome, Reply, Span
from ..options import SplitOptions
from ..progress import Progress
from ..resume import State
from .alerts import Alerts
from .epoch import Epoch
from .lifecycle import Lifecycle, Phase, Run
from .monitor import Monitor
from .nodes import NodeWatch
from .pipeline import count_rows, first_blocks
from .source import Source
from .threads import in_thread

_MOST_COPIED_BYTES = 2**30
_NO_SEEK = (
    "This resume computes the consumed part of its epoch again, because another Ray stage follows "
    "read_corpus. To resume at once, do that work in read_corpus(transform=), and let only "
    "tokenize and pack follow."
)
_NO_COUNTS = (
    "This state does not say how many rows its chunk had, so under check_stream=False a transform "
    "that now drops other rows would go unnoticed, and would repeat and skip some."
)


def _has_failed(task: "asyncio.Task[Any]") -> bool:
    return task.done() and task.exception() is not None


class Coordinator:
    """It passes out references to blocks. It is async, so a waiting split costs no thread."""

    def __init__(self, ds: Dataset, options: SplitOptions) -> None:
        _ray.allow_blocking_calls()
        self._options = options
        self._source = Source(ds, options)
        self._lifecycle = Lifecycle(options.n, repeatable=options.deterministic)
        self._epochs: dict[Run, Epoch] = {}
        self._alerts = Alerts()
        self._nodes = NodeWatch(self._source, self._alerts)
        self._summaries: dict[int, EpochSummary] = {}
        self._peeks: dict[tuple[int, int], asyncio.Task[list[_ray.Block]]] = {}
        self._prefetch: asyncio.Task[None] | None = None
        self._adoption: tuple[Any, asyncio.Task[tuple[State, Seekable | None]]] | None = None
        self._explain_no_seek = bool(_ray.streams_in(ds)) and not self._source.seekable
        self._counting: asyncio.Task[int] | None = None
        self._monitor = Monitor(ds.name or "dataset", options.n)
        self._latest: _ray.Execution | None = None  # Of the epoch that was claimed last.
        self._own_id = ds.get_dataset_id()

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

    async def serve_jobs(self, jobs: Sequence[str]) -> bool:
        """For a detached actor: close each split when its Ray job ends, and end with the last.

        Returns whether it needs nothing more of the process that started it.
        """
        self._watching = asyncio.create_task(self._follow_jobs(jobs))
        copied = await in_thread(_ray.take_over_blocks, self._source.ds, _MOST_COPIED_BYTES)
        self._source = Source(self._source.ds, self._options)
        return copied

    async def _follow_jobs(self, jobs: Sequence[str]) -> None:
        while live := await in_thread(_ray.live_jobs) & set(jobs):
            for split, job in enumerate(jobs):
                if job not in live and not self._lifecycle.splits[split].end:
                    await self.close(split)
            await asyncio.sleep(2)
        await self.shutdown_executor()

    # Reading an epoch: claim, take until the last reply, then finish or leave.

    async def claim(self, split: int, batch_size: int) -> Claim:
        await self._count_once()
        run = self._lifecycle.claim(split)
        self._follow_lifecycle(batch_size)
        epoch, loop = self._epochs[run], self._lifecycle.splits[split].loop
        assert loop
        self._source.stats, self._latest = epoch.stats, epoch.execution
        self._monitor.begin(split)
        if loop.id == 1:
            asyncio.get_running_loop().call_later(REPORT_EVERY_S, self._export_while_open)
        if self._options.prefetch_next_epoch and run.claims == 1:
            self._prefetch = asyncio.create_task(self._prefetch_after(run, batch_size))
        self._alerts.check_side_by_side(self._lifecycle.runs)
        seed = (epoch.seed, split // self._options.replicas)
        return Claim(run.epoch, loop.id, seed, self._alerts.take())

    async def take(self, split: int, loop: int, hashes: dict[bytes, int] | None = None) -> Reply:
        """`hashes` are of the shared blocks in the split's last reply."""
        epoch = self._epoch_of(split, loop)
        self._nodes.look_if_due()
        if hashes:
            await epoch.check_blocks(hashes)
        spans, last = await epoch.take(split)
        run = self._lifecycle.run_of(split, loop)  # The split may have left while it waited.
        if epoch.stream_length:
            self._alerts.check_length(run.epoch, epoch.dealer, *epoch.stream_length)
        self._alerts.pass_on(epoch.execution.counters if epoch.execution else ())
        return Reply(spans, last, self._alerts.take())

    async def send_again(self, refs: list[Any]) -> list[Any]:
        return refs

    async def report(self, split: int, loop: int, activity: Activity) -> None:
        if self._lifecycle.is_current(split, loop):
            execution = self._epoch_of(split, loop).execution
            self._monitor.record(split, activity, execution.id if execution else self._own_id)

    async def finish(self, split: int, loop: int, outcome: Outcome) -> list[str]:
        await self.report(split, loop, outcome.activity)
        run = self._lifecycle.run_of(split, loop)
        self._end_loop(split, loop, outcome)
        if not run.members:
            await self._nodes.look()
        return self._alerts.take()

    async def leave(self, split: int, loop: int, outcome: Outcome) -> None:
        """The loop was left. Nobody waits for the answer, and the split may have moved on."""
        await self.report(split, loop, outcome.activity)
        if self._lifecycle.is_current(split, loop):
            self._end_loop(split, loop, outcome)

    async def set_epoch(self, split: int, epoch: int) -> None:
        self._lifecycle.set_epoch(split, epoch)
        self._follow_lifecycle()

    async def close(self, split: int) -> None:
        self._lifecycle.close(split)
        self._follow_lifecycle()

    def _epoch_of(self, split: int, loop: int) -> Epoch:
        return self._epochs[self._lifecycle.run_of(split, loop)]

    def _end_loop(self, split: int, loop: int, outcome: Outcome) -> None:
        if not outcome.read_all:
            self._lifecycle.leave(split, loop, outcome.only_looked)
            return self._follow_lifecycle()
        run = self._lifecycle.run_of(split, loop)
        epoch, total = self._epochs[run], self._source.total
        dealer = epoch.dealer
        dropped = dealer.dropped + (total - dealer.seen if total is not None and dealer.full else 0)
        self._summaries[split] = EpochSummary(
            run.epoch, epoch.taken[split], dropped, dealer.padded, outcome.activity.waited_s
        )
        if not epoch.summarized:
            epoch.summarized = True
            self._monitor.count_remainder(dropped, dealer.padded)
        self._lifecycle.finish(split, loop, outcome.only_looked)
        self._follow_lifecycle()
        self._check_laggards()

    def _follow_lifecycle(self, opening: int = 1) -> None:
        """Free what the last event released, and start the runs that it began."""
        released = self._lifecycle.take_released()
        for run, split in released:
            self._epochs[run].release(split)
        for run in {run for run, _ in released if not run.members}:
            self._epochs.pop(run).stop()
        for run in self._lifecycle.runs:
            if run not in self._epochs:
                self._epochs[run] = Epoch(self._source, run, opening, self._check_laggards)

    async def _prefetch_after(self, run: Run, opening: int) -> None:
        if run in self._epochs and await self._epochs[run].pipeline_has_run():
            self._lifecycle.begin_early(run.epoch + 1)
            self._follow_lifecycle(opening)

    def _check_laggards(self) -> None:
        """Called when some split has nothing left to read, so that a backlog is a lag behind it."""
        limit = self._options.max_lag_bytes or math.inf
        store = self._source.store_bytes if self._source.stored is None else math.inf
        bound = min(limit, store / 4)
        if sum(max(epoch.backlog.values(), default=0) for epoch in self._epochs.values()) <= bound:
            return
        backlog = self._backlog()
        for split in (split for split, nbytes in backlog.items() if nbytes > bound):
            owed = self._lifecycle.owed(split)
            nbytes = sum(self._epochs[run].backlog.get(split, 0) for run in owed)
            if backlog[split] - nbytes > bound:
                self._lifecycle.release_unowed(split)
            if nbytes > limit:
                self._lifecycle.cut_off(
                    split,
                    f"split {split} was cut off: its {nbytes:,} unread bytes passed "
                    f"max_lag_bytes={limit:,}; read it sooner, or raise the limit",
                )
            elif nbytes > store:
                self._alerts.spilling(split, nbytes, store)
        self._follow_lifecycle()

    def _backlog(self) -> Counter[int]:
        backlog = Counter[int]()
        for epoch in self._epochs.values():
            backlog.update(epoch.backlog)
        return backlog

    async def _count_once(self) -> None:
        """Under `epoch_rows="count"`, find the count, unless a state has given it."""
        if self._source.needs_count:
            if not self._counting or _has_failed(self._counting):
                self._counting = asyncio.create_task(count_rows(self._source))
            rows = await asyncio.shield(self._counting)
            if self._source.needs_count:
                self._source.set_count(rows)

    # Watching

    async def progress(self) -> Progress:
        backlog, statuses = self._backlog(), enumerate(self._lifecycle.splits)
        totals = defaultdict[str, Counter[str]](Counter)
        for counter in self._latest.counters if self._latest else ():
            totals[counter.kind].update(counter.totals)
        splits = [self._monitor.progress(i, status, backlog[i]) for i, status in statuses]
        packing, sources = dict(totals["packing"]), dict(totals["sources"])
        return Progress(self._monitor.dataset, splits, packing, sources, len(totals["damaged"]))

    def _export_while_open(self) -> None:
        """It is a timer, since a task that is pending when the actor ends would be logged."""
        self._monitor.export(self._backlog())
        if not all(status.end for status in self._lifecycle.splits):
            asyncio.get_running_loop().call_later(2 * REPORT_EVERY_S, self._export_while_open)

    # Resume

    async def state_within(self, split: int, loop: int, rows: int) -> State:
        return await self._epoch_of(split, loop).state(rows)

    async def state_between(self, split: int) -> tuple[State, list[str]]:
        """The state of a split whose caller has no loop open, and warnings about it."""
        status = self._lifecycle.splits[split]
        if status.phase is Phase.READING:
            raise StateError(
                f"another copy of split {split} is in the middle of an epoch, and only that copy "
                "knows how many rows it has handed out; call state_dict() on the one that iterates"
            )
        warnings = []
        if status.gave_up and status.loop and status.next_epoch > status.loop.epoch:
            warnings.append(
                "the last loop was left early, which gave up the rest of its epoch, so this state "
                f"resumes at the start of epoch {status.next_epoch}; to resume mid-epoch, call "
                "state_dict() inside the loop"
            )
        return status.next_resume or await self._source.state_before(status.next_epoch), warnings

    async def load(
        self, split: int, state: State, check_stream: bool, remix: bool
    ) -> tuple[list[str], list[str]]:
        """Returns what the caller should log, and what it should warn of."""
        request = state, check_stream, remix
        # All ranks share the work.
        if not self._adoption or self._adoption[0] != request or _has_failed(self._adoption[1]):
            self._adoption = request, asyncio.create_task(self._source.adopt(*request))
        state, stream = await asyncio.shield(self._adoption[1])
        self._lifecycle.load(split, state)
        saved, same_data = state.position.layout, check_stream or state.position.frontier
        if self._options.epoch_rows == "count" and saved.counted and same_data:
            self._source.set_count(saved.epoch_rows)
        self._source.seekable = stream
        self._follow_lifecycle()
        self._alerts.remixed(stream.warning if stream else "")
        notes = []
        if self._explain_no_seek and state.position.frontier:
            self._explain_no_seek, notes = False, [_NO_SEEK]
        elif (
            state.seek and not check_stream and any(c.rows is None for c in state.seek.begun_chunks)
        ):
            notes = [_NO_COUNTS]
        return notes, self._alerts.take()

    # Questions that use up no epoch

    async def summary(self, split: int) -> EpochSummary | None:
        return self._summaries.get(split)

    async def num_rows(self) -> int | None:
        await self._count_once()
        layout = self._source.layout
        total = self._source.total if layout.fixed_rows is None else layout.fixed_rows
        return None if total is None else layout.share(total)

    async def next_epoch(self, split: int) -> int:
        return self._lifecycle.splits[split].next_epoch

    async def next_rows(self, split: int) -> int | None:
        status, rows = self._lifecycle.splits[split], await self.num_rows()
        if rows is not None and status.next_resume:
            layout = self._source.layout
            earlier, level = status.next_resume.position.consumed_under(layout)
            rows = layout.share(max(0, (layout.fixed_rows or self._source.total or 0) - earlier))
            return rows - level
        return rows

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
        key = self._lifecycle.splits[split].next_epoch, rows
        if key not in self._peeks:  # Ranks that ask at the same time share one run.
            self._peeks[key] = asyncio.create_task(first_blocks(self._source, *key))
            self._peeks[key].add_done_callback(lambda _: self._peeks.pop(key))
        spans = []
        for block in await self._peeks[key]:
            spans.append(Span(block.ref, block.rows, range(block.rows)[:rows], False, block.nbytes))
            rows -= block.rows
        return spans
