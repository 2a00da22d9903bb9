"""One run of one epoch: it pulls blocks whenever a split runs dry, and wakes those that wait."""

import asyncio
import secrets
from collections.abc import Callable

import ray

from ..dealing import Dealer, History, too_short
from ..errors import SplitError
from ..messages import Span
from ..resume import State, other_chunks, other_rows
from .lifecycle import Run
from .pipeline import open_stream
from .queues import EqualQueues, SharedQueue
from .source import Source
from .threads import in_thread
from .tracking import ChunkLog, Fingerprint

# A chunk is dealt in at least this many parts for each shard. All shards then read the same chunk
# at any step, and a resume has one chunk to make, or two, however many shards there are.
_PARTS_PER_CHUNK = 4


class Epoch:
    """All of it runs on the coordinator's event loop, so it needs no locks."""

    def __init__(
        self, source: Source, run: Run, opening: int, before_pull: Callable[[], None]
    ) -> None:
        options, layout, resume = source.options, source.layout, run.resume
        self.seed = run.epoch if options.deterministic else secrets.randbits(63)
        self.taken = dict.fromkeys(run.members, 0)
        self.ended = False  # No further rows will be dealt.
        self.summarized = False  # Some split has finished it.
        self.stream_length: tuple[int, str] | None = None  # Once it has ended well.
        self._source, self._run, self._before_pull = source, run, before_pull

        seek = resume.seek if resume else None
        chunk, block, self._first_row = seek[:3] if seek else (0, 0, 0)
        self._history = History()
        self._chunks: ChunkLog | None = None
        self._fingerprint: Fingerprint | None = None
        parts = 1
        if options.deterministic and source.seekable:
            self._chunks = ChunkLog(source.seekable, run.epoch, seek)
            parts = -(-_PARTS_PER_CHUNK * layout.shards // source.seekable.blocks_per_chunk)
        if options.deterministic and (not source.seekable or (resume and resume.fingerprint)):
            self._fingerprint = Fingerprint()
            source.files()  # In the background, so that the first state need not wait.
        self.dealer = Dealer(
            layout,
            resume.position if resume else None,
            homes=((split // options.replicas, node) for split, node in enumerate(options.nodes)),
            opening=1 if options.deterministic else opening,
            history=self._history if options.deterministic else None,
            first_row=self._first_row,
        )
        parts = 1 if layout.interleave else min(parts, layout.shards)
        self._queues = (
            EqualQueues(options, self.dealer, run.members, source.budget, parts)
            if options.equal
            else SharedQueue(options.nodes)
        )
        self.backlog = self._queues.backlog
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._hashes: dict[bytes, int] = {}
        self._pulled = self._first_row  # Where the blocks that have come so far end.
        self._passed = 0  # Rows that the fastest split has read.
        self._error: Exception | None = None
        self._pump: asyncio.Task[None] | None = None
        self._stream = open_stream(source, run.epoch, source.from_chunk(chunk, block))
        self.stats, self.execution = self._stream.stats, self._stream.execution

        needed, total = layout.shards * layout.share(layout.fixed_rows or 0), source.total
        if total is not None and total < needed and not layout.pads:
            self._end(too_short(layout, total))

    async def take(self, split: int) -> tuple[list[Span], bool]:
        """The split's next spans and whether they are its last."""
        while split in self._run.members and not (self._queues.has(split) or self.ended):
            if split not in self._waiting:
                self._waiting[split] = asyncio.get_running_loop().create_future()
            if self._pump is None or self._pump.done():
                self._pump = asyncio.create_task(self._pull_while_needed())
            await self._waiting[split]
        if split not in self._run.members:
            return [], False
        spans = self._queues.take(split)
        if self._error and not spans:  # Only now, so that every split fails at the same step.
            raise self._error.with_traceback(None)
        self._passed = max(self._passed, self.taken[split])
        self.taken[split] += sum(len(span.rows) for span in spans)
        return spans, self.ended and not self._error and not self._queues.has(split)

    async def check_blocks(self, hashes: dict[bytes, int]) -> None:
        """Splits that share a block must have found the same rows in it, or some are repeated."""
        same = [self._hashes.setdefault(block, found) == found for block, found in hashes.items()]
        if not all(same) and not all(node["Alive"] for node in await in_thread(ray.nodes)):
            raise SplitError(
                "a block that several splits share was lost and rebuilt with other rows, or in "
                "another order; equal splits need stages that give the same rows when Ray runs "
                "them again, so seed them"
            )

    def release(self, split: int) -> None:
        """Hold nothing more for `split`."""
        self._queues.drop(split)
        if waiter := self._waiting.pop(split, None):
            waiter.set_result(None)

    def stop(self) -> None:
        """Called when no split is left."""
        self.ended = True
        self._stream.stop()
        if self._pump:
            self._pump.cancel()
            self._pump = None  # Its traceback would keep this epoch, and so blocks, alive.

    async def state(self, rows: int) -> State:
        """The state after each shard has consumed `rows` rows of this run."""
        source, epoch = self._source, self._run.epoch
        if not rows:
            return self._run.resume or await source.state_before(epoch)
        position = self._history.position(rows)
        if self._chunks:
            return State(epoch, position, seek=await self._chunks.seek_for(position))
        assert self._fingerprint
        fingerprint = await self._fingerprint.before(position.frontier)
        blocks = self._stream.source_blocks() if source.block_dependent_stage else ()
        return State(epoch, position, fingerprint, source.total, await source.files(), blocks)

    async def pipeline_has_run(self) -> bool:
        """Wait until the pipeline has no work left. False if there is no point in a next one."""
        await self._stream.has_run()
        return bool(self._run.members) and not self._error

    async def _pull_while_needed(self) -> None:
        try:
            while not self.ended and self._waiting:
                if await self._pull():
                    self._end()
                elif self._waiting and self._queues.has(next(iter(self._waiting))):
                    self._wake()  # All splits gain rows together, so one stands for all.
                await asyncio.sleep(0)
        except Exception as error:
            self._end(error)

    async def _pull(self) -> bool:
        self._before_pull()
        dealer, frontier = self.dealer, self.dealer.start.frontier
        # The part of the stream that the leader is done with, counting what a resume skips.
        passed = dealer.start.stream_rows + self._passed * dealer.layout.shards
        blocks, last = await self._stream.pull(passed - self._first_row)
        if self._chunks:
            blocks = list(filter(self._chunks.add, blocks))
        blocks = [block for block in blocks if block.rows]
        for block in blocks:
            self._pulled += block.rows
            if self._fingerprint:
                self._fingerprint.add(block)
        if dealer.seen < frontier and (frontier <= self._pulled or (last and self._chunks)):
            await self._check_stream()
        return self._queues.add(blocks, last)

    async def _check_stream(self) -> None:
        saved = self._run.resume
        assert saved
        if saved.fingerprint and self._fingerprint:
            found = await self._fingerprint.before(saved.position.frontier)
            if found != saved.fingerprint:
                stage = self._source.block_dependent_stage
                raise other_rows(saved, found, stage, self._stream.source_blocks())
        if saved.seek and self._chunks:
            begun = await self._chunks.begun(saved.seek)
            if error := other_chunks(saved.seek, begun):
                raise error

    def _find_length(self) -> tuple[int, str]:
        """The rows of the whole stream, and words for how sure that is."""
        if not self.dealer.full:
            return self._pulled, ""
        if self._source.total is not None:
            return self._source.total, ""
        estimate = self._stream.estimated_rows() or 0
        return (estimate, "about ") if estimate > self._pulled else (self._pulled, "at least ")

    def _wake(self) -> None:
        waiting, self._waiting = self._waiting, {}
        for waiter in waiting.values():
            waiter.set_result(None)

    def _end(self, error: Exception | None = None) -> None:
        if self.ended:
            return
        self.ended, self._error = True, error
        if error:
            self._stream.stop()
        else:
            self.stream_length = self._find_length()
            self._stream.wind_down()
        self._wake()
