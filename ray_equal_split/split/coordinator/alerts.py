"""Warnings about a job that runs, but probably not as intended, as when it drops most rows."""

from collections.abc import Hashable

from ..._common.runs import ceil_div
from ..._common.warn import keep_for_splits
from ..dealing.dealer import Dealer

_NOTABLE_SHARE = 0.25  # Of a stream that is dropped, or of an epoch that is padding.


class Alerts:
    """Collects a job's warnings, and gives each only once.

    A warning goes out with the next reply to any split, since the one that it is about may never
    call again.
    """

    def __init__(self) -> None:
        self._new = keep_for_splits()
        self._topics: set[Hashable] = set()
        self._given: set[str] = set()

    def take(self) -> list[str]:
        found = dict.fromkeys(self._new.popleft() for _ in range(len(self._new)))
        new = [text for text in found if text not in self._given]
        self._given.update(new)
        return new

    def _warn(self, topic: Hashable, text: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self._new.append(text)

    def check_length(self, epoch: int, dealer: Dealer, rows: int, about: str) -> None:
        """Compare an epoch that is fully dealt with its stream, of `about` so many `rows`."""
        layout = dealer.layout
        used = dealer.earlier + layout.shards * dealer.level - dealer.padded
        fixed, cause = layout.fixed_rows is not None, layout
        most_repeats = ceil_div(dealer.padded, max(1, len(dealer.padding_pool)))
        if not rows:
            self._warn("empty", f"epoch {epoch} is empty: the dataset gave 0 rows")
        elif dealer.dropped and not used:
            self._warn(
                "dropped",
                f"all {dealer.dropped:,} rows were dropped: they are too few for {cause}; pass "
                'remainder="pad" to keep them',
            )
        elif dealer.seen and rows - used > _NOTABLE_SHARE * rows:
            way_out = "raise it" if fixed else 'pass remainder="pad" to keep them'
            self._warn(
                "dropped",
                f"epoch {epoch} uses {used:,} of {about}{rows:,} rows, and {rows - used:,} are "
                f"dropped, for {cause}; {way_out}",
            )
        elif layout.global_batch:  # It pads by fewer rows than there are shards.
            return
        elif dealer.padded > _NOTABLE_SHARE * (used + dealer.padded) or most_repeats > 2:
            self._warn(
                "padded",
                f"epoch {epoch} has {used:,} rows and {dealer.padded:,} of padding, for {cause}. "
                f"Padding repeats the last {len(dealer.padding_pool):,} rows, about "
                f"{most_repeats:,} x each; they cost time, so lower it",
            )

    def lost_node(self, node: str, stage: str) -> None:
        self._warn(
            "lost node",
            f"node {node[:8]} was lost, and Ray rebuilds its blocks by running their tasks again. "
            f"That is safe unless a function, such as in {stage}, moves rows at random between "
            "the blocks of one task. If one does, rows are repeated and lost: seed it",
        )

    def spilling(self, split: int, nbytes: int, store_bytes: float) -> None:
        self._warn(
            split,
            f"split {split} has {nbytes:,} unread bytes, more than the object store's "
            f"{store_bytes:,.0f}, so Ray spills them to disk. If it will read no more, call "
            "close() on it; max_lag_bytes sets a limit",
        )
