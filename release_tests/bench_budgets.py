"""Planning under an image budget, and in buckets."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ray_equal_split import plan_packs
from ray_equal_split.packing.options import PackOptions
from ray_equal_split.packing.planning.cutting import Sizes
from ray_equal_split.packing.planning.window import lay_out
from release_tests import lengths as length_sets
from release_tests.report import Table, show


def median_time(work: Callable[[], Any]) -> tuple[float, Any]:
    result, times = work(), []
    for _ in range(3):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times), result


def budgets(folder: Path | None) -> Table:
    lengths, rng = length_sets.load("alpaca-cleaned", folder, 1_000_000), np.random.default_rng(0)
    header = [
        "images",
        "budget",
        "`ffd` over the bound",
        "`tight` over the bound",
        "time of `tight`",
    ]
    table = Table("budgets", header, [])
    for name, images in {
        "0 to 2 in each row": rng.integers(0, 3, len(lengths)),
        "0 to 2, in rows under 50 tokens": rng.integers(0, 3, len(lengths)) * (lengths < 50),
    }.items():
        most = round(images.sum() * 2048 / lengths.sum())  # So that both bind.
        bound = max(lengths.sum() / 2048, images.sum() / most)
        plan = partial(plan_packs, lengths, 2048, budgets=[(images, most)])
        seconds, tight = median_time(partial(plan, algorithm="tight"))
        excess = (f"{found.num_packs / bound - 1:.2%}" for found in (plan(), tight))
        table.rows.append([name, str(most), *excess, f"{seconds:.2f} s"])
    return table


def buckets(folder: Path | None) -> Table:
    lengths = length_sets.load("alpaca-cleaned", folder)[:10_000]
    table = Table("buckets", ["`max_length`", "padding", "rows", "rows under `ffd`"], [])
    for most in (2048, 8192, 32_768):
        plan = lay_out(Sizes(lengths), PackOptions(most, algorithm="bucket")).plan
        area = np.maximum.reduceat(lengths[plan.order], plan.offsets[:-1]) @ np.diff(plan.offsets)
        rows = plan.num_packs, plan_packs(lengths, most).num_packs
        table.rows.append([f"{most:,}", f"{1 - lengths.sum() / area:.1%}", *map(str, rows)])
    return table


def run(lengths: Path | None = None) -> list[Table]:
    return [budgets(lengths), buckets(lengths)]


if __name__ == "__main__":
    show(run(length_sets.folder_from_environment()))
