"""Run an iterator ahead of its reader, in order."""

import contextlib
import threading
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from queue import Empty, SimpleQueue
from typing import Any, TypeVar

T = TypeVar("T")
U = TypeVar("U")

_END = object()


def ahead(items: Iterable[T], depth: int) -> Generator[T, None, None]:
    """Yield `items`, of which a thread makes up to `depth` in advance. Errors keep their place."""
    if not depth:
        yield from items
        return
    made: SimpleQueue[tuple[Any, BaseException | None]] = SimpleQueue()
    permits: SimpleQueue[None] = SimpleQueue()
    stopped = threading.Event()

    def make() -> None:
        try:
            for item in items:
                made.put((item, None))
                del item
                permits.get()
                if stopped.is_set():
                    return
            made.put((_END, None))
        except BaseException as error:
            made.put((_END, error))
        finally:
            discard_if_stopped()

    def discard_if_stopped() -> None:
        # An unread error refers to this queue through its traceback. That cycle would keep the
        # split, and so its coordinator, alive until the garbage collector next runs.
        with contextlib.suppress(Empty):
            while stopped.is_set():
                made.get_nowait()

    for _ in range(depth - 1):
        permits.put(None)
    threading.Thread(target=make, name="ray_equal_split.prefetch", daemon=True).start()
    try:
        while (result := made.get())[0] is not _END:
            permits.put(None)
            yield result[0]
        if result[1]:
            raise result[1]
    finally:
        result = (_END, None)
        stopped.set()
        discard_if_stopped()
        permits.put(None)


def mapped(
    function: Callable[[T], U], items: Iterable[T], threads: int
) -> Generator[U, None, None]:
    """`map` that works on up to `threads` items at once."""
    if threads <= 1:
        yield from map(function, items)
        return
    pool = ThreadPoolExecutor(min(threads, 4), thread_name_prefix="ray_equal_split.prefetch")
    try:
        for future in ahead((pool.submit(function, item) for item in items), threads - 1):
            yield future.result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
