"""What `progress()` and the metrics cost, in the splitter's benchmark."""

import statistics
import time
from pathlib import Path
from typing import Any

import ray
from local_ray import local_ray

from ray_equal_split import streaming_split
from release_tests.bench_splitting import Consumer, N, stored
from release_tests.report import Table, show

CASES = {
    "1,500 blocks of 128 rows": (1500, 128, 512),
    "8 blocks of 512 rows": (8, 512, 256),
    "16 blocks of 4M rows": (16, 4_000_000, 65_536),
}


def switch(actor: Any, on: bool) -> None:
    """In a consumer or in the coordinator."""
    from ray_equal_split.split.consumer.heartbeat import Heartbeat
    from ray_equal_split.split.consumer.reading import LoopReader
    from ray_equal_split.split.coordinator.monitor import Monitor

    def nothing(*_: Any) -> None:
        pass

    def untimed(self: Any, work: str, function: Any, *args: Any) -> Any:
        return function(*args)

    off = {
        (Heartbeat, "add"): nothing,
        (Monitor, "record"): nothing,
        (Monitor, "export"): nothing,
        (LoopReader, "timed"): untimed,
    }
    real = vars(actor).setdefault("real", {key: getattr(*key) for key in off})
    for (owner, name), function in (real if on else off).items():
        setattr(owner, name, function)


def compare(blocks: int, rows: int, batch_size: int) -> tuple[float, float]:
    splits = streaming_split(stored(blocks, rows), N)
    consumers = [ray.remote(num_cpus=0)(Consumer).remote() for _ in splits]
    ray.get([c.hold.remote({"ours": split}) for c, split in zip(consumers, splits, strict=True)])
    times: dict[bool, list[float]] = {False: [], True: []}
    for on in [False, True, True, False] * 8:
        ray.get(
            [a.__ray_call__.remote(switch, on) for a in (*consumers, splits[0]._link.coordinator)]
        )
        began, epochs = time.perf_counter(), 0
        while time.perf_counter() - began < 2:
            ray.get([consumer.epoch.remote("ours", batch_size, 0) for consumer in consumers])
            epochs += 1
        times[on].append((time.perf_counter() - began) / epochs)
    return statistics.median(times[False][1:]), statistics.median(times[True][1:])


def run(lengths: Path | None = None) -> list[Table]:
    table = Table("watching", ["an epoch of", "off", "on", "cost"], [])
    with local_ray(log_to_driver=False):
        for name, case in CASES.items():
            off, on = compare(*case)
            cells = f"{off * 1e3:.1f} ms", f"{on * 1e3:.1f} ms", f"{on / off - 1:+.1%}"
            table.rows.append([name, *cells])
    return [table]


if __name__ == "__main__":
    show(run())
