"""How long ranks wait for the slowest of them, with and without `pack(balance=k)`.

    python -m release_tests.bench_balance [LENGTHS_FOLDER]

Real tokens go through `pack(overlong="truncate")` and `streaming_split(interleave=True,
deterministic=True)`, and each rank takes one pack a step. No model runs: a sequence's cost is taken
as `len + len² / 49152`, that of a transformer 4,096 wide, and the idle share is 1 - the mean cost
over the mean of each step's largest. Tokens are one byte wide, to keep the run small.

The stream is the whole Mooncake set, or 60,000 lengths drawn from it, which makes several windows.
"""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import ray
from local_ray import local_ray

from ray_equal_split import SplitIterator, pack, streaming_split
from release_tests.lengths import label, load, token_table
from release_tests.report import Table, show

NAME = "mooncake-conversation"
# Lengths drawn (or the whole set), `max_length`, ranks, window.
CASES = [
    (None, 32_768, 8, 10_000),
    (None, 131_072, 8, 10_000),
    (60_000, 131_072, 8, 10_000),
    (None, 32_768, 64, 10_000),
    (None, 131_072, 64, 20_000),
]


class Epoch(NamedTuple):
    packs: int
    costs: np.ndarray  # Of each rank's pack in each step.
    ids: np.ndarray  # Of the sequences that the ranks received.

    @property
    def idle_share(self) -> float:
        return 1 - self.costs.mean() / self.costs.max(axis=0).mean()


def read_epoch(
    lengths: np.ndarray, max_length: int, ranks: int, window: int, balance: int | None
) -> Epoch:
    table = token_table(lengths, np.uint8).append_column("id", [np.arange(len(lengths))])
    ds = ray.data.from_arrow([table.slice(i, 1_000) for i in range(0, len(table), 1_000)])
    packs = pack(ds, max_length, overlong="truncate", window=window, balance=balance)
    # The tokens have been packed by now. Without them, 64 ranks fit on one small machine.
    packs = packs.select_columns(["id", "seq_lengths"])
    splits = streaming_split(packs, ranks, interleave=True, deterministic=True)

    def read(split: SplitIterator) -> list[dict]:
        return list(split.iter_rows())

    with ThreadPoolExecutor(ranks) as pool:
        received = list(pool.map(read, splits))
    costs = np.array(
        [[sum(n + n * n / 49_152 for n in row["seq_lengths"]) for row in rows] for rows in received]
    )
    ids = np.concatenate([row["id"] for rows in received for row in rows])
    return Epoch(costs.size + splits[0].summary().total_dropped, costs, ids)


def run(lengths: Path | None) -> list[Table]:
    header = ["sequences", "into", "ranks", "`window`", "idle", "with `balance`", "more packs"]
    table = Table("balance", header, [])
    with local_ray():
        for count, max_length, ranks, window in CASES:
            stream = load(NAME, lengths, count)
            plain, balanced = (
                read_epoch(stream, max_length, ranks, window, k) for k in (None, ranks)
            )
            table.rows.append(
                [
                    f"{len(stream):,} {label(NAME, lengths)}",
                    *(f"{number:,}" for number in (max_length, ranks, window)),
                    *(f"{epoch.idle_share:.1%}" for epoch in (plain, balanced)),
                    f"{balanced.packs / plain.packs - 1:.2%} ({balanced.packs - plain.packs})",
                ]
            )
    return [table]


if __name__ == "__main__":
    show(run(Path(sys.argv[1]) if len(sys.argv) > 1 else None))
