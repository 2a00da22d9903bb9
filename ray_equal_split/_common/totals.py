"""Adds up what the tasks of a stage count, in the process that runs the pipeline.

A task leaves its counts so far in the name of a key in Ray's key-value store, so no actor has to
start or be kept alive. The executor removes the keys as they come, and remembers each task's
counts, so a task that runs twice counts once.
"""

import copy
import functools
import json
import threading
import time
import uuid
from collections import Counter
from collections.abc import Mapping
from typing import Any

import ray
from ray.data import DataContext

from .. import _ray

_PREFIX = "counts/"
_COLLECT_EVERY_S = 0.25
_MOST_TASKS = 10_000  # Whose own counts are kept. An earlier one is taken to have ended.
_ABANDONED_AFTER_S = 3600  # Its execution has ended or died, so any other may remove the key.
_collecting = threading.RLock()


class TaskTotals(_ray.ExecutionCallback):
    """The stage holds one, for its tasks to `send` to. Each execution gets a copy of its own."""

    kind = ""  # Its name in `SplitIterator.progress()`.
    is_partial = False  # Its totals lack those of another execution of its epoch, so it is silent.

    def __init__(self) -> None:
        self.totals: dict[str, int] = {}  # It is replaced whole, so any thread may read it.
        self._stage = self._execution = uuid.uuid4().hex
        self._dataset = ""
        self._tasks: dict[int, dict[str, int]] = {}  # The one that reported longest ago is first.
        self._settled = bytearray()  # A bit for each task that has left `_tasks`.
        self._collected_at = 0.0

    def attach(self, context: DataContext) -> None:
        factory: Any = functools.partial(copy.deepcopy, self)
        context.custom_execution_callback_classes.append(factory)

    def send(self, counts: Mapping[str, float]) -> bool:
        """In a task: all that it has counted so far. False if no execution collects it."""
        if execution := _ray.task_tag(self._stage):
            counted = {name: value for name, value in counts.items() if value}
            report = json.dumps([int(time.time()), 1 + _ray.task_number(), counted])
            _ray.write_key(f"{_PREFIX}{execution}/{report}")
        return bool(execution)

    def add(self, more: Mapping[str, int]) -> bool:
        """In a task: `send` all that it has added so far."""
        counts = _ray.task_memory().setdefault(f"{self._stage}/counts", Counter())
        counts.update(more)
        return self.send(counts)

    def export(self, more: Mapping[str, int], dataset: str) -> None:
        """Update the metrics. The totals have just grown by `more`."""
        raise NotImplementedError

    def before_execution_starts(self, executor: object) -> None:
        self._execution = uuid.uuid4().hex
        self._dataset = _ray.dataset_name_of(executor) or ""
        self.is_partial = _ray.is_partial(executor)
        _ray.tag_tasks(executor, self._stage, self._execution)
        for key in _ray.list_keys(_PREFIX):
            if _report_in(key)[0] < time.time() - _ABANDONED_AFTER_S:
                _ray.delete_key(key)

    def on_execution_step(self, executor: object) -> None:
        if time.monotonic() - self._collected_at >= _COLLECT_EVERY_S:
            self.collect()

    def after_execution_succeeds(self, executor: object) -> None:
        self.conclude()

    def conclude(self) -> None:
        """No further count will come. This may be called twice."""
        self.collect()

    def after_execution_fails(self, executor: object, error: Exception) -> None:
        self.after_execution_succeeds(executor)

    def collect(self) -> None:
        """Take in what the tasks have sent. Any thread may call this."""
        if ray.is_initialized():  # An abandoned execution may end after Ray has shut down.
            with _collecting:
                self._collect()

    def take_over(self, earlier: "TaskTotals") -> None:
        """Add the totals of the execution that made the epoch's first chunk, as task 0."""
        with _collecting:
            self.merge(0, earlier.totals)
            self.is_partial = False

    def merge(self, task: int, counts: Mapping[str, int]) -> Mapping[str, int]:
        """Take in all that a task has counted so far, and return by how much the totals grew."""
        byte, bit = divmod(task, 8)
        if byte < len(self._settled) and self._settled[byte] >> bit & 1:
            return {}  # Ray has run it again, long after it was counted.
        known = Counter(self._tasks.pop(task, None))
        more = Counter(counts) - known
        self._tasks[task] = dict(known | Counter(counts))
        self.totals = dict(Counter(self.totals) + more)
        if len(self._tasks) > _MOST_TASKS:
            del self._tasks[oldest := next(iter(self._tasks))]
            byte, bit = divmod(oldest, 8)
            self._settled += bytes(max(0, byte + 1 - len(self._settled)))
            self._settled[byte] |= 1 << bit
        return more

    def _collect(self) -> None:
        more = Counter[str]()
        for key in _ray.list_keys(f"{_PREFIX}{self._execution}/"):
            more.update(self.merge(*_report_in(key)[1:]))
            _ray.delete_key(key)
        self.export(more, self._dataset)
        self._collected_at = time.monotonic()


def balance_of(context: DataContext) -> int:
    """The `balance` of `pack` in a Dataset with this context, or 1 if there is none."""
    attached = (getattr(each, "args", ()) for each in context.custom_execution_callback_classes)
    return max((getattr(totals, "balance", 1) for args in attached for totals in args), default=1)


def _report_in(key: str) -> Any:
    return json.loads(key.split("/", 2)[2])
