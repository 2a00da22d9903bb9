"""The dataset as the coordinator sees it: a stream of blocks for each epoch, pulled on demand."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

import ray
from ray.data import Dataset

from .. import _ray
from .._ray import Block
from .errors import SplitError
from .options import SplitOptions
from .queues import MOST_SPANS, Budget

T = TypeVar("T")

# A thread starts only when none is idle. With a tight limit, one epoch could wait for another.
_threads = ThreadPoolExecutor(max_workers=1024, thread_name_prefix="ray_equal_split")

# An idle pipeline keeps its actors, and tasks that wait for room for their output. On a full
# cluster another pipeline, of any coordinator, could then wait for ever. So one that has waited
# this long, and finds no free processor, changes a note that idle pipelines watch.
PATIENCE_S = 2.0
_STARVING = b"ray_equal_split/starving"


def in_thread(function: Callable[..., T], *args: Any) -> "asyncio.Future[T]":
    return asyncio.get_running_loop().run_in_executor(_threads, function, *args)


class Source:
    """What all epochs of a dataset share."""

    def __init__(self, ds: Dataset, options: SplitOptions) -> None:
        self.ds, self.options = ds, options
        self.total = _ray.known_rows(ds)
        self.stored = _ray.stored_blocks(ds)
        if self.stored:
            self.stored = self.locate(self.stored)
        self.store_bytes = ray.cluster_resources().get("object_store_memory", float("inf"))
        self.budget = Budget.of(options, self.store_bytes, self.stored is not None)
        schema = ds.schema(fetch_if_missing=False)
        self.schema = schema and schema.base_schema
        self.stats: Callable[[], str] = ds.stats  # Of the latest run.
        self.running: set[_ray.Execution] = set()

    def locate(self, blocks: list[Block]) -> list[Block]:
        """Add each block's node. It is only a hint, not worth a long wait or an error."""
        if self.options.nodes and blocks:
            with contextlib.suppress(ray.exceptions.RayError):
                found = ray.experimental.get_object_locations([b.ref for b in blocks], 5000)
                nodes = {ref: place["node_ids"] for ref, place in found.items()}
                return [replace(b, node=next(iter(nodes.get(b.ref, ())), None)) for b in blocks]
        return blocks

    def enough(self, blocks: list[Block], nbytes: int) -> bool:
        """Whether one pull has a full reply for every shard."""
        shards = self.options.n // self.options.replicas
        return nbytes >= shards * self.budget.reply or len(blocks) >= shards * MOST_SPANS

    def open(self, epoch: int) -> "Stream":
        if self.stored is not None:
            return Stream(self)
        return Pipeline(self, _ray.Execution(self.ds, epoch, self.options.deterministic))

    async def first_blocks(self, epoch: int, rows: int) -> list[Block]:
        """Blocks that hold the first `rows` rows of an epoch, from a run of their own."""
        stream = Stream(self)
        if self.stored is None:
            limited = await in_thread(self.ds.limit, rows)
            stream = Pipeline(self, _ray.Execution(limited, epoch, ordered=True), for_epoch=False)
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
    """One pass over blocks that are already in the object store."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._rest = deque(source.stored or ())

    async def pull(self, passed: int) -> tuple[list[Block], bool]:
        """The next blocks, and whether they are the last. The leader has read `passed` rows."""
        blocks: list[Block] = []
        nbytes = 0
        while self._rest and not self._source.enough(blocks, nbytes):
            blocks.append(self._rest.popleft())
            nbytes += blocks[-1].nbytes
        return blocks, not self._rest

    def stop(self) -> None:
        self._rest.clear()


class Pipeline(Stream):
    """One run of the dataset's operators. It starts at once, and runs as far as Ray's budget."""

    def __init__(self, source: Source, execution: _ray.Execution, for_epoch: bool = True) -> None:
        super().__init__(source)
        self._execution, self._for_epoch = execution, for_epoch
        self._note: bytes | None = None
        source.running.add(execution)
        self._started = in_thread(execution.start)

    @property
    def has_run(self) -> bool:
        return self._execution.has_run()

    async def pull(self, passed: int) -> tuple[list[Block], bool]:
        await self._started
        if self._for_epoch:
            self._source.stats = self._execution.stats
        pulling = in_thread(self._pull, passed)
        try:
            await asyncio.wait([pulling], timeout=PATIENCE_S)
            while not pulling.done():
                await in_thread(self._call_for_room)
                await asyncio.wait([pulling], timeout=PATIENCE_S / 4)
            return pulling.result()
        finally:
            pulling.cancel()

    def _pull(self, passed: int) -> tuple[list[Block], bool]:
        source = self._source
        blocks, last = self._execution.pull(source.enough, passed)
        source.schema = self._execution.schema or source.schema
        if any(block.rows is None for block in blocks):
            raise SplitError("the dataset has a block whose row count is unknown")
        return source.locate(blocks), last

    def _call_for_room(self) -> None:
        if self._execution.lacks_processors():
            _ray.write_note(_STARVING, os.urandom(8))

    def is_in_the_way(self) -> bool:
        """Whether it holds processors, and a pipeline has called for room since the last look."""
        previous, self._note = self._note, _ray.read_note(_STARVING) or b""
        return previous not in (None, self._note) and self._execution.holds_processors()

    def stop(self) -> None:
        self._source.running.discard(self._execution)
        _threads.submit(self._execution.stop)
