"""Where blocks wait for their splits. A block stays alive while something here names it."""

import math
from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence

from ..._ray import Block
from ..budget import MOST_SPANS, Budget
from ..dealing.dealer import Deal, Dealer
from ..messages import Span
from ..options import SplitOptions

_MOST_LEAD = 16  # Blocks by which locality may put a shard ahead of the others.


class EqualQueues:
    """A queue of spans for each split, filled by the dealing rule."""

    def __init__(
        self,
        options: SplitOptions,
        dealer: Dealer,
        splits: Iterable[int],
        budget: Budget,
        cuts_per_block: int,
    ) -> None:
        self._replicas, self._dealer, self._budget = options.replicas, dealer, budget
        self._cuts = cuts_per_block
        self._queues: dict[int, deque[Span]] = {split: deque() for split in splits}
        self.backlog = dict.fromkeys(self._queues, 0)  # Queued bytes of each split.
        self._padding: dict[int, Iterator[Deal]] = {}
        self._held: list[tuple[int, Block]] = []  # (first row, block) for rows not yet released.

    def add(self, blocks: Iterable[Block], last: bool) -> bool:
        """Deal `blocks`, and say if that was the end of the epoch's rows."""
        dealer, cuts = self._dealer, self._cuts
        deals: list[Deal] = []
        for block in blocks:
            self._held.append((dealer.seen, block))
            for cut in range(cuts):
                rows = block.rows * (cut + 1) // cuts - block.rows * cut // cuts
                deals += dealer.add(rows, block.node, self._slack(block))
            if dealer.full:
                break
        if last := last or dealer.full:
            deals += dealer.even_out()
            self._padding = {s: dealer.padding(s // self._replicas) for s in self._queues}
        for deal in deals:
            spans = list(self._spans(deal))
            for split in range(deal.shard * self._replicas, (deal.shard + 1) * self._replicas):
                if split in self._queues:
                    self._enqueue(split, spans)
        for split in self._padding:
            self._pad_if_empty(split)
        if deals or last or dealer.seen <= dealer.start.frontier:
            needed = {place for rows in dealer.held() for place in self._places(rows)}
            self._held = [self._held[place] for place in sorted(needed)]
        return last

    def has(self, split: int) -> bool:
        return bool(self._queues[split])

    def take(self, split: int) -> list[Span]:
        queue, nbytes = self._queues[split], 0
        spans: list[Span] = []
        while queue and nbytes < self._budget.reply and len(spans) < MOST_SPANS:
            spans.append(queue.popleft())
            nbytes += spans[-1].nbytes
            self._pad_if_empty(split)
        self.backlog[split] -= nbytes
        return spans

    def drop(self, split: int) -> None:
        del self._queues[split], self.backlog[split]
        self._padding.pop(split, None)
        if not self._queues:
            self._held.clear()

    def _slack(self, block: Block) -> float:
        blocks = self._budget.lead / max(1, block.nbytes)
        return blocks if math.isinf(blocks) else min(blocks, _MOST_LEAD) * block.rows

    def _enqueue(self, split: int, spans: list[Span]) -> None:
        self._queues[split] += spans
        self.backlog[split] += sum(span.nbytes for span in spans)

    def _pad_if_empty(self, split: int) -> None:
        """Queue the split's next repeats, if it has nothing else left.

        They are made only as they are read, since `rows_per_split` can ask for any number.
        """
        padding = self._padding.get(split)
        if padding and not self._queues[split] and (deal := next(padding, None)):
            self._enqueue(split, list(self._spans(deal)))

    def _places(self, rows: range) -> range:
        """The places in `_held` of the blocks that `rows` may touch."""
        first = bisect_right(self._held, rows[0], key=lambda entry: entry[0] + entry[1].rows)
        return range(first, bisect_right(self._held, rows[-1], key=lambda entry: entry[0]))

    def _spans(self, deal: Deal) -> Iterator[Span]:
        rest, step = deal.rows, deal.rows.step
        for place in self._places(rest):
            offset, block = self._held[place]
            if rows := range(rest.start - offset, min(rest.stop - offset, block.rows), step):
                nbytes = block.nbytes * min(len(rows) * step, block.rows) // block.rows
                shared = len(rows) < block.rows or self._replicas > 1
                shared &= self._budget.losable and block.is_in_store
                yield Span(
                    block.ref, block.rows, rows, deal.padding, nbytes, shared, block.is_small
                )
                rest = rest[len(rows) :]


class SharedQueue:
    """First come, first served: one block for each request, from the split's node if possible."""

    def __init__(self, nodes: Sequence[str]) -> None:
        self._nodes = nodes
        self.backlog: dict[int, int] = {}
        self._blocks: dict[str | None, deque[Block]] = defaultdict(deque)

    def add(self, blocks: Iterable[Block], last: bool) -> bool:
        for block in blocks:
            self._blocks[block.node].append(block)
        return last

    def has(self, split: int) -> bool:
        return bool(self._blocks)

    def take(self, split: int) -> list[Span]:
        if not self._blocks:
            return []
        node = self._nodes[split] if self._nodes else None
        if node not in self._blocks:
            node = next(iter(self._blocks))
        block = self._blocks[node].popleft()
        if not self._blocks[node]:
            del self._blocks[node]
        rows = range(block.rows)
        return [Span(block.ref, block.rows, rows, False, block.nbytes, small=block.is_small)]

    def drop(self, split: int) -> None:
        pass  # Nothing is held for one split alone.
