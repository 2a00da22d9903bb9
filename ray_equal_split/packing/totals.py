"""Adds up the counts of all packing tasks, and reports them once, when the execution ends.

A task leaves its counts so far in the name of a key in Ray's key-value store, so no actor has to
start or be kept alive. The executor removes the keys as they come, and keeps one entry for each
task, so a task that runs twice counts once.
"""

import functools
import json
import time
import uuid
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import pyarrow as pa
import ray
from ray.data import DataContext

from .. import _ray
from .counts import Counts
from .options import PackOptions

_PREFIX = "counts/"
_COLLECT_EVERY_S = 0.25
_ABANDONED_AFTER_S = 3600  # Its execution has ended or died, so any other may remove the key.


def _unique() -> str:
    return uuid.uuid4().hex


@dataclass
class Totals(_ray.ExecutionCallback):
    options: PackOptions
    stage: str = field(default_factory=_unique)
    execution: str = field(default_factory=_unique)
    tasks: dict[int, Counts] = field(default_factory=dict)
    collected_at: float = 0.0

    def attach(self, context: DataContext) -> None:
        """Have each execution under `context` make `Totals` of its own for this stage."""
        factory: Any = functools.partial(Totals, self.options, self.stage)
        context.custom_execution_callback_classes.append(factory)

    def counted(self, windows: Iterable[tuple[pa.Table, Counts]]) -> Iterator[pa.Table]:
        """In a task: the packs of each window. Their counts go to the executor."""
        execution, total, sent = _ray.task_tag(self.stage), Counts(), 0

        def send() -> int:
            report = json.dumps([int(time.time()), _ray.task_number(), total])
            _ray.write_key(f"{_PREFIX}{execution}/{report}")
            return total.windows

        for packs, counts in windows:
            total = total.plus(counts)
            if execution and total.windows >= 8 * sent:  # Early too: the task may be cancelled.
                sent = send()
            yield packs
        if not execution:  # `a.union(packs)` runs under the context of `a`, which collects none.
            total.log(self.options)
        elif total.windows > sent:
            send()

    def before_execution_starts(self, executor: object) -> None:
        _ray.tag_tasks(executor, self.stage, self.execution)
        for key in _ray.list_keys(_PREFIX):
            if _report_in(key)[0] < time.time() - _ABANDONED_AFTER_S:
                _ray.delete_key(key)

    def on_execution_step(self, executor: object) -> None:
        if time.monotonic() - self.collected_at >= _COLLECT_EVERY_S:
            self._collect()

    def after_execution_succeeds(self, executor: object) -> None:
        self._collect()
        functools.reduce(Counts.plus, list(self.tasks.values()), Counts()).log(self.options)

    def after_execution_fails(self, executor: object, error: Exception) -> None:
        self.after_execution_succeeds(executor)

    def _collect(self) -> None:
        if not ray.is_initialized():  # An abandoned execution may end after Ray has shut down.
            return
        for key in _ray.list_keys(f"{_PREFIX}{self.execution}/"):
            _, task, counts = _report_in(key)
            self.tasks[task] = max(Counts(*counts), self.tasks.get(task, Counts()))
            _ray.delete_key(key)
        self.collected_at = time.monotonic()


def _report_in(key: str) -> Any:
    return json.loads(key.rpartition("/")[2])
