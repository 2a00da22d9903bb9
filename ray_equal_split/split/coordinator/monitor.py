"""Keeps what each split last reported, for `progress()` and for the metrics."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from ... import _ray
from ..._common import metrics
from ..messages import REPORT_EVERY_S, Activity, EpochSummary, report_every_s
from ..progress import Progress, SplitProgress
from .lifecycle import Lifecycle, Mode, SplitStatus

_MOST_FORWARDED = 32  # Splits at a time. Ray's own metrics take a call for each.


@dataclass
class _Latest:
    """A split's last report."""

    activity: Activity = field(default_factory=Activity)
    run: str = ""  # Ray's id of the run that it reads.
    heard_at: float = field(default_factory=time.monotonic)


class Monitor:
    """Turns the splits' reports into `Progress` and into metrics.

    `backlog` returns the bytes that are queued for each split.
    """

    def __init__(
        self, dataset: str, lifecycle: Lifecycle, backlog: Callable[[], Counter[int]]
    ) -> None:
        self.dataset, self._lifecycle, self._backlog = dataset, lifecycle, backlog
        self._is_exporting, n = False, len(lifecycle.splits)
        self._latest = [_Latest() for _ in range(n)]
        self._rows, self._waited_s = Counter[int](), dict[int, float]()  # Not yet exported.
        self._passes: dict[str, Any] = {}
        self._to_forward: dict[int, None] = {}
        self._forwarding = ThreadPoolExecutor(1, "ray_equal_split.metrics")

    def begin(self, split: int) -> None:
        self._latest[split] = _Latest()
        if not self._is_exporting:
            self._is_exporting = True
            asyncio.get_running_loop().call_later(REPORT_EVERY_S, self._export_while_open)

    def record(self, split: int, activity: Activity, run: str) -> None:
        before = self._latest[split].activity
        if activity.elapsed_s >= before.elapsed_s:  # Calls may overtake each other.
            self._latest[split] = _Latest(activity, run)
            self._rows[split] += activity.rows - before.rows
            waited_s = activity.waited_s - before.waited_s
            self._waited_s[split] = self._waited_s.get(split, 0) + waited_s
            self._to_forward[split] = None

    def progress(self, execution: _ray.Execution | None) -> Progress:
        """That of all splits, with what the tasks of `execution` have counted."""
        backlog = self._backlog()
        statuses = enumerate(self._lifecycle.splits)
        totals = defaultdict[str, Counter[str]](Counter)
        for counter in execution.counters if execution else ():
            totals[counter.kind].update(counter.totals)
        splits = [self._progress_of(split, status, backlog[split]) for split, status in statuses]
        packing = dict(totals["packing"])
        sources = dict(totals["sources"])
        # They count from the start of training, so they hold until a new epoch has its own.
        self._passes = dict(totals["passes"]) or self._passes
        damaged = len(totals["damaged"])
        return Progress(self.dataset, splits, packing, sources, damaged, self._passes)

    def _progress_of(self, split: int, status: SplitStatus, backlog: int) -> SplitProgress:
        activity, age = self._latest[split].activity, self._age(split)
        state, reading = status.mode.value, status.mode is Mode.READING
        # A split that waits goes on saying so. One that has fallen silent may have died.
        if reading and activity.waiting and age < 3 * report_every_s(len(self._latest)):
            state = "waiting"
        if status.loop is None or status.mode is Mode.LOADED:
            return SplitProgress(split, state, status.next_epoch, 0, 0, 0, age, backlog)
        elapsed_s = activity.elapsed_s + age * reading
        idle_s = activity.idle_s + age
        epoch = status.loop.epoch
        return SplitProgress(
            split, state, epoch, activity.rows, activity.waited_s, elapsed_s, idle_s, backlog
        )

    def _age(self, split: int) -> float:
        return time.monotonic() - self._latest[split].heard_at

    def _export_while_open(self) -> None:
        """Export the metrics now, and again every few seconds until all splits have closed."""
        self.export(self._backlog())
        if not all(status.end for status in self._lifecycle.splits):
            # A timer, since a task that is pending when the actor ends would be logged.
            wait_s = 2 * report_every_s(len(self._latest))
            asyncio.get_running_loop().call_later(wait_s, self._export_while_open)

    def export(self, backlog: Mapping[int, int]) -> None:
        for split, latest in enumerate(self._latest):
            tags = {"dataset": self.dataset, "split": str(split)}
            idle_s = latest.activity.idle_s + self._age(split)
            metrics.count("rows", "Rows handed out.", self._rows.pop(split, 0), **tags)
            waited_s = self._waited_s.pop(split, 0)
            metrics.count("waited_seconds", "Time spent waiting for batches.", waited_s, **tags)
            metrics.gauge("idle_seconds", "Time since the last batch.", idle_s, **tags)
            metrics.gauge("backlog_bytes", "Dealt, not fetched.", backlog.get(split, 0), **tags)
        self._forward_to_ray()

    def _forward_to_ray(self) -> None:
        """Set Ray's own iteration metrics, for the splits that have waited longest for that."""
        for split in list(islice(self._to_forward, _MOST_FORWARDED)):
            del self._to_forward[split]
            if run := self._latest[split].run:
                self._forwarding.submit(_forward, run, split, self._latest[split].activity)


def count_remainder(dataset: str, epoch: EpochSummary) -> None:
    metrics.count("dropped_rows", "Rows that no split got.", epoch.total_dropped, dataset=dataset)
    about = "Repeats that filled up splits."
    metrics.count("padded_rows", about, epoch.total_padded, dataset=dataset)


def _forward(run: str, split: int, activity: Activity) -> None:
    seconds = dict(activity.seconds) | {
        "total": activity.elapsed_s,
        "total_blocked": activity.waited_s,
        "user": activity.elapsed_s - activity.waited_s,
    }
    _ray.report_iteration(run, split, seconds, activity.rows, activity.batches)
