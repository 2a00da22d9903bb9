"""Runs many small jobs on the cluster, with progress."""

import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import ray

from .. import _ray
from .._common.progress import ProgressLine

T = TypeVar("T")
U = TypeVar("U")

_MOST_TASKS = 512
_JOBS_AT_ONCE = 64
_MOST_NAMES = 64
_connecting = threading.Lock()


def map_on_cluster(
    function: Callable[[Sequence[T]], list[U]],
    jobs: Sequence[T],
    task_options: dict[str, Any] | None,
    progress: ProgressLine,
    files_of: Callable[[Sequence[T]], Iterable[str]],
) -> list[U]:
    """A result for each job. `function` gets them a batch at a time, and a ValueError as it is.

    `files_of` names the files behind some jobs, for an error. Without `task_options` this process
    does the work, and no cluster is needed.
    """
    progress.total = len(jobs)
    if task_options is None:
        return _map_here(function, jobs, progress)
    connect()
    tasks = min(_MOST_TASKS, 8 * int(ray.cluster_resources().get("CPU", 1)))
    size = -(-len(jobs) // tasks)
    remote = _run.options(**_ray.plain_task_options(task_options))
    shared = ray.put(function)
    refs = [remote.remote(shared, jobs[i : i + size]) for i in range(0, len(jobs), size)]
    results: dict[Any, list[U]] = {}
    pending, done = refs, list[Any]()
    try:
        while pending:
            done, pending = ray.wait(pending, timeout=1)
            results |= {ref: ray.get(ref) for ref in done}
            progress.add(sum(len(results[ref]) for ref in done))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ValueError):
            raise error.cause from error
        raise
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
        start = refs.index(done[0]) * size
        raise ValueError(killed_its_worker(files_of(jobs[start : start + size]))) from error
    finally:
        progress.close()
        for ref in pending:
            ray.cancel(ref)
    return [result for ref in refs for result in results[ref]]


def _map_here(
    function: Callable[[Sequence[T]], list[U]], jobs: Sequence[T], progress: ProgressLine
) -> list[U]:
    results: list[U] = []
    for start in range(0, len(jobs), _JOBS_AT_ONCE):
        results += function(jobs[start : start + _JOBS_AT_ONCE])
        progress.add(len(results) - start)
    progress.close()
    return results


def connect() -> None:
    """Start or join a cluster if there is none yet, as Ray's own readers do."""
    with _connecting:
        if not ray.is_initialized():
            ray.init()


def killed_its_worker(files: Iterable[str]) -> str:
    names = list(dict.fromkeys(files))
    more = f" and {len(names) - _MOST_NAMES:,} more" if len(names) > _MOST_NAMES else ""
    return (
        f"the worker died each time that it worked on rows of {', '.join(names[:_MOST_NAMES])}"
        f"{more}. If it ran out of memory, lower chunk_bytes or pass memory=. If a row crashes the "
        "transform, filter it out, and resume with remix=True"
    )


@ray.remote
def _run(function: Callable[[Sequence[Any]], list[Any]], jobs: Sequence[Any]) -> list[Any]:
    return function(jobs)
