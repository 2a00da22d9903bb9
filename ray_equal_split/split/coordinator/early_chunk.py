"""Makes a corpus's first chunk while the ranks are still loading their model.

The chunk gets a small execution of its own, which ends when the chunk is made. Starting the whole
epoch early would not do: it would fill its memory budget while nobody reads, and Ray would keep a
share of the cluster's CPUs for it.
"""

import asyncio
from dataclasses import replace
from typing import NamedTuple

import ray
from ray.data import Dataset

from ... import _ray
from ..._ray import Block
from ..dataset import SplitDataset
from ..resume.resumption import Resumption
from ..resume.state import State
from ..threads import in_background, in_thread
from .pipeline import ComputedBlocks, StoredBlocks, blocks_of

_GRACE_S = 0.25  # A job that reads or loads a state at once has no use for an early chunk.
_LOOK_EVERY_S = 0.25  # For a free CPU.


class Start(NamedTuple):
    """All that decides the blocks of a run."""

    resumption: Resumption
    epoch: int
    state: State | None
    ordered: bool

    def dataset(self) -> Dataset:
        return self.resumption.dataset(self.state)


class EarlyChunk:
    """Holds at most one chunk: the first of the run that is expected next."""

    def __init__(self, data: SplitDataset) -> None:
        self._data = data
        self._expected: Start | None = None
        self._beginning: asyncio.Task[None] | None = None
        self._begun: tuple[ComputedBlocks, Dataset | None] | None = None  # And the rest's plan.

    def expect(self, start: Start) -> None:
        stream = _ray.seekable_stream(self._data.ds)
        if stream and not stream.is_holdout and start != self._expected:
            self.drop()
            self._expected, self._beginning = start, in_background(self._begin(start))

    def blocks_of(self, start: Start) -> StoredBlocks:
        """The blocks of a run that begins now. A chunk that has failed gets another try."""
        if not (self._begun and start == self._expected) or self._begun[0].error:
            self.drop()
            return blocks_of(self._data, start.epoch, start.dataset(), start.ordered)
        (first, rest), self._begun, self._expected = self._begun, None, None
        return first if rest is None else _Joined(self._data, first, rest, start)

    def drop(self) -> None:
        if self._beginning:
            self._beginning.cancel()
        if self._begun:
            self._begun[0].stop()
        self._expected = self._beginning = self._begun = None

    async def _begin(self, start: Start) -> None:
        """Only on a CPU that nothing else wants."""
        await asyncio.sleep(_GRACE_S)
        first, rest = await in_thread(_ray.cut_after_first_chunk, start.dataset(), start.epoch)
        while (await in_thread(ray.available_resources)).get("CPU", 0) < 1:
            await asyncio.sleep(_LOOK_EVERY_S)
        is_partial = rest is not None
        blocks = ComputedBlocks(self._data, first, start.epoch, start.ordered, is_partial)
        self._begun = blocks, rest


class _Joined(ComputedBlocks):
    """A run of the `rest`, behind the blocks of the `first` chunk."""

    def __init__(
        self, data: SplitDataset, first: ComputedBlocks, rest: Dataset, start: Start
    ) -> None:
        super().__init__(data, rest, start.epoch, start.ordered, is_partial=True)
        self._first, self._first_rows, self._is_first_out = first, 0, False
        stats = first.stats, self.stats
        self.stats = lambda: "\n".join(filter(None, (part() for part in stats)))
        self._joining = in_background(self._join_totals())

    async def pull(self, passed: int) -> tuple[list[Block], bool]:
        if not self._is_first_out:
            blocks, self._is_first_out = await self._first.pull(passed)
            self._first_rows += sum(block.rows for block in blocks)
            return blocks, False
        await asyncio.shield(self._joining)
        blocks, last = await super().pull(passed - self._first_rows)
        return [replace(block, task=1 + (block.task or 0)) for block in blocks], last

    async def has_run(self) -> None:
        await self._first.has_run()
        await super().has_run()

    def estimated_rows(self) -> int | None:
        return (rest := super().estimated_rows()) and self._first_rows + rest

    def wind_down(self) -> None:
        self._first.wind_down()
        super().wind_down()

    def stop(self) -> None:
        self._first.stop()
        super().stop()

    async def _join_totals(self) -> None:
        def join() -> None:
            earlier = self._first.execution.counters
            for counter, other in zip(self.execution.counters, earlier, strict=False):
                counter.take_over(other)
                if self.execution.has_ended():
                    counter.conclude()

        await self._first.has_run()
        await self.started
        await in_thread(join)
