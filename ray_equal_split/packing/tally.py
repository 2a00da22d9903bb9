"""Adds up the counts of all packing tasks, and reports them once, when the execution ends.

Each task leaves its counts in the name of a key in Ray's key-value store. So no actor has to start
or be kept alive, and one request fetches them all.
"""

import functools
import json
import uuid
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.data import DataContext

from .. import _ray
from .counts import Counts
from .options import PackOptions


def _unique() -> str:
    return uuid.uuid4().hex


@dataclass
class Tally(_ray.ExecutionCallback):
    options: PackOptions
    stage: str = field(default_factory=_unique)
    execution: str = field(default_factory=_unique)

    def attach(self, context: DataContext) -> None:
        """Have each execution under `context` make a `Tally` of its own for this stage."""
        factory: Any = functools.partial(Tally, self.options, self.stage)
        context.custom_execution_callback_classes.append(factory)

    def add(self, counts: Counts) -> None:
        """Called in a task."""
        if execution := _ray.task_tag(self.stage):
            _ray.write_note(f"{execution}/{_unique()}/{json.dumps(counts)}")
        else:  # `a.union(packs)` runs under the context of `a`, where nobody would collect.
            counts.log(self.options)

    def before_execution_starts(self, executor: object) -> None:
        _ray.tag_tasks(executor, self.stage, self.execution)

    def after_execution_succeeds(self, executor: object) -> None:
        if ray.is_initialized():  # An abandoned execution may be collected after Ray has shut down.
            keys = _ray.take_keys(self.execution)
            counts = (Counts(*json.loads(key.rpartition("/")[2])) for key in keys)
            functools.reduce(Counts.plus, counts, Counts()).log(self.options)

    def after_execution_fails(self, executor: object, error: Exception) -> None:
        self.after_execution_succeeds(executor)
