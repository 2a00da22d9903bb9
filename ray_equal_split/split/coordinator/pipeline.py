"""The blocks of one pass over the dataset, pulled on demand."""

import asyncio
import gc
import math
import time
from collections import deque
from collections.abc import Callable

from ray.data import Dataset

from ... import _ray
from ..._ray import Block
from ..dataset import SplitDataset
from ..resume.tracking import Tracker
from ..threads import in_thread
from .room import CALL_EVERY_S, LISTEN_EVERY_S, Room

_PATIENCE_S = 2.0  # A pipeline calls for room after waiting this long for a block.
_POLL_S = 0.05
_LEAST_ROOM_BYTES = 2**30
_MOST_CALLS_UNHEEDED = 30  # By a pipeline whose rows are all out, and whose tasks do not end.


def blocks_of(data: SplitDataset, epoch: int, ds: Dataset, ordered: bool = True) -> "StoredBlocks":
    """A run of `ds`, which is the whole dataset or the rest of it. Some blocks may be empty."""
    if data.stored is not None:
        return StoredBlocks(data)
    return ComputedBlocks(data, ds, epoch, ordered)


async def first_blocks(data: SplitDataset, ds: Dataset, epoch: int, rows: int) -> list[Block]:
    """Blocks that hold the first `rows` rows of an epoch, from a run of their own."""
    source = StoredBlocks(data)
    if data.stored is None:
        limited = await in_thread(ds.limit, rows)
        source = ComputedBlocks(data, limited, epoch, ordered=True)
    blocks, last = [], False
    try:
        while rows > 0 and not last:
            pulled, last = await source.pull(0)
            for block in pulled:
                if rows > 0 and block.rows:
                    blocks.append(block)
                    rows -= block.rows
    finally:
        source.stop()
    return blocks


async def count_rows(
    data: SplitDataset, ds: Dataset, epoch: int, tracker: Tracker | None, enough: float
) -> int:
    """The rows that a run of `ds` has to deal, from a run that stops when it has `enough`."""
    source, rows, last = blocks_of(data, epoch, ds), 0, False
    try:
        while not last and rows < enough:
            blocks, last = await source.pull(rows)
            rows += sum(block.rows for block in blocks if not tracker or tracker.add(block))
    finally:
        source.stop()
    return rows


class StoredBlocks:
    """Blocks that are already in the object store."""

    execution: _ray.Execution | None = None

    def __init__(self, data: SplitDataset) -> None:
        self._data = data
        self._ready = deque(data.stored or ())
        self.stats: Callable[[], str] = data.ds.stats

    async def pull(self, passed: int) -> tuple[list[Block], bool]:
        """The next blocks, and whether they are the last. The leader has read `passed` rows."""
        blocks: list[Block] = []
        nbytes = 0
        while self._ready and not self._data.enough(len(blocks), nbytes):
            blocks.append(self._ready.popleft())
            nbytes += blocks[-1].nbytes
        return blocks, not self._ready

    async def has_run(self) -> None:
        """Wait until no work is left, although blocks may still wait to be pulled."""

    def source_blocks(self) -> tuple[int, ...]:
        return ()

    def estimated_rows(self) -> int | None:
        return None

    def wind_down(self) -> None:
        """No further block is wanted, but those that were pulled must stay recoverable."""
        self._ready.clear()

    def stop(self) -> None:
        """No block is wanted at all."""
        self._ready.clear()


class ComputedBlocks(StoredBlocks):
    """One run of the dataset's operators. It starts at once, and runs as far as Ray's budget."""

    def __init__(
        self, data: SplitDataset, ds: Dataset, epoch: int, ordered: bool, is_partial: bool = False
    ) -> None:
        super().__init__(data)
        execution = _ray.Execution(ds, epoch, ordered, is_partial)
        self.execution: _ray.Execution = execution
        self.stats = execution.stats
        self._room = Room(epoch, max(data.store_bytes, _LEAST_ROOM_BYTES))
        self._ended = asyncio.Event()  # No further block will join `_ready`.
        self.error: Exception | None = None
        self._filling = asyncio.Lock()
        self._filled_at = time.monotonic()
        self._patience_s = _PATIENCE_S
        self._complete = False  # It has ended by itself, and left nothing in flight.
        data.running.add(execution)
        self.started = in_thread(execution.start)
        self._watch = asyncio.create_task(self._watch_until_done())

    async def pull(self, passed: int) -> tuple[list[Block], bool]:
        if not self._ready:
            async with self._filling:
                if not self._ready:
                    await self._fill(passed)
        if self.error and not self._ready:
            raise self.error
        blocks, emptied = await super().pull(passed)
        return blocks, emptied and self._ended.is_set() and not self.error

    async def has_run(self) -> None:
        await self._ended.wait()

    def source_blocks(self) -> tuple[int, ...]:
        return self.execution.source_blocks

    def estimated_rows(self) -> int | None:
        return self.execution.estimated_rows()

    def wind_down(self) -> None:
        super().wind_down()
        if steering := self.execution.steering:
            steering.wind_down()
        self._ended.set()

    def stop(self) -> None:
        super().stop()
        self._watch.cancel()
        self._ended.set()
        self._stop_execution(force=True)

    def _stop_execution(self, force: bool) -> None:
        self._data.running.discard(self.execution)
        stopping = in_thread(self.execution.stop, force)
        if not self._complete:
            # Blocks in flight hang on the executor's reference cycles, which an idle actor never
            # collects by itself. The delay lets a pull that was under way unwind.
            stopping.add_done_callback(lambda done: done.get_loop().call_later(1, gc.collect))

    async def _fill(self, passed: float) -> None:
        """Wait for at least one more block, the end, or an error."""
        if self._ended.is_set():
            return
        began = time.monotonic()
        pulling = asyncio.ensure_future(self._next_blocks(passed))
        try:
            await asyncio.wait([pulling], timeout=self._patience_s)
            while not pulling.done():
                await in_thread(self._room.call, self.execution.steering)
                await asyncio.wait([pulling], timeout=CALL_EVERY_S)
            blocks, last = pulling.result()
            self._complete = last and self.execution.has_run()
        except Exception as error:
            self.error, blocks, last = error, [], True
        finally:
            pulling.cancel()
        self._filled_at = time.monotonic()
        # A pipeline that has been this slow before is not starving when it is so again.
        self._patience_s = min(max(self._patience_s, 2 * (self._filled_at - began)), 60)
        if not self._ended.is_set():
            self._ready += blocks
        if self.execution.schema is not None:
            self._data.schema = self.execution.schema
        if last:
            self._ended.set()

    async def _next_blocks(self, passed: float) -> tuple[list[Block], bool]:
        def pull() -> tuple[list[Block], bool]:
            blocks, last = self.execution.pull(self._data.enough, passed)
            for counter in self.execution.counters if last else ():
                counter.conclude()
            return self._data.locate(blocks), last

        await self.started
        return await in_thread(pull)

    async def _watch_until_done(self) -> None:
        """Answer calls for room while it runs. Then take its last blocks, to release its actors."""
        execution, looked, calls = self.execution, time.monotonic(), 0
        while not (execution.has_run() or self.error):
            await asyncio.sleep(_POLL_S)
            if time.monotonic() - looked < LISTEN_EVERY_S:
                continue
            # Only a pipeline that waits for its readers is idle, not one that they wait for.
            if self._filling.locked() or (self._filled_at > looked and not execution.has_output()):
                self._room.forget_calls()
            elif await in_thread(self._room.answer, execution.steering):
                gc.collect()  # An actor ends with its last handle, and cycles can hold those.
                calls += self._ended.is_set()
                if calls > _MOST_CALLS_UNHEEDED:
                    self._room.say_once(
                        "stop",
                        "is cancelled, because another pipeline needs its resources. If a node "
                        "is lost now, Ray cannot rebuild the blocks that this one has made",
                    )
                    return self._stop_execution(force=True)
            looked = time.monotonic()
        while not self._ended.is_set():
            async with self._filling:
                await self._fill(passed=math.inf)
        self._stop_execution(force=False)
