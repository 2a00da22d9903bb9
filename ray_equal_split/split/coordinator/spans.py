"""Feeds blocks to the dealer, and turns the rows that it releases into spans of those blocks."""

import math
from bisect import bisect_right
from collections.abc import Iterable, Iterator

from ..._common.runs import nth_share
from ..._ray import Block
from ..budget import Budget
from ..dealing.dealer import Deal, Dealer
from ..messages import Span

_MOST_LEAD = 16  # Blocks by which locality may put a shard ahead of the others.


class DealtBlocks:
    """Holds each block for as long as a later deal may name one of its rows.

    Each block is dealt in so many `cuts`. If `are_shared`, every block has several readers.
    """

    def __init__(self, dealer: Dealer, budget: Budget, cuts: int, are_shared: bool) -> None:
        self.dealer, self._budget, self._cuts, self._are_shared = dealer, budget, cuts, are_shared
        self._held: list[tuple[int, Block]] = []  # Each with its first row.

    def deal(self, blocks: Iterable[Block], last: bool) -> tuple[list[Deal], bool]:
        """The rows that these blocks release, and whether they end the epoch."""
        dealer, deals = self.dealer, list[Deal]()
        for block in blocks:
            self._held.append((dealer.seen, block))
            for cut in range(self._cuts):
                start, stop = nth_share(block.rows, cut, self._cuts)
                deals += dealer.add(stop - start, block.node, self._slack(block))
            if dealer.full:
                break
        if last or dealer.full:
            return deals + dealer.even_out(), True
        if not deals and dealer.seen <= dealer.start.frontier:  # A resume is passing them over.
            self.forget_released()
        return deals, False

    def spans(self, deal: Deal) -> Iterator[tuple[Span, Block]]:
        rest, step = deal.rows, deal.rows.step
        for place in self._places(rest):
            offset, block = self._held[place]
            if rows := range(rest.start - offset, min(rest.stop - offset, block.rows), step):
                is_shared = len(rows) < block.rows or self._are_shared
                may_be_lost = self._budget.losable and block.is_in_store
                shared = block.ref.binary() if is_shared and may_be_lost else b""
                yield Span(block.ref, block.rows, block.nbytes, rows, deal.padding, shared), block
                rest = rest[len(rows) :]

    def forget_released(self) -> None:
        """Call this once the spans of the latest deals are made."""
        needed = {place for rows in self.dealer.held() for place in self._places(rows)}
        self._held = [self._held[place] for place in sorted(needed)]

    def clear(self) -> None:
        self._held.clear()

    def _slack(self, block: Block) -> float:
        blocks = self._budget.lead / max(1, block.nbytes)
        return blocks if math.isinf(blocks) else min(blocks, _MOST_LEAD) * block.rows

    def _places(self, rows: range) -> range:
        """The places in `_held` of the blocks that `rows` may touch."""
        first = bisect_right(self._held, rows[0], key=lambda entry: entry[0] + entry[1].rows)
        return range(first, bisect_right(self._held, rows[-1], key=lambda entry: entry[0]))
