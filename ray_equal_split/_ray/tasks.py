"""The tasks of Ray Data: their options, what a running one knows of itself, and cancelling."""

import inspect
from collections.abc import Sequence
from concurrent import futures
from typing import Any

import ray
from ray.data import Dataset

from .fit import advice, internals

_CANCEL_S = 10
_USUAL_OPTIONS = {"num_cpus", "num_gpus", "memory", "resources", "runtime_env", "label_selector"}


@internals()
def _running_task() -> Any:
    from ray.data._internal.execution.interfaces.task_context import TaskContext

    return TaskContext.get_current()


@advice("Ray's rarer task options")
def _core_options() -> set[str]:
    from ray._common.ray_option_utils import task_options

    return set(task_options)


@internals()
def tag_tasks(executor: Any, name: str, value: str) -> None:
    """Have `task_tag(name)` return `value` in the tasks of this one execution."""
    from ray.data._internal.execution.operators.map_operator import MapOperator

    for operator in executor._topology:
        if isinstance(operator, MapOperator):
            operator.add_map_task_kwargs_fn(lambda: {name: value})


@internals()
def task_tag(name: str) -> str | None:
    task = _running_task()
    return task.kwargs.get(name) if task else None


@internals()
def task_memory() -> dict[str, Any]:
    """A place for values that end with the running task. Outside a task, an empty one."""
    task = _running_task()
    return task.kwargs if task else {}


@internals()
def task_number() -> int:
    """The running task's place among those of its operator. A task that is run again keeps it."""
    return _running_task().task_idx


@internals()
def cancel_tasks(refs: Sequence[Any], force: bool = False) -> None:
    """`ray.cancel`, without the race by which that can end this process.

    When a task's reply arrives, Ray's I/O thread first notes that the task no longer runs, and then
    completes it. If another thread cancels it between the two, a check fails in Ray's core ("Tried
    to complete task that was not pending"). So we cancel on that same thread, on which Ray also
    calls back when an object is ready.
    """
    done = futures.Future[None]()

    def cancel(_: Any) -> None:
        try:
            for ref in refs:
                try:
                    ray.cancel(ref, force=force)
                except ValueError:  # An actor's task cannot be forced, and ends with its actor.
                    ray.cancel(ref)
        finally:
            done.set_result(None)

    if refs:
        ready: Any = ray.put(None)
        ready._on_completed(cancel)
        futures.wait([done], timeout=_CANCEL_S)  # That thread is gone if Ray has shut down.


def task_option_names() -> list[str]:
    """The keywords of `map_batches` that say how its tasks run."""
    ours = {"self", "fn", "batch_size", "batch_format", "udf_modifying_row_count"}
    named = set(inspect.signature(Dataset.map_batches).parameters)
    named -= {"ray_remote_args", "ray_remote_args_fn"}
    return sorted((named | (_core_options() or _USUAL_OPTIONS)) - ours)


def plain_task_options(options: dict[str, Any]) -> dict[str, Any]:
    """Those of a stage's options that an ordinary Ray task takes too."""
    known = _core_options() or _USUAL_OPTIONS
    return {name: value for name, value in options.items() if name in known}
