"""The blocks of one pass over the dataset, pulled on demand.

An idle pipeline keeps its actors, and tasks that wait for room for their output. On a full cluster
another pipeline, of any coordinator, could then wait for ever. So one that has waited long and
finds no free processor *calls for room*, by changing a note that idle pipelines watch.
"""

import asyncio
import gc
import os
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from .. import _ray
from .._ray import Block
from .source import Source

T = TypeVar("T")

_NOTE = "call for room"
_PATIENCE_S = 2.0
_CALL_S, _LISTEN_S = 0.5, 1.0  # Calls come faster than looks, so every look sees a new one.
_POLL_S = 0.05

# A thread starts only when none is idle. With a tight limit, one epoch could wait for another.
_threads = ThreadPoolExecutor(max_workers=1024, thread_name_prefix="ray_equal_split")


def in_thread(function: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(_threads, function, *args)


def open_stream(source: Source, epoch: int) -> "Stream":
    if source.stored is not None:
        return Stream(source)
    return Pipeline(source, _ray.Execution(source.ds, epoch, source.options.deterministic))


async def first_blocks(source: Source, epoch: int, rows: int) -> list[Block]:
    """Blocks that hold the first `rows` rows of an epoch, from a run of their own."""
    stream = Stream(source)
    if source.stored is None:
        limited = await in_thread(source.ds.limit, rows)
        stream = Pipeline(source, _ray.Execution(limited, epoch, ordered=True))
    blocks, last = [], False
    try:
        while rows > 0 and not last:
            pulled, last = await stream.pull(0)
            for block in pulled:
                if rows > 0:
                    blocks.append(block)
                    rows -= block.rows
    finally:
        stream.stop()
    return blocks


class Stream:
    """Blocks that are already in the object store."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._ready = deque(source.stored or ())
        self.stats: Callable[[], str] = source.ds.stats

    async def pull(self, passed: int) -> tuple[list[Block], bool]:
        """The next blocks, and whether they are the last. The leader has read `passed` rows."""
        blocks: list[Block] = []
        nbytes = 0
        while self._ready and not self._source.enough(len(blocks), nbytes):
            blocks.append(self._ready.popleft())
            nbytes += blocks[-1].nbytes
        return blocks, not self._ready

    async def has_run(self) -> None:
        """Wait until no work is left, although blocks may still wait to be pulled."""

    def stop(self) -> None:
        self._ready.clear()


class Pipeline(Stream):
    """One run of the dataset's operators. It starts at once, and runs as far as Ray's budget."""

    def __init__(self, source: Source, execution: _ray.Execution) -> None:
        super().__init__(source)
        self._execution, self.stats = execution, execution.stats
        self._ended = asyncio.Event()
        self._error: Exception | None = None
        self._filling = asyncio.Lock()
        self._patience_s = _PATIENCE_S
        source.running.add(execution)
        self._started = in_thread(execution.start)
        self._watch = asyncio.create_task(self._watch_while_idle())

    async def pull(self, passed: int) -> tuple[list[Block], bool]:
        if not self._ready:
            async with self._filling:
                if not self._ready:
                    await self._fill(passed)
        if self._error and not self._ready:
            raise self._error
        blocks, emptied = await super().pull(passed)
        return blocks, emptied and self._ended.is_set() and not self._error

    async def has_run(self) -> None:
        await self._ended.wait()

    def stop(self) -> None:
        super().stop()
        self._watch.cancel()
        self._source.running.discard(self._execution)
        stopping = in_thread(self._execution.stop)
        if self._error or not self._ended.is_set():
            # Blocks that were in flight hang on the executor's reference cycles, and an idle actor
            # never collects those by itself. The delay lets a pull that was under way unwind.
            stopping.add_done_callback(lambda done: done.get_loop().call_later(1, gc.collect))
        self._ended.set()

    async def _fill(self, passed: float) -> None:
        """Wait for at least one more block, the end, or an error."""
        if self._ended.is_set():
            return
        began, pulling = time.monotonic(), asyncio.ensure_future(self._next_blocks(passed))
        try:
            await asyncio.wait([pulling], timeout=self._patience_s)
            while not pulling.done():
                await in_thread(self._call_for_room)
                await asyncio.wait([pulling], timeout=_CALL_S)
            blocks, last = pulling.result()
        except Exception as error:
            self._error, blocks, last = error, [], True
        finally:
            pulling.cancel()
        # A pipeline that has been this slow before is not starving when it is so again.
        self._patience_s = min(max(self._patience_s, 2 * (time.monotonic() - began)), 60)
        self._ready += blocks
        if self._execution.schema is not None:
            self._source.schema = self._execution.schema
        if last:
            self._ended.set()

    async def _next_blocks(self, passed: float) -> tuple[list[Block], bool]:
        def pull() -> tuple[list[Block], bool]:
            blocks, last = self._execution.pull(self._source.enough, passed)
            return self._source.locate(blocks), last

        await self._started
        return await in_thread(pull)

    def _call_for_room(self) -> None:
        if self._execution.lacks_processors():
            _ray.write_note(_NOTE, os.urandom(8))

    async def _watch_while_idle(self) -> None:
        """Take blocks that nobody has asked for, if that lets the pipeline give up processors.

        That is so when its work is done, since only its end releases its actors, and while another
        pipeline calls for room.
        """
        note, looked, in_the_way = None, time.monotonic(), False
        while not self._ended.is_set():
            if time.monotonic() - looked > _LISTEN_S:
                previous, note = note, await in_thread(_ray.read_note, _NOTE) or b""
                in_the_way = previous not in (None, note) and self._execution.holds_processors()
                looked = time.monotonic()
            if (in_the_way or self._execution.has_run()) and not self._filling.locked():
                async with self._filling:
                    await self._fill(passed=float("inf"))
            else:
                await asyncio.sleep(_POLL_S)
