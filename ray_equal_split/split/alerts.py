"""Warnings about jobs that run, but not as their author thinks."""

from collections.abc import Hashable, Sequence

from .epoch import Epoch


class Alerts:
    """Each is given once. It rides on the next reply to any split: a laggard asks for none."""

    def __init__(self) -> None:
        self._given: set[Hashable] = set()
        self._news: list[str] = []

    def news(self) -> list[str]:
        news, self._news = self._news, []
        return news

    def _warn(self, key: Hashable, text: str) -> None:
        if key not in self._given:
            self._given.add(key)
            self._news.append(text)

    def check_dropped(self, epoch: Epoch) -> None:
        dealer, layout = epoch.dealer, epoch.dealer.layout
        if dealer.dropped and not dealer.level and not dealer.start.frontier:
            self._warn(
                "dropped",
                f"all {dealer.dropped:,} rows were dropped: they are too few for {layout.shards} "
                f'shards with multiple_of={layout.multiple_of}; pass remainder="pad" to keep them',
            )

    def check_side_by_side(self, epochs: Sequence[Epoch]) -> None:
        """Ranks in lockstep are in two epochs for a moment too, but those are not staggered."""
        live = sorted((epoch for epoch in epochs if epoch.readers), key=lambda e: e.number)
        for behind in live[:-1]:
            if behind.staggered and behind.number < live[-1].number:
                self._warn(
                    "side by side",
                    f"split {min(live[-1].readers)} reads epoch {live[-1].number} while split "
                    f"{min(behind.readers)} reads epoch {behind.number}, so their rows overlap. "
                    "Every iteration uses up an epoch, even one that takes a single batch: look "
                    "at rows with peek(), or call set_epoch() on every rank",
                )

    def check_backlog(self, backlog: Sequence[int], store_bytes: float) -> None:
        if max(backlog) > store_bytes:
            late = [split for split, nbytes in enumerate(backlog) if nbytes > store_bytes]
            for split in late:
                self._warn(
                    split,
                    f"split {split} has {backlog[split]:,} unread bytes, more than the object "
                    f"store's {store_bytes:,.0f}, so Ray spills them to disk. If it will read no "
                    "more, call close() on it; max_lag_bytes sets a limit",
                )
