"""What packing did to the data, as numbers that add up across windows."""

import operator
from typing import NamedTuple

from .._common.warn import warn
from .options import PackOptions

# Windows may cost this share of all packs before they are worth a warning.
TOLERATED_WASTE = 0.01
# And first fit under budgets may cost this share.
TOLERATED_LOOSENESS = 0.03


class Counts(NamedTuple):
    """Totals over one or more windows."""

    windows: int = 0
    rows: int = 0  # Read from the input.
    sequences: int = 0  # In the packs. Each piece of a split sequence counts.
    tokens: int = 0  # In the packs.
    packs: int = 0
    empty: int = 0  # Empty or null sequences, which are left out.
    overlong: int = 0  # Sequences that were dropped, truncated or split.
    lost_tokens: int = 0  # Dropped or cut off.
    unlabelled: int = 0  # Sequences that truncation left with nothing to score.
    slack: int = 0  # Free positions in each window's emptiest pack.
    extra_packs: int = 0  # Added to make whole runs for `balance`.
    short_runs: int = 0  # Windows with too few sequences to end on a whole run.
    padded: int = 0  # Sequences that came with padding, which was kept.
    avoidable_packs: int = 0  # That `"tight"` would save, under budgets.
    shared_tokens: int = 0  # That sequences take from others, and that the packs do not store.

    def plus(self, other: "Counts") -> "Counts":
        return Counts(*map(operator.add, self, other))

    def warnings(self, options: PackOptions) -> list[str]:
        """A sentence for each thing that the user should know."""
        found = []
        if options.share_prefix and self.packs and not self.shared_tokens:
            found.append(
                "share_prefix=True has shared no token; it needs rows with part_lengths whose "
                "sequences begin alike, and labels that keep that beginning out of the loss"
            )
        if self.empty:
            found.append(f"left out {self.empty:,} of {self.rows:,} sequences as empty")
        if self.overlong:
            which = f"{self.overlong:,} of {self.rows:,} sequences over {options.capacity:,} tokens"
            which += " or over a budget" * bool(options.budgets)
            found.append(
                {
                    "drop": f"dropped {which}, {self.lost_tokens:,} tokens in all",
                    "truncate": f"truncated {which}, which cut {self.lost_tokens:,} tokens",
                    "truncate_left": f"truncated {which}, which cut {self.lost_tokens:,} tokens",
                    "split": f"split {which}, and kept every token",
                }[options.overlong]
            )
        if self.unlabelled:
            found.append(f"truncation cut all the labels of {self.unlabelled:,} of them")
        if self.padded:
            found.append(
                f"{self.padded:,} sequences have tokens whose attention_mask is 0, so their "
                "padding is packed too; pass unpad=True"
            )
        if self.windows > 1 and self.packs:
            # Even a single window would end on one part-filled pack.
            slack_packs = self.slack / options.capacity * (1 - 1 / self.windows)
            waste = (slack_packs + self.extra_packs) / self.packs
            if waste > TOLERATED_WASTE:
                found.append(
                    f"part-filled packs waste {waste:.1%}, because window={options.window} gives "
                    f"only about {self.packs / self.windows:,.0f} packs at a time; raise window"
                )
        if self.avoidable_packs > TOLERATED_LOOSENESS * self.packs:
            found.append(
                f"first fit leaves room unused under budgets: {self.avoidable_packs:,} of "
                f'{self.packs:,} packs would be saved by algorithm="tight"'
            )
        if self.short_runs > 1:  # The stream's last window may end as it likes.
            found.append(
                f"{self.short_runs:,} windows had too few sequences to end on a whole run of "
                f"balance={options.balance} packs, so later runs straddle steps and those steps "
                "are less balanced; make window a multiple of balance"
            )
        return found

    def warn(self, options: PackOptions) -> None:
        if found := self.warnings(options):
            warn(f"Packing {options.column!r}: {'; '.join(found)}.")
