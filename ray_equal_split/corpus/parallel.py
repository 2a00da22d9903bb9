"""Runs many small jobs side by side."""

import threading
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

import ray
from tqdm import tqdm

from .. import _ray
from .options import CorpusOptions

T = TypeVar("T")
U = TypeVar("U")

_MOST_NAMES = 64
_QUIET_S = 2  # Work that is done sooner shows no progress.
_connecting = threading.Lock()


def side_by_side(function: Callable[[T], U], jobs: Iterable[T], is_local: bool) -> list[U]:
    """Map `function` over the jobs: in threads, which hide a server's latency, unless local."""
    with ThreadPoolExecutor(16) as pool:
        return list((map if is_local else pool.map)(function, jobs))


def with_progress(items: Iterable[T], label: str) -> Iterable[T]:
    return tqdm(items, label, delay=_QUIET_S, mininterval=_QUIET_S)


def on_cluster(
    function: Callable[[T], U],
    jobs: Sequence[T],
    options: CorpusOptions,
    label: str,
    files_of: Callable[[T], Iterable[str]],
) -> list[U]:
    """Map `function` over the jobs, in a task each. A `ValueError` is raised as it is.

    `files_of` names the files behind a job, for an error.
    """
    if options.task_options is None:
        return list(map(function, with_progress(jobs, label)))
    connect()
    remote = _run.options(**_ray.plain_task_options(options.task_options))
    shared = ray.put(function)
    refs = [remote.remote(shared, job) for job in jobs]
    results: list[U] = []
    try:
        for ref in with_progress(refs, label):
            results.append(ray.get(ref))
    except ray.exceptions.RayTaskError as error:
        if isinstance(error.cause, ValueError):
            raise error.cause from error
        raise
    except (ray.exceptions.WorkerCrashedError, ray.exceptions.OutOfMemoryError) as error:
        raise ValueError(killed_its_worker(files_of(jobs[len(results)]))) from error
    finally:
        _ray.cancel_tasks(refs[len(results) :])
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
def _run(function: Callable[[Any], Any], job: Any) -> Any:
    return function(job)
