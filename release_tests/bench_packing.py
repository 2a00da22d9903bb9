"""How fast and how tight packing is, beside lightbinpack and TRL.

    python -m release_tests.bench_packing [LENGTHS_FOLDER]

Everything runs in this process, pinned to one core where the system allows it. Each time is the
median of several runs after a warm-up.

- `plan_packs` takes an array. lightbinpack takes a list, made beforehand, and its time is that of
  the fastest of its serial modes on that input. One of them is `nf`, next fit, which does not sort
  and needs more packs. Much of lightbinpack's time goes to Python's garbage collector, for the
  lists that it returns, so it is also timed with that off.
- `Packer` and TRL's `pack_dataset` take the same int32 tokens in memory, with default options. The
  plain copy is NumPy's, of the same tokens into a new array.
- The bound on packs is the tokens over `max_length`, rounded up.
- Peak memory is the input, plus the peak of Arrow's pool, plus the peak that `tracemalloc` sees of
  NumPy and Numba, while one window is packed.
"""

import contextlib
import gc
import os
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import pyarrow as pa

from ray_equal_split import Packer, plan_packs
from release_tests.lengths import label, load, token_table
from release_tests.report import Table, show

# The set, `max_length`, how many lengths are planned, and how many sequences are packed.
SPEED = [
    ("wikipedia-512", 512, 1_000_000, 100_000),
    ("openchat", 4_096, 1_000_000, 20_000),
    ("alpaca-cleaned", 2_048, 1_000_000, 200_000),
    ("mooncake-conversation", 131_072, 100_000, None),
]
TIGHT = [
    ("wikipedia-512", 512),
    ("gsm8k", 512),
    ("squad-384", 512),
    ("squad-384", 384),
    ("openchat", 2_048),
]


def seconds(work: Callable[[], object], runs: int = 9) -> float:
    work()
    times = []
    for _ in range(runs):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
        del result  # Freeing it is not timed.
    return statistics.median(times)


def ms(time_s: float) -> str:
    return f"{time_s * 1e3:,.{1 if time_s > 1e-3 else 2}f} ms"


def plan_speed(folder: Path | None) -> Table:
    import lightbinpack

    def time_modes(lengths: list[int], max_length: int) -> dict[str, float]:
        return {
            mode: seconds(partial(getattr(lightbinpack, mode), lengths, max_length), 3)
            for mode in ("nf", "ffd", "bfd", "obfd")
        }

    header = ["lengths", "into", "`plan_packs`", "lightbinpack's fastest mode", "speed-up"]
    table = Table("plan-speed", [*header, "leaving out `nf`", "with no garbage collector"], [])
    for name, max_length, count, _ in SPEED:
        lengths = load(name, folder, count)
        ours = seconds(partial(plan_packs, lengths, max_length), 21)
        times = time_modes(lengths.tolist(), max_length)
        mode, theirs = min(times.items(), key=lambda item: item[1])
        decreasing = min(time_s for other, time_s in times.items() if other != "nf")
        gc.disable()
        uncollected = min(time_modes(lengths.tolist(), max_length).values())
        gc.enable()
        what = [f"{count:,} {label(name, folder)}", f"{max_length:,}"]
        ratios = [f"{time_s / ours:.1f} x" for time_s in (theirs, decreasing, uncollected)]
        table.rows.append([*what, ms(ours), f"{ms(theirs)} (`{mode}`)", *ratios])
    return table


def packer_speed(folder: Path | None) -> Table:
    import datasets
    from trl import pack_dataset

    datasets.disable_progress_bars()
    header = ["sequences", "into", "`Packer`", "tokens a second", "TRL", "speed-up", "plain copies"]
    table = Table("packer-speed", header, [])
    for name, max_length, _, count in SPEED[:3]:
        data = token_table(load(name, folder, count))
        tokens = data["input_ids"].chunk(0).values.to_numpy()
        ours = seconds(partial(Packer(max_length), data))
        copy = seconds(tokens.copy)
        # Given no fingerprint, `datasets` hashes the whole table, which is not packing.
        dataset = datasets.Dataset(data, fingerprint=name)
        theirs = seconds(partial(pack_dataset, dataset, max_length), 3)
        what = [f"{count:,} {label(name, folder)}", f"{max_length:,}"]
        rate = f"{len(tokens) / ours / 1e6:,.0f} M"
        ratios = [f"{theirs / ours:.0f} x", f"{ours / copy:.1f}"]
        table.rows.append([*what, ms(ours), rate, ms(theirs), *ratios])
    return table


def tightness(folder: Path | None) -> Table:
    header = ["whole set", "into", "`ffd`", "`tight`", "bound", "time of `tight` over `ffd`"]
    table = Table("tightness", header, [])
    for name, max_length in TIGHT:
        lengths = load(name, folder)
        plans = [partial(plan_packs, lengths, max_length, algorithm=a) for a in ("ffd", "tight")]
        ffd, tight = (seconds(plan, 3) for plan in plans)
        packs = [*(plan().num_packs for plan in plans), -(-lengths.sum() // max_length)]
        numbers = [f"{number:,}" for number in (max_length, *packs)]
        table.rows.append([label(name, folder), *numbers, f"{tight / ffd:.1f} x"])
    return table


def scaling(folder: Path | None) -> Table:
    name, max_length = "wikipedia-512", 512
    header = [f"one window of {label(name, folder)}", "`Packer`", "input", "peak memory over input"]
    table = Table("packer-scaling", header, [])
    for count in (10_000, 100_000, 1_000_000):
        data = token_table(load(name, folder, count))
        work = partial(Packer(max_length, window=count), data)
        row = [f"{count:,} sequences", ms(seconds(work, 5)), f"{data.nbytes / 1e6:,.0f} MB"]
        table.rows.append([*row, f"{1 + peak_bytes(work) / data.nbytes:.2f} x"])
    return table


def peak_bytes(work: Callable[[], object]) -> int:
    default = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(default)
    pa.set_memory_pool(pool)
    tracemalloc.start()
    try:
        work()
        return pool.max_memory() + tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(default)


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    if not hasattr(os, "sched_setaffinity"):
        yield
        return
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def run(lengths: Path | None) -> list[Table]:
    with one_core():
        return [measure(lengths) for measure in (plan_speed, packer_speed, tightness, scaling)]


if __name__ == "__main__":
    show(run(Path(sys.argv[1]) if len(sys.argv) > 1 else None))
