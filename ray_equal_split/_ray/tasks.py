"""Telling the tasks of one execution from those of another."""

from typing import Any

from .fit import internals

with internals():
    from ray.data._internal.execution.interfaces.task_context import TaskContext
    from ray.data._internal.execution.operators.map_operator import MapOperator


@internals()
def tag_tasks(executor: Any, name: str, value: str) -> None:
    """Have `task_tag(name)` return `value` in the tasks of this one execution."""
    for operator in executor._topology:
        if isinstance(operator, MapOperator):
            operator.add_map_task_kwargs_fn(lambda: {name: value})


@internals()
def task_tag(name: str) -> str | None:
    task = TaskContext.get_current()
    return task.kwargs.get(name) if task else None
