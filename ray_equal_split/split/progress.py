"""What `progress()` returns: how far each split is, and a verdict on who is waiting for whom."""

from dataclasses import asdict, dataclass, field
from typing import Any

from tabulate import tabulate

from .messages import report_every_s

_NOTABLE_WAIT = 0.2  # Of a split's time.
_MOST_SHOWN = 16
_SHOWN_OF_MANY = 3  # For each way of standing out.


@dataclass(frozen=True)
class SplitProgress:
    """How far one split is. docs/monitoring.md describes each field."""

    split: int
    state: str  # "waiting" for a batch, "reading", "new", "finished", "left", "closed" and so on.
    epoch: int
    rows: int  # Handed to the caller in that epoch, since a resume if there was one.
    waited_s: float  # For batches, in that epoch.
    elapsed_s: float  # In that epoch.
    idle_s: float  # Since it last took a batch.
    backlog_bytes: int  # Dealt to it, and not yet fetched.

    @property
    def place(self) -> tuple[int, int]:
        return self.epoch, self.rows


@dataclass(frozen=True)
class Progress:
    """What `SplitIterator.progress()` returns. It prints as a table with a verdict.

    Attributes:
        dataset: Its name, which Ray Train takes from `datasets=`.
        splits: One for each split, in order.
        packing: What `pack` has counted in the latest epoch, such as `packs`, `tokens`,
            `positions`, `overlong` and `lost_tokens`. The pipeline runs ahead of the splits.
        source_tokens: What `read_corpus` has read of each source in that epoch.
        damaged: How many lines and row groups `damaged="skip"` has left out in that epoch.
        passes: How many passes `read_corpus` has made over each source since training began.
    """

    dataset: str
    splits: list[SplitProgress]
    packing: dict[str, int] = field(default_factory=dict)
    source_tokens: dict[str, int] = field(default_factory=dict)
    damaged: int = 0
    passes: dict[str, float] = field(default_factory=dict)

    @property
    def packing_efficiency(self) -> float | None:
        """The share of the packs' positions that hold a token, or None before the first pack."""
        positions = self.packing.get("positions")
        return self.packing.get("tokens", 0) / positions if positions else None

    @property
    def mixture(self) -> dict[str, float]:
        """Each source's share of the tokens so far."""
        total = sum(self.source_tokens.values())
        return {name: tokens / total for name, tokens in sorted(self.source_tokens.items())}

    @property
    def verdict(self) -> str:
        """One line: who is behind, or whether the data is the limit."""
        live = self._live
        if not live:
            return "every split is closed"
        if all(split.state in ("new", "loaded") for split in live):
            return "no split has begun to read"
        if stalled := self._stalled:
            first, more = stalled[0], len(stalled) - 1
            others = f", and {more:,} more are as far behind" if more else ""
            return f"split {first.split} has taken no batch for {first.idle_s:,.0f} s{others}"
        idle_s = min(split.idle_s for split in live)
        if idle_s > self._still_s and not any(split.state == "waiting" for split in live):
            return f"no split has asked for a batch for {idle_s:,.0f} s, so none waits for data"
        share = sum(s.waited_s for s in live) / max(sum(s.elapsed_s for s in live), 1e-9)
        if starved := [s for s in live if s.state == "waiting" and s.idle_s > self._still_s]:
            waiting = f"split {starved[0].split} is waiting for a batch"
            return (
                f"the pipeline is the limit: {waiting}, and had none for {starved[0].idle_s:,.0f} s"
            )
        judgement = "is the limit" if share > _NOTABLE_WAIT else "keeps up"
        return f"the pipeline {judgement}: splits wait for batches {share:.0%} of the time"

    @property
    def _still_s(self) -> float:
        """The shortest pause that means something, since a report may be this old."""
        return 2 * report_every_s(len(self.splits))

    @property
    def _live(self) -> list[SplitProgress]:
        return [split for split in self.splits if split.state not in ("closed", "cut off")]

    @property
    def _stalled(self) -> list[SplitProgress]:
        """The splits that are furthest behind and ask for no batch.

        Being idle is not enough: while one rank is stuck, its peers are idle too, in an all-reduce.
        """
        places = [split.place for split in self._live]
        last = min(places, default=None)
        first = max(places, default=None)
        behind = (s for s in self._live if s.place == last != first and s.state != "waiting")
        return sorted((s for s in behind if s.idle_s > self._still_s), key=lambda s: -s.idle_s)

    def to_dict(self) -> dict[str, Any]:
        derived = ("packing_efficiency", "mixture", "verdict")
        return asdict(self) | {name: getattr(self, name) for name in derived}

    def __str__(self) -> str:
        shown = self.splits if len(self.splits) <= _MOST_SHOWN else self._notable()
        header = "split", "state", "epoch", "rows", "waited", "idle", "backlog"
        lines = [tabulate(map(_cells, shown), header, "plain", intfmt=",", stralign="right")]
        if hidden := len(self.splits) - len(shown):
            lines.append(f"and {hidden:,} more splits, between these")
        if (efficiency := self.packing_efficiency) is not None:
            lost = f"{self.packing.get('lost_tokens', 0):,} tokens dropped or cut off"
            lines.append(f"packing: {self.packing['packs']:,} packs, {efficiency:.1%} full, {lost}")
        if len(mixture := self.mixture) > 1:
            lines.append("mixture: " + ", ".join(f"{n} {s:.1%}" for n, s in mixture.items()))
        if self.passes:
            passes = sorted(self.passes.items())
            lines.append("passes: " + ", ".join(f"{name} {count:,.2f}" for name, count in passes))
        if self.damaged:
            lines.append(f"damaged: {self.damaged:,} lines or row groups skipped")
        return "\n".join([*lines, self.verdict])

    def _notable(self) -> list[SplitProgress]:
        """Those furthest behind, with the longest waits or largest backlogs, and the leader."""
        live = self._live or self.splits
        by_place = sorted(live, key=lambda s: (s.place, -s.idle_s))
        groups = (
            self._stalled,
            by_place,
            by_place[-1:],
            sorted(live, key=lambda s: -s.waited_s),
            sorted((s for s in live if s.backlog_bytes), key=lambda s: -s.backlog_bytes),
            [s for s in self.splits if s.state == "cut off"],
        )
        chosen = {split for group in groups for split in group[:_SHOWN_OF_MANY]}
        return sorted(chosen, key=lambda s: s.split)


def _cells(split: SplitProgress) -> tuple[object, ...]:
    times = f"{split.waited_s:,.1f} s", f"{split.idle_s:,.1f} s"
    return split.split, split.state, *split.place, *times, f"{split.backlog_bytes / 1e6:,.1f} MB"
