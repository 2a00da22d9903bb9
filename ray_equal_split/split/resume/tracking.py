"""Follows an epoch's blocks, so that a state can record which stream it belongs to.

A resume compares that record with its own stream, and refuses one that has other rows.
"""

import asyncio
from abc import ABC, abstractmethod
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from ... import _ray
from ..._common.runs import ceil_div
from ..._common.seekable import BegunChunk, ChunkSummary, Seekable
from ..dataset import SplitDataset
from ..dealing.position import Position
from ..threads import in_background, on_block
from .fingerprint import Sampler, hash_rows
from .mismatch import other_chunks, other_rows, other_witness
from .state import Files, Seek, State

# A chunk is dealt in at least this many cuts for each shard. All shards then read the same chunk
# at any step, and a resume has one chunk to make, or two, however many shards there are.
_CUTS_PER_CHUNK = 4


class Fingerprint:
    """A running hash of a stream's sampled rows."""

    def __init__(self) -> None:
        self._sampler = Sampler()
        self._hashes: list[tuple[asyncio.Task[list[str]], int]] = []  # A task, and a place in it.

    def add(self, block: _ray.Block) -> None:
        if block.rows and (rows := self._sampler.add(block.rows)):
            earlier = self._hashes[-1][0] if self._hashes else None
            task = in_background(self._extend(earlier, block, rows))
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

    async def check(self, saved: State, stage: str | None, source_blocks: tuple[int, ...]) -> None:
        """Raise if the state has another fingerprint. `stage` may be what reordered the rows."""
        found = saved.fingerprint and await self.before(saved.position.frontier)
        if found != saved.fingerprint:
            raise other_rows(saved, found, stage, source_blocks)


def hash_block(earlier: list[str], block: Any, rows: list[int]) -> list[str]:
    """Go on from the `earlier` hashes with these rows of a block."""
    return hash_rows(earlier[-1], _ray.iter_rows([_ray.pick_rows(block, np.array(rows))]))


class Tracker(ABC):
    """Follows the blocks of one run. It makes the run's states, and checks the one it began at.

    Attributes:
        first_row: The place in the epoch of the run's first row.
        checks_short_streams: Whether `check` can say why a stream ended before the saved place.
    """

    first_row = 0
    checks_short_streams = False

    def cuts_per_block(self, shards: int) -> int:
        """Into how many runs of rows each block is cut before it is dealt."""
        return 1

    def forget_before(self, position: Position) -> None:  # noqa: B027 (few have anything to forget)
        """Drop what only the states before this position need."""

    async def check_later_rows(self, is_last: bool) -> None:  # noqa: B027
        """Raise if the blocks so far show that rows after the last one that `check` saw differ."""

    @abstractmethod
    def add(self, block: _ray.Block) -> bool:
        """Take note of the run's next block, and say whether its rows are to be dealt."""

    @abstractmethod
    async def state(self, position: Position, source_blocks: tuple[int, ...]) -> State:
        """The state at `position`. `source_blocks` is how many blocks each reader was asked for."""

    @abstractmethod
    async def check(self, saved: State, source_blocks: tuple[int, ...]) -> None:
        """Raise if the blocks up to the `saved` place are not those that the state was taken on."""


class ReplayTracker(Tracker):
    """Hashes a sample of the rows from the start of the epoch on.

    The samples lie 3% apart, so rows that were filtered out after the last one would go unseen.
    Unless the row count would show that, a state also has a *witness*: the last row of its block.
    """

    def __init__(
        self,
        data: SplitDataset,
        epoch: int,
        files: Callable[[], Coroutine[Any, Any, Files | None]],
        saved: State | None,
    ) -> None:
        self._epoch, self._total, self._files = epoch, data.total, files
        self._stage = _ray.block_dependent_stage(data.ds)
        self._fingerprint = Fingerprint()
        self._looking = in_background(files())  # So that the first state need not wait for it.
        self._rows = 0
        self._last_rows: list[tuple[int, asyncio.Task[list[str]]]] = []  # Of each block, hashed.
        self._saved = saved if saved and saved.witness else None  # Until that is checked.
        self._found: asyncio.Task[list[str]] | None = None  # The hash of its witness.

    def add(self, block: _ray.Block) -> bool:
        def hashed(row: int) -> "asyncio.Task[list[str]]":
            return in_background(on_block(partial(hash_block, [""]), block, [row - rows.start]))

        self._fingerprint.add(block)
        rows = range(self._rows, self._rows + block.rows)
        self._rows = rows.stop
        if rows and self._total is None:
            self._last_rows.append((rows[-1], hashed(rows[-1])))
        if self._saved and self._saved.witness and self._saved.witness[0] in rows:
            self._found = hashed(self._saved.witness[0])
        return True

    def forget_before(self, position: Position) -> None:
        del self._last_rows[: self._witness_of(position)]

    def _witness_of(self, position: Position) -> int:
        return bisect_left(self._last_rows, position.frontier - 1, key=lambda each: each[0])

    async def state(self, position: Position, source_blocks: tuple[int, ...]) -> State:
        fingerprint = await self._fingerprint.before(position.frontier)
        blocks = source_blocks if self._stage else ()
        state = State(self._epoch, position, fingerprint, self._total, await self._files(), blocks)
        if not self._last_rows:
            return state
        row, hashing = self._last_rows[self._witness_of(position)]
        return replace(state, witness=(row, (await asyncio.shield(hashing))[0]))

    async def check_later_rows(self, is_last: bool) -> None:
        saved = self._saved
        if saved and saved.witness and (self._found or is_last):
            self._saved, (row, expected) = None, saved.witness
            is_too_short = self._rows < saved.position.frontier  # The dealer says that.
            if not is_too_short and (not self._found or await self._found != [expected]):
                raise other_witness(saved, row)

    async def check(self, saved: State, source_blocks: tuple[int, ...]) -> None:
        await self._fingerprint.check(saved, self._stage, source_blocks)


class _BlockStart(NamedTuple):
    """A block's first row in the epoch, and its place in the stream."""

    row: int
    chunk: int
    block: int
    summary: "asyncio.Task[ChunkSummary]"  # Of its chunk.


class SeekTracker(Tracker):
    """Notes where each block of a seekable stream began, in a run that goes on from `state`."""

    checks_short_streams = True

    def __init__(self, stream: Seekable, epoch: int, state: State | None) -> None:
        self._stream, self._epoch = stream, epoch
        self._first, self._first_block, self._row = (
            state.seek[:3] if state and state.seek else (0, 0, 0)
        )
        self.first_row = self._row
        self._starts: list[_BlockStart] = []
        self._summaries: dict[int, asyncio.Task[ChunkSummary]] = {}
        self._next: _BlockStart | None = None  # The next block, if its chunk goes on.
        # A state from Ray's own readers is replayed, and has only that to be checked by.
        self._fingerprint = Fingerprint() if state and state.fingerprint else None

    def cuts_per_block(self, shards: int) -> int:
        return min(shards, ceil_div(_CUTS_PER_CHUNK * shards, self._stream.blocks_per_chunk))

    def add(self, block: _ray.Block) -> bool:
        """A block before the seek's is there only to show its chunk's hash."""
        if self._fingerprint:
            self._fingerprint.add(block)
        assert block.task is not None
        chunk, start = self._first + block.task, self._next
        if start is None or start.chunk != chunk:
            summary = in_background(on_block(self._stream.summarize, block))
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

    def forget_before(self, position: Position) -> None:
        del self._starts[: self._first_needed(position)]
        self._summaries = {n: s for n, s in self._summaries.items() if n >= self._starts[0].chunk}

    async def state(self, position: Position, source_blocks: tuple[int, ...]) -> State:
        first = self._starts[self._first_needed(position)]
        begun = self._starts[self._holding(position.frontier - 1)].chunk + 1
        described = self._stream.describe(self._epoch, first.chunk)
        summary = await asyncio.shield(first.summary)
        seek = Seek(first.chunk, first.block, first.row, begun, summary.first_block, described)
        return State(
            self._epoch, position, seek=seek._replace(chunks=tuple(await self._begun(seek)))
        )

    async def check(self, saved: State, source_blocks: tuple[int, ...]) -> None:
        if self._fingerprint:
            await self._fingerprint.check(saved, None, source_blocks)
        if seek := saved.seek:
            advice = self._stream.advice_on_other_rows(seek.stream)
            if error := other_chunks(seek, await self._begun(seek), advice):
                raise error

    async def _begun(self, seek: Seek) -> list[BegunChunk]:
        """The chunks from that of `seek` on that it counts as begun, as this run has found them."""
        numbers = (number for number in range(seek.chunk, seek.begun) if number in self._summaries)
        return [BegunChunk(n, *await asyncio.shield(self._summaries[n])) for n in numbers]

    def _first_needed(self, position: Position) -> int:
        layout = position.layout
        # Padding repeats the stream's last rows, so a resume near the end must make those again.
        repeatable = layout.step_rows if layout.pads else 1
        return self._holding(min(position.first_unconsumed, position.frontier - repeatable))

    def _holding(self, row: int) -> int:
        """The place in `_starts` of the block that holds a row."""
        return max(0, bisect_right(self._starts, row, key=lambda start: start.row) - 1)
