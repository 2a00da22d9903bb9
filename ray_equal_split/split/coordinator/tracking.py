"""What a deterministic epoch keeps of its blocks, so that a state can name its stream."""

import asyncio
from bisect import bisect_left, bisect_right
from collections.abc import Coroutine
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ... import _ray
from ..._seekable import BegunChunk, ChunkSummary, Seekable
from ..dealing import Position
from ..resume import Sampler, Seek, hash_rows
from .threads import on_block

T = TypeVar("T")


def _in_background(work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
    """A task whose error matters only if a state needs its result."""
    task = asyncio.create_task(work)
    task.add_done_callback(lambda done: done.cancelled() or done.exception())
    return task


class Fingerprint:
    """A running hash of a stream's sampled rows."""

    def __init__(self) -> None:
        self._sampler = Sampler()
        self._hashes: list[tuple[asyncio.Task[list[str]], int]] = []  # A task, and a place in it.

    def add(self, block: _ray.Block) -> None:
        if rows := self._sampler.add(block.rows):
            earlier = self._hashes[-1][0] if self._hashes else None
            task = _in_background(self._extend(earlier, block, rows))
            self._hashes += ((task, place) for place in range(len(rows)))

    @staticmethod
    async def _extend(
        earlier: "asyncio.Task[list[str]] | None", block: _ray.Block, rows: list[int]
    ) -> list[str]:
        return await on_block(partial(hash_block, await earlier if earlier else [""]), block, rows)

    async def before(self, row: int) -> str:
        if not (count := bisect_left(self._sampler.rows, row)):
            return ""
        task, place = self._hashes[count - 1]
        return (await asyncio.shield(task))[place]


def hash_block(earlier: list[str], block: Any, rows: list[int]) -> list[str]:
    """Go on from the `earlier` hashes with these rows of a block."""
    return hash_rows(earlier[-1], _ray.iter_rows([_ray.pick_rows(block, np.array(rows))]))


class _BlockStart(NamedTuple):
    row: int
    chunk: int
    block: int
    summary: "asyncio.Task[ChunkSummary]"  # Of its chunk.


class ChunkLog:
    """Where each block of a seekable stream began, in a run that starts at `seek`."""

    def __init__(self, stream: Seekable, epoch: int, seek: Seek | None) -> None:
        self._stream, self._epoch = stream, epoch
        self._first, self._first_block, self._row = seek[:3] if seek else (0, 0, 0)
        self._starts: list[_BlockStart] = []
        self._summaries: dict[int, asyncio.Task[ChunkSummary]] = {}
        self._next: _BlockStart | None = None  # The next block, if its chunk goes on.

    def add(self, block: _ray.Block) -> bool:
        """Whether it is part of the run. A block before the seek's only shows its chunk's hash."""
        assert block.task is not None
        chunk, start = self._first + block.task, self._next
        if start is None or start.chunk != chunk:
            summary = _in_background(on_block(self._stream.summarize, block))
            start = _BlockStart(self._row, chunk, 0, summary)
            self._summaries[chunk] = summary
            if chunk == self._first and self._first_block:
                self._next = start._replace(block=self._first_block)
                return False
        if block.rows:
            self._starts.append(start)
        self._row += block.rows
        self._next = start._replace(row=self._row, block=start.block + 1)
        return True

    async def seek_for(self, position: Position) -> Seek:
        layout = position.layout
        # Padding repeats the stream's last rows, so a resume near the end must make those again.
        repeatable = layout.shards * layout.multiple_of if layout.pads else 1
        first = self._holding(min(position.first_unconsumed, position.frontier - repeatable))
        begun = self._holding(position.frontier - 1).chunk + 1
        described = self._stream.describe(self._epoch, first.chunk)
        summary = await asyncio.shield(first.summary)
        seek = Seek(first.chunk, first.block, first.row, begun, summary.first_block, described)
        return seek.with_chunks(await self.begun(seek))

    async def begun(self, seek: Seek) -> list[BegunChunk]:
        """The chunks from that of `seek` on that it counts as begun, as this run has found them."""
        numbers = (number for number in range(seek.chunk, seek.begun) if number in self._summaries)
        return [BegunChunk.of(n, await asyncio.shield(self._summaries[n])) for n in numbers]

    def _holding(self, row: int) -> _BlockStart:
        return self._starts[max(0, bisect_right(self._starts, row, key=lambda s: s.row) - 1)]
