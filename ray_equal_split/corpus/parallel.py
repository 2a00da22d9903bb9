"""Runs many small jobs on the cluster, with progress."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import ray

from .. import _ray
from .._progress import ProgressLine

T = TypeVar("T")
U = TypeVar("U")

_MOST_TASKS = 512


def map_on_cluster(
    function: Callable[[Sequence[T]], list[U]],
    jobs: Sequence[T],
    task_options: dict[str, Any],
    progress: ProgressLine,
) -> list[U]:
    """A result for each job. `function` gets them a batch at a time, and a ValueError as it is."""
    if not ray.is_initialized():
        ray.init()
    tasks = min(_MOST_TASKS, 8 * int(ray.cluster_resources().get("CPU", 1)))
    size = -(-len(jobs) // tasks)
    remote = _run.options(**_ray.plain_task_options(task_options))
    shared = ray.put(function)
    refs = [remote.remote(shared, jobs[i : i + size]) for i in range(0, len(jobs), size)]
    results: dict[Any, list[U]] = {}
    pending = refs
    try:
        while pending:
            done, pending = ray.wait(pending, timeout=1)
            results |= {ref: ray.get(ref) for ref in done}
            progress.add(sum(len(results[ref]) for ref in done))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ValueError):
            raise error.cause from error
        raise
    finally:
        for ref in pending:
            ray.cancel(ref)
    return [result for ref in refs for result in results[ref]]


@ray.remote
def _run(function: Callable[[Sequence[Any]], list[Any]], jobs: Sequence[Any]) -> list[Any]:
    return function(jobs)
