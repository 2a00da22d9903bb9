"""The runs that are under way, kept in step with the lifecycle."""

import asyncio

from ... import _ray
from ..messages import EpochSummary, Outcome
from .alerts import Alerts
from .dataset import SplitDataset
from .lag import limit_lag
from .lifecycle import Lifecycle, Run
from .monitor import count_remainder
from .origin import Origin
from .run import LiveRun


class LiveRuns:
    """Starts a `LiveRun` for each run that the lifecycle begins, and frees what that releases.

    Attributes:
        summaries: Each split's last finished live.
        latest: The execution of the epoch that was claimed last.
    """

    def __init__(
        self, data: SplitDataset, origin: Origin, lifecycle: Lifecycle, alerts: Alerts
    ) -> None:
        self._data, self._origin, self._lifecycle, self._alerts = data, origin, lifecycle, alerts
        self.by_run: dict[Run, LiveRun] = {}
        self.summaries: dict[int, EpochSummary] = {}
        self.latest: _ray.Execution | None = None
        self._prefetch: asyncio.Task[None] | None = None

    def of(self, split: int, loop: int) -> LiveRun:
        return self.by_run[self._lifecycle.run_of(split, loop)]

    def claim(self, split: int, batch_size: int) -> LiveRun:
        """Begin a loop of the split over its next live."""
        run = self._lifecycle.claim(split)
        self.follow(batch_size)
        live = self.by_run[run]
        self._data.stats, self.latest = live.stats, live.execution
        if self._data.options.prefetch_next_epoch and run.claims == 1:
            self._prefetch = asyncio.create_task(self._prefetch_after(run, batch_size))
        self._alerts.check_side_by_side(self._lifecycle.runs)
        return live

    def end_loop(self, split: int, loop: int, outcome: Outcome) -> None:
        if not outcome.read_all:
            self._lifecycle.leave(split, loop, outcome.only_looked)
            return self.follow()
        live = self.of(split, loop)
        summary = self.summaries[split] = live.summary(split, outcome.activity.waited_s)
        if not live.summarized:
            live.summarized = True
            count_remainder(self._data.name, summary)
        self._lifecycle.finish(split, loop, outcome.only_looked)
        self.follow()
        self._limit_lag()

    def follow(self, opening: int = 1) -> None:
        """Free what the lifecycle's last event released, and start the runs that it began."""
        released = self._lifecycle.take_released()
        for run, split in released:
            self.by_run[run].release(split)
        for run in {run for run, _ in released if not run.members}:
            self.by_run.pop(run).stop()
        for run in self._lifecycle.runs:
            if run not in self.by_run:
                self.by_run[run] = LiveRun(self._data, self._origin, run, opening, self._limit_lag)

    def _limit_lag(self) -> None:
        if limit_lag(self._data, self._lifecycle, self.by_run, self._alerts):
            self.follow()

    async def _prefetch_after(self, run: Run, opening: int) -> None:
        if run in self.by_run and await self.by_run[run].pipeline_has_run():
            self._lifecycle.begin_early(run.epoch + 1)
            self.follow(opening)
