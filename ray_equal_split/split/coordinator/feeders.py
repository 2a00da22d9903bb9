"""Keeps a `Feeder` for each epoch that some split is reading, or is about to read."""

import asyncio

from ... import _ray
from ..dataset import SplitDataset
from ..errors import StateError
from ..messages import EpochSummary, LoopEnd, LoopPlan, Overlap
from ..phases import Phase
from ..resume.origin import Origin
from ..resume.state import State
from ..threads import in_background
from .alerts import Alerts
from .early_chunk import EarlyChunk, Start
from .feeder import Feeder
from .lag import limit_lag
from .lifecycle import EpochRun, Lifecycle
from .monitor import count_remainder

# Planning the next epoch holds the interpreter's lock, which would delay this one's first replies.
_FIRST_REPLIES_S = 0.02


class Feeders:
    """Starts a `Feeder` for each run that the lifecycle begins, and frees what that releases.

    Attributes:
        origins: The one that each split follows.
        summaries: Each split's last finished epoch.
        left_at: The state of each split that has left a loop early. It holds until that split
            begins or names an epoch.
        latest: The execution of the epoch that was claimed last.
    """

    def __init__(
        self, data: SplitDataset, origin: Origin, lifecycle: Lifecycle, alerts: Alerts
    ) -> None:
        self._data, self._lifecycle, self._alerts = data, lifecycle, alerts
        self.origins = [origin] * data.options.n
        self.by_run: dict[EpochRun, Feeder] = {}
        self.summaries: dict[int, EpochSummary] = {}
        self.left_at: dict[int, asyncio.Task[State]] = {}
        self.latest: _ray.Execution | None = None
        self._prefetch: asyncio.Task[None] | None = None
        self._early_chunk = EarlyChunk(data)

    def expect(self, split: int) -> None:
        """Begin the first chunk of the split's next epoch, unless some run is under way."""
        status, ordered = self._lifecycle.splits[split], self._data.options.is_ordered
        if not (self.by_run or status.end):
            resumption = self.origins[split].resumption
            self._early_chunk.expect(
                Start(resumption, status.next_epoch, status.next_resume, ordered)
            )

    def of(self, split: int, loop: int) -> Feeder:
        return self.by_run[self._lifecycle.run_of(split, loop)]

    def claim(self, split: int, batch_size: int, plan: LoopPlan, left_at: State | None) -> Feeder:
        """Begin a loop over the split's next epoch, or over the rest of one that it has left."""
        run = self._lifecycle.claim(split, plan.changes, left_at)
        if plan.continues:  # Its rows are trained on, so `set_epoch` must not take them back.
            run.only_reader = None
        for earlier in self.by_run.values():
            if left_at and earlier.left_alone and earlier.left_alone[0] == split:
                earlier.left_alone = None
        self.left_at.pop(split, None)
        self.follow(batch_size)
        feeder = self.by_run[run]
        self._data.stats, self.latest = feeder.stats, feeder.execution
        if (plan.goes_on or self._data.options.prefetch_next_epoch) and run.claims == 1:
            self._prefetch = asyncio.create_task(self._prefetch_after(run, batch_size))
        if plan.upcoming and run.claims == 1:
            self._preparing = in_background(self._prepare(feeder, *plan.upcoming))
        self._find_overlaps()
        return feeder

    def go_on(self, split: int, origin: Origin) -> None:
        """The lifecycle has moved the split to a state of this origin."""
        left, self.origins[split] = self.origins[split], origin
        if left not in self.origins:
            left.forget_changes()
        self.left_at.pop(split, None)
        self.follow()

    async def _prepare(self, feeder: Feeder, steps: int, phase: Phase) -> None:
        """Work out a planned phase, and make its first chunk, while the steps before it compute."""
        if state := await feeder.state_ahead(steps):
            origin = await feeder.origin.after(state.where, phase, state)
            start = origin.start_after(phase, state)
            if feeder.origin in self.origins:  # Or every split has got there already.
                self._early_chunk.expect(Start(origin.resumption, start.epoch, start, True))

    def end_loop(self, split: int, loop: int, end: LoopEnd) -> None:
        run = self._lifecycle.run_of(split, loop)
        feeder = self.of(split, loop)
        rows = end.activity.rows
        if end.read_all:
            summary = self.summaries[split] = feeder.summary(split, end.activity.waited_s)
            if not feeder.summarized:
                feeder.summarized = True
                count_remainder(self._data.name, summary)
        is_named = self._lifecycle.splits[split].has_named
        if self._data.options.deterministic and not (end.read_all or is_named or run.changes):
            self.left_at[split] = in_background(_state_of(feeder, end))
        if end.only_looked and self._lifecycle.undo_look(split, loop):
            feeder.rewind(split)
        elif end.read_all:
            self._lifecycle.finish(split, loop)
        else:
            feeder.left_alone = (split, rows) if run.claims == 1 else None
            self._lifecycle.leave(split, loop)
        self.follow()
        if end.read_all:
            self._limit_lag()

    def _find_overlaps(self) -> None:
        """Note each run that one split has left for a later epoch, while others still read it.

        Those get an error if they pass the row at which it left.
        """
        for run, feeder in self.by_run.items():
            split, rows = feeder.left_alone or (0, 0)
            later = self._lifecycle.splits[split].run
            if feeder.left_alone and run.readers and later and later.epoch > run.epoch:
                feeder.overlap = Overlap(
                    rows,
                    f"split {split} left epoch {run.epoch} after {rows:,} rows and reads epoch "
                    f"{later.epoch}, while split {min(run.readers)} goes on in epoch {run.epoch}, "
                    "so their rows overlap. Look at more than one batch with peek(), or call "
                    "set_epoch() on every rank",
                )

    def follow(self, first_cut: int = 1) -> None:
        """Free what the lifecycle's last event released, and start the runs that it began."""
        released = self._lifecycle.take_released()
        for run, split in released:
            self.by_run[run].release(split)
        for run in {run for run, _ in released if not run.members}:
            self.by_run.pop(run).stop()
        for run in self._lifecycle.runs:
            if run not in self.by_run:
                self.by_run[run] = Feeder(
                    self._data,
                    next(each for each in self.origins if each.number == run.origin),
                    run,
                    first_cut,
                    self._limit_lag,
                    self._early_chunk.blocks_of,
                )

    def close(self, split: int) -> None:
        self._lifecycle.close(split)
        self.follow()
        if all(status.end for status in self._lifecycle.splits):
            self._early_chunk.drop()

    def _limit_lag(self) -> None:
        if limit_lag(self._data, self._lifecycle, self.by_run, self._alerts):
            self.follow()

    async def _prefetch_after(self, run: EpochRun, first_cut: int) -> None:
        if run in self.by_run and await self.by_run[run].pipeline_has_run():
            await asyncio.sleep(_FIRST_REPLIES_S)
            self._lifecycle.begin_early(run.epoch + 1, run.changes, run.origin)
            self.follow(first_cut)


async def _state_of(feeder: Feeder, end: LoopEnd) -> State:
    if end.stateless:
        raise StateError(end.stateless)
    return await feeder.state(end.activity.rows)
