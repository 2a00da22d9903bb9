"""Exact pack and step counts, from lengths alone."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
from tabulate import tabulate

from ..._common.checks import check_fields, one_of, whole_number
from ..._common.runs import ceil_div, whole_steps
from ..counts import Counts
from ..options import BIN_PACKING, PackOptions
from .balance import idle_share
from .cutting import Sizes
from .window import lay_out


@dataclass(frozen=True)
class Job:
    """How the packs will be dealt and consumed."""

    world_size: int = 1
    batch_size: int = 1
    grad_accum: int = 1
    remainder: str = "drop"
    global_batch: int | None = None  # If it is given, it alone says what a step is.

    def __post_init__(self) -> None:
        check_fields(self, whole_number, "world_size", "batch_size", "grad_accum", "global_batch")
        one_of("remainder", self.remainder, ("drop", "pad"))
        if self.global_batch and self.grad_accum > 1:
            raise ValueError("grad_accum follows from global_batch; leave it out")

    @property
    def step_rows(self) -> int:
        return self.global_batch or self.world_size * self.batch_size * self.grad_accum

    def steps(self, rows: int) -> int:
        return whole_steps(rows, self.step_rows, "pad" if self.global_batch else self.remainder)

    def rows_per_split(self, rows: int) -> int:
        """Under a `global_batch` the last step is short, and only padded to the ranks."""
        steps, rest = divmod(rows, self.step_rows) if self.global_batch else (self.steps(rows), 0)
        return steps * ceil_div(self.step_rows, self.world_size) + ceil_div(rest, self.world_size)


@dataclass(frozen=True)
class Estimate:
    """What `estimate` returns: the packs that `pack` will make of a Dataset, and the steps.

    It prints as a table. docs/packing.md describes each field.
    """

    sequences: int  # In the packs. Each piece of a split sequence counts.
    tokens: int  # In the packs.
    packs: int
    efficiency: float  # The share of `packs * max_length` positions that hold a token.
    steps_per_epoch: int  # Optimizer steps.
    rows_per_split: int  # The packs that each rank reads, as `streaming_split` takes it.
    overlong: int  # Sequences that are dropped, truncated or split.
    lost_tokens: int  # Dropped or cut off.
    empty: int
    idle_share: float  # Of the time of all ranks, waiting for the slowest, under `interleave=True`.
    idle_share_unbalanced: float  # The same without `balance`.
    idle_share_balanced: float  # The same with the `balance` given, or else with the best one.
    warnings: list[str] = field(default_factory=list)
    shared_tokens: int = 0  # That `share_prefix` saves. `tokens` counts a shared token once.

    def __str__(self) -> str:
        rows = {
            "sequences": f"{self.sequences:,} ({self.overlong:,} overlong, {self.empty:,} empty)",
            "tokens": f"{self.tokens:,} ({self.lost_tokens:,} lost)",
            "packs": f"{self.packs:,} ({self.efficiency:.2%} full)",
            "steps per epoch": f"{self.steps_per_epoch:,} ({self.rows_per_split:,} packs a rank)",
        }
        if self.shared_tokens:
            saved = self.shared_tokens / (self.tokens + self.shared_tokens)
            rows["shared prefixes"] = f"save {self.shared_tokens:,} tokens ({saved:.1%})"
        if self.idle_share_unbalanced:
            rows["idle share"] = (
                f"{self.idle_share_unbalanced:.1%} without balance, "
                f"{self.idle_share_balanced:.1%} with it"
            )
        notes = [("warning", warning) for warning in self.warnings]
        return tabulate([*rows.items(), *notes], tablefmt="plain")


def estimate_windows(windows: Iterable[Sizes], options: PackOptions, job: Job) -> Estimate:
    """The estimate for a stream whose windows have these sizes."""
    # With several ranks, the stream is also laid out with `balance` the other way, to compare.
    other = None if options.balance else min(job.global_batch or job.world_size, options.window)
    compares = job.world_size > 1 and options.algorithm in BIN_PACKING
    variants = [options, replace(options, balance=other)] if compares else [options]
    costs = [[np.zeros(0, np.int64)] for _ in variants]
    counts = Counts()
    for sizes in windows:
        layouts = [lay_out(sizes, variant) for variant in variants]
        counts = counts.plus(layouts[0].counts)
        for found, layout in zip(costs, layouts, strict=True):
            found.append(layout.plan.totals(layout.costs))

    idle = []
    for found, variant in zip(costs, variants, strict=True):
        in_turn = (variant.balance or 1) > 1 or not job.global_batch
        idle.append(idle_share(np.concatenate(found), job.world_size, job.step_rows, in_turn))
    return Estimate(
        sequences=counts.sequences,
        tokens=counts.tokens,
        packs=counts.packs,
        efficiency=counts.tokens / (counts.packs * options.max_length) if counts.packs else 1.0,
        steps_per_epoch=job.steps(counts.packs),
        rows_per_split=job.rows_per_split(counts.packs),
        overlong=counts.overlong,
        lost_tokens=counts.lost_tokens,
        empty=counts.empty,
        idle_share=idle[0],
        idle_share_unbalanced=idle[-1 if options.balance else 0],
        idle_share_balanced=idle[0 if options.balance else -1],
        warnings=counts.warnings(options),
        shared_tokens=counts.shared_tokens,
    )
