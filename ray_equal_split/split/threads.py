"""Work that must not block the coordinator's event loop."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import ray

from .. import _ray

T = TypeVar("T")

_SMALL_BYTES = 2**20

# A thread starts only when none is idle. With a tight limit, one epoch could wait for another.
_threads = ThreadPoolExecutor(max_workers=1024, thread_name_prefix="ray_equal_split")


def in_thread(function: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(_threads, function, *args)


def in_background(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """Start a task whose error is not logged. It is raised only if someone needs the result."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


class SharedWork(Generic[T]):
    """Work that callers with the same key share. A failure is never kept: the next one tries again.

    With `keep`, the latest result also serves those who ask after it is done.
    """

    def __init__(self, keep: bool) -> None:
        self._keep = keep
        self._tasks: list[tuple[object, asyncio.Future[T]]] = []

    async def result(self, key: object, start: Callable[[], Awaitable[T]]) -> T:
        task = next((task for known, task in self._tasks if known == key), None)
        if task is None:
            task = asyncio.ensure_future(start())
            task.add_done_callback(self._forget)
            self._tasks = [*(each for each in self._tasks if not each[1].done()), (key, task)]
        return await asyncio.shield(task)

    def _forget(self, task: "asyncio.Future[T]") -> None:
        if task.cancelled() or task.exception() or not self._keep:
            self._tasks = [each for each in self._tasks if each[1] is not task]


async def on_block(function: Callable[..., T], block: _ray.Block, *args: Any) -> T:
    """`function(the block's data, *args)`, without moving a large block to this node.

    A task would do for any block, but it may have to start a worker process, which takes seconds.
    """
    if block.nbytes <= _SMALL_BYTES or _ray.is_on_this_node(block):
        return await in_thread(lambda: function(ray.get(block.ref), *args))
    return await _call.remote(function, block.ref, *args)


@ray.remote(num_cpus=0)
def _call(function: Callable[..., T], *args: Any) -> T:
    return function(*args)
