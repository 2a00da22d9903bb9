"""Feeds the splits that read one epoch.

Whenever a split has no rows left, the feeder pulls more blocks from the pipeline, deals them, and
wakes the splits that wait.
"""

import asyncio
import secrets
from collections import defaultdict, deque
from collections.abc import Callable
from dataclasses import replace

from ... import _ray
from ..dataset import SplitDataset
from ..dealing.dealer import Dealer, too_short
from ..dealing.history import History
from ..dealing.lanes import Lanes
from ..dealing.position import Position
from ..errors import SplitError
from ..messages import EpochSummary, Overlap, Span
from ..resume.origin import Origin
from ..resume.state import State
from ..threads import in_thread
from .early_chunk import Start
from .horizon import Horizon
from .lifecycle import EpochRun
from .pipeline import StoredBlocks
from .queues import EqualQueues, LaneQueues, SharedQueue
from .spans import DealtBlocks


class Feeder:
    """Deals the blocks of one `EpochRun` to its splits.

    All of it runs on the coordinator's event loop, so it needs no locks. Blocks are cut until each
    shard has `first_cut` rows, and `before_pull` is called whenever some split has run dry.
    """

    def __init__(
        self,
        data: SplitDataset,
        origin: Origin,
        run: EpochRun,
        first_cut: int,
        before_pull: Callable[[], None],
        blocks_of: Callable[[Start], StoredBlocks],
    ) -> None:
        options, resume = replace(origin.options, **run.changes), run.resume
        layout = options.layout
        if resume and resume.position.frontier:  # An epoch ends as it began.
            layout = replace(layout, interleave=resume.position.layout.interleave)
        self.seed = run.epoch if options.deterministic else secrets.randbits(63)
        self.ended = False  # No further rows will be dealt.
        self.summarized = False  # Some split has finished it.
        self.stream_length: tuple[int, str] | None = None  # Once it has ended well.
        self.left_alone: tuple[int, int] | None = None  # A split that no peer read with, its rows.
        self.overlap: Overlap | None = None
        self._total, self._run, self._before_pull = origin.total(run.epoch), run, before_pull
        self.origin = origin
        self._lengths = {} if run.changes else origin.lengths
        # An evaluation always reads epoch 0, in order, so that its results can be compared.
        epoch, resume = (0, None) if run.changes else (run.epoch, resume)
        is_ordered = options.is_ordered or bool(run.changes)
        # The replies to each split whose loop may be only a look, and those that it gets again.
        self._first_replies = defaultdict[int, list[list[Span]]](list)
        self._again = defaultdict[int, deque[list[Span]]](deque)
        # Each split's latest reply. Its blocks must stay alive until that split has fetched them.
        self._sent: dict[int, list[Span]] = {}

        self._resumption = resumption = origin.resumption
        self._history = History()
        tracker = resumption.tracker(epoch, resume) if options.deterministic else None
        self._tracker, self._resume = tracker, resume
        self._first_row = tracker.first_row if tracker else 0
        self._layout = layout
        self.lanes = Lanes(layout, in_turn=data.balance > 1) if layout.interleave else None
        lanes, start = self.lanes, resume.position if resume else Position(layout)
        shards = {split: options.shard_of(split) for split in run.members}
        self.dealer = Dealer(
            lanes.merged if lanes else layout,
            lanes.merge(start) if lanes else start,
            homes=((options.shard_of(split), node) for split, node in enumerate(options.nodes)),
            first_batch=1 if options.deterministic else first_cut,
            history=self._history if options.deterministic else None,
            first_row=self._first_row,
        )
        cuts = tracker.cuts_per_block(layout.shards) if tracker and not lanes else 1
        are_shared = options.copies > 1 or bool(lanes and layout.shards > 1)
        dealt = DealtBlocks(self.dealer, data.budget, cuts, are_shared)
        self._queues: EqualQueues | LaneQueues | SharedQueue
        if lanes:
            self._queues = LaneQueues(dealt, shards, data.budget, lanes)
        elif options.equal:
            self._queues = EqualQueues(dealt, shards, data.budget)
        else:
            self._queues = SharedQueue(options.nodes)
        self._waiting: dict[int, asyncio.Future[None]] = {}
        self._horizon = Horizon()
        self._has_dealt = asyncio.Event()
        self._hashes: dict[bytes, tuple[int, int]] = {}  # Each with `_passed` when it came.
        self._pulled = self._first_row  # Where the blocks that have come so far end.
        self._passed = 0  # Rows that the fastest split has read.
        self._error: Exception | None = None
        self._pump: asyncio.Task[None] | None = None
        self._blocks = blocks_of(Start(resumption, epoch, resume, is_ordered))
        self.stats, self.execution = self._blocks.stats, self._blocks.execution

        needed = layout.shards * layout.share(layout.fixed_rows or 0)
        total = self._total
        if total is not None and total < needed and not layout.pads:
            self._end(too_short(layout, total))

    @property
    def backlog(self) -> dict[int, int]:
        return self._queues.backlog

    @property
    def largest_backlog(self) -> int:
        return self._queues.largest_backlog

    def report(self, split: int, rows: int) -> None:
        """The split has handed out so many rows."""
        self._horizon.report(split, self.lanes.in_stream(rows) if self.lanes else rows)

    async def take(
        self, split: int, is_current: Callable[[], bool], may_be_look: bool
    ) -> tuple[list[Span], bool]:
        """The split's next spans and whether they are its last, if its loop still `is_current`."""
        self._sent.pop(split, None)
        while is_current() and not (self._has_more(split) or self.ended):
            if split not in self._waiting:
                self._waiting[split] = asyncio.get_running_loop().create_future()
            if self._pump is None or self._pump.done():
                self._pump = asyncio.create_task(self._pull_while_needed())
            await self._waiting[split]
        if not is_current():
            return [], False
        if self._again[split]:
            spans = self._again[split].popleft()
        else:
            passed, spans = self._queues.taken[split], self._queues.take(split)
            if self._error and not spans:  # Only now, so that every split fails at the same step.
                raise self._error.with_traceback(None)
            self._passed = max(self._passed, passed)
        self._sent[split] = spans
        if may_be_look:
            self._first_replies[split].append(spans)
        else:
            self.forget_look(split)
        return spans, self.ended and not self._error and not self._has_more(split)

    def _has_more(self, split: int) -> bool:
        return bool(self._again[split]) or self._queues.has(split)

    def rewind(self, split: int) -> None:
        """After a look: the split's next loop gets the same rows."""
        self._again[split].extendleft(reversed(self._first_replies.pop(split, [])))
        self._stop_waiting(split)

    def forget_look(self, split: int) -> None:
        self._first_replies.pop(split, None)

    async def check_blocks(self, hashes: dict[bytes, int]) -> None:
        """Splits that share a block must have found the same rows in it, or some are repeated."""
        known = [
            self._hashes.setdefault(block, (found, self._passed))[0]
            for block, found in hashes.items()
        ]
        if known == list(hashes.values()):
            return
        lost = await in_thread(_ray.lost_nodes)
        if lost:
            raise SplitError(
                "a block that several splits share was lost and rebuilt with other rows, or in "
                "another order; some rows would be repeated and others lost. The stages of the "
                "Dataset must give the same rows when Ray runs them again, so seed any that are "
                "random"
            )

    def release(self, split: int) -> None:
        """Hold nothing more for `split`."""
        self._queues.drop(split)
        self._again.pop(split, None)
        self._sent.pop(split, None)
        self.forget_look(split)
        self._stop_waiting(split)

    def _stop_waiting(self, split: int) -> None:
        if waiter := self._waiting.pop(split, None):
            waiter.set_result(None)

    def stop(self) -> None:
        """Called when no split is left."""
        self.ended = True
        self._wake()
        self._blocks.stop()
        if self._pump:
            self._pump.cancel()
            self._pump = None  # Its traceback would keep this epoch, and so blocks, alive.

    async def state(self, rows: int) -> State:
        """The state after each shard has consumed `rows` rows of this run."""
        lanes, run = self.lanes, self._run
        if lanes:  # Within a step the state lies before it, and the last step may be short.
            rows = lanes.in_stream(rows, self.dealer.level - self.dealer.first_level)
        if not rows:
            return run.resume or await self._resumption.state_before(run.epoch, self._layout)
        assert self._tracker
        position = self._history.position(rows)
        position = lanes.unmerge(position) if lanes else position
        return await self._tracker.state(position, self._blocks.source_blocks())

    async def state_ahead(self, steps: int) -> State | None:
        """The state after so many steps, as soon as those are dealt. None if they never are."""
        rows = (steps - 1) * self._layout.step_rows
        while self.dealer.level - self.dealer.first_level <= rows:
            if self.ended:
                return None
            await self._has_dealt.wait()
        return await self.state(steps * self._layout.own_rows)

    def summary(self, split: int, waited_s: float) -> EpochSummary:
        dealer, total = self.dealer, self._total
        never_pulled = total - dealer.seen if total is not None and dealer.full else 0
        rows, padded = self._queues.taken[split], dealer.padded
        if lanes := self.lanes:
            padded += lanes.in_shard(dealer.level) * self._layout.shards - dealer.level
            rows = lanes.in_shard(rows)
        return EpochSummary(self._run.epoch, rows, dealer.dropped + never_pulled, padded, waited_s)

    async def pipeline_has_run(self) -> bool:
        """Wait until the pipeline has no work left. False if it failed, or all splits have gone."""
        await self._blocks.has_run()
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
        blocks, last = await self._blocks.pull(passed - self._first_row)
        tracker, saved = self._tracker, self._resume
        to_deal = [block for block in blocks if not tracker or tracker.add(block)]
        blocks = [block for block in to_deal if block.rows]
        self._pulled += sum(block.rows for block in blocks)
        if tracker and saved and dealer.seen < frontier:
            is_reached = frontier <= self._pulled
            if is_reached or (last and tracker.checks_short_streams):
                await tracker.check(saved, self._blocks.source_blocks())
        if tracker:
            await tracker.check_later_rows(last)
        self._check_count(last)
        if rows := self._horizon.advance(len(blocks), self._run.members, self._passed):
            self._forget_before(rows)
        return self._queues.add(blocks, last)

    def _check_count(self, last: bool) -> None:
        """Whoever was told the epoch's length would cut a longer one, or end its schedule early."""
        epoch, layout = self._run.epoch, self._layout
        rows = min(self._pulled, layout.epoch_rows or self._pulled)
        if (promised := self._lengths.get(epoch)) is None:
            if last and layout.global_batch and layout.epoch_rows:
                self._lengths[epoch] = rows  # For whoever asks from now on.
            return
        told, found = (layout.share(max(0, n - self.dealer.earlier)) for n in (promised, rows))
        if found == told or (found < told and not last):
            return
        if layout.epoch_rows:
            raise SplitError(
                f"epoch {epoch} has only {rows:,} rows, but the job was told its length by "
                f"epoch_rows={layout.epoch_rows}, so it would take fewer steps than it has planned "
                'for. Pass epoch_rows="count", or a number that every epoch reaches'
            )
        raise SplitError(
            f'epoch {epoch} had {promised:,} rows when epoch_rows="count" counted it, and now has '
            f"{'' if last else 'at least '}{rows:,}. A count needs a pipeline that gives the same "
            "rows twice, so seed its shuffles and filters"
        )

    def _forget_before(self, rows: int) -> None:
        self._hashes = {block: seen for block, seen in self._hashes.items() if seen[1] >= rows}
        if self._tracker:
            self._tracker.forget_before(self._history.position(rows))
            self._history.forget_before(rows)

    def _find_length(self) -> tuple[int, str]:
        """The rows of the whole stream, and words for how sure that is."""
        if not self.dealer.full:
            return self._pulled, ""
        if self._total is not None:
            return self._total, ""
        estimate = self._blocks.estimated_rows() or 0
        return (estimate, "about ") if estimate > self._pulled else (self._pulled, "at least ")

    def _wake(self) -> None:
        self._has_dealt.set()
        self._has_dealt.clear()
        waiting, self._waiting = self._waiting, {}
        for waiter in waiting.values():
            waiter.set_result(None)

    def _end(self, error: Exception | None = None) -> None:
        if self.ended:
            return
        self.ended, self._error = True, error
        if error:
            self._blocks.stop()
        else:
            self.stream_length = self._find_length()
            self._blocks.wind_down()
        self._wake()
