"""The counts of all packing tasks: as metrics during a run, and as one warning at its end."""

from collections.abc import Iterable, Iterator, Mapping

import pyarrow as pa

from .._common import metrics
from .._common.totals import TaskTotals
from .counts import Counts
from .options import PackOptions

_EXPORTED = {
    "packs": "Packs made.",
    "tokens": "Tokens in packs.",
    "positions": "Positions in packs. Those that hold no token are padding.",
    "empty": "Empty sequences that were left out.",
    "overlong": "Sequences that were dropped, truncated or split.",
    "lost_tokens": "Tokens that were dropped or cut off.",
}


class Totals(TaskTotals):
    """Adds up the `Counts` of a run's packing tasks."""

    kind = "packing"
    _has_warned = False

    def __init__(self, options: PackOptions) -> None:
        super().__init__()
        self.options, self.balance = options, options.balance or 1

    def counted(
        self, windows: Iterable[tuple[pa.Table, Counts]], options: PackOptions
    ) -> Iterator[pa.Table]:
        """In a task: the packs of each window. Their counts go to the executor."""
        unsent, seen = Counts(), 0

        def send() -> bool:
            positions = unsent.packs * options.max_length
            return self.add(unsent._asdict() | {"positions": positions})

        # `a.union(packs)` runs under the context of `a`, which collects none.
        is_collected = True
        for packs, counts in windows:
            unsent, seen = unsent.plus(counts), seen + 1
            # The task may be cancelled, so it also sends after 1, 8, 64 windows and so on.
            if is_collected and seen >= 8 * (seen - unsent.windows):
                is_collected = send()
                unsent = Counts() if is_collected else unsent
            yield packs
        if unsent.windows and not (is_collected and send()):
            unsent.warn(options)

    def export(self, more: Mapping[str, int], dataset: str) -> None:
        for name, about in _EXPORTED.items():
            metrics.count(f"pack_{name}", about, more.get(name, 0), dataset=dataset)
        if positions := self.totals.get("positions"):
            about = "The share of this run's positions that hold a token."
            efficiency = self.totals.get("tokens", 0) / positions
            metrics.gauge("pack_efficiency", about, efficiency, dataset=dataset)

    def conclude(self) -> None:
        super().conclude()
        if not (self._has_warned or self.is_partial):
            self._has_warned = True
            Counts(*(self.totals.get(name, 0) for name in Counts._fields)).warn(self.options)
