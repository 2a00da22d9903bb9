"""How far the dealing rule and one coordinator go.

The rule is timed alone, on blocks of 1 to 2,000 rows, with a locality hint for every shard and 8
shards on a node. Its state is all that it holds after the last block, pickled.

The coordinator serves 1,024 splits from 2 processes, which speak its protocol without fetching the
blocks. All splits wait in it at once. Its CPU time is read from its own process, so the last
column holds on a machine where the clients do not share its cores.
"""

import asyncio
import pickle
import random
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import psutil
import pyarrow as pa
from local_ray import local_ray

from release_tests.report import Table, show

SPLITS = 1024


def deal(shards: int, blocks: int) -> Any:
    from ray_equal_split.split.dealing.dealer import Dealer
    from ray_equal_split.split.dealing.layout import Layout

    rng = random.Random(0)
    nodes = [f"node {index}" for index in range(shards // 8)]
    dealer = Dealer(Layout(shards), homes=[(shard, nodes[shard // 8]) for shard in range(shards)])
    sizes = rng.choices(range(1, 2001), k=blocks)
    for size, node in zip(sizes, rng.choices(nodes, k=blocks), strict=True):
        dealer.add(size, node, 16_000)
    return dealer


def dealing() -> Table:
    table = Table("dealing", ["splits", "blocks", "time", "for each block", "state"], [])
    deal(8, 1)
    for shards, blocks in ((64, 1_000_000), (4096, 100_000), (4096, 1_000_000)):
        began = time.perf_counter()
        dealer = deal(shards, blocks)
        seconds = time.perf_counter() - began
        held = len(pickle.dumps(dealer))
        each = f"{seconds / blocks * 1e6:.1f} µs"
        table.rows.append(
            [f"{shards:,}", f"{blocks:,}", f"{seconds:.1f} s", each, f"{held / 2**20:.2f} MB"]
        )
    return table


def read_epoch(splits: list[Any]) -> tuple[int, int, set[int]]:
    """Requests made, spans received, and the row counts that the splits got."""
    from ray_equal_split._ray import redeemed
    from ray_equal_split.split.coordinator.actor import Coordinator
    from ray_equal_split.split.messages import Activity, LoopEnd

    async def read(link: Any) -> tuple[int, int, int]:
        loop = (await link.send(Coordinator.claim, link.split, 1)).id
        requests, spans, rows, last = 2, 0, 0, False
        while not last:
            dealt, last, *_ = await link.send(Coordinator.take, link.split, loop, None, False)
            requests, spans = requests + 1, spans + len(dealt)
            rows += sum(len(redeemed(ticket).rows) for ticket in dealt)
        await link.send(Coordinator.finish, link.split, loop, LoopEnd(Activity()))
        return requests, spans, rows

    async def read_all() -> list[tuple[int, int, int]]:
        return await asyncio.gather(*(read(split._link) for split in splits))

    requests, spans, rows = zip(*asyncio.run(read_all()), strict=True)
    return sum(requests), sum(spans), set(rows)


def coordinator() -> Table:
    import ray

    from ray_equal_split import streaming_split

    header = ["blocks", "requests/s", "spans/s", "Python threads", "CPU for each request"]
    table = Table("coordinator", header, [])
    ds = ray.data.from_blocks([pa.table({"id": range(4096)})] * (6 * SPLITS))
    for label, large in (("large: one in a reply", True), ("small: many in a reply", False)):
        splits = streaming_split(ds, SPLITS)
        actor = splits[0]._link.coordinator

        def probe(_: Any) -> tuple[float, int]:
            return sum(psutil.Process().cpu_times()[:2]), threading.active_count()

        def one_block_replies(self: Any) -> None:
            """As if each block were 8 MB or more, without the 100 GB that this would take."""
            self._data.budget = replace(self._data.budget, reply=1)

        if large:
            ray.get(actor.__ray_call__.remote(one_block_replies))
        for _ in ("warm-up", "measured"):
            cpu, began = ray.get(actor.__ray_call__.remote(probe))[0], time.perf_counter()
            pending = [ray.remote(read_epoch).remote(splits[half::2]) for half in range(2)]
            threads = 0
            while ray.wait(pending, num_returns=2, timeout=0.5)[1]:
                threads = max(threads, ray.get(actor.__ray_call__.remote(probe))[1])
            seconds = time.perf_counter() - began
            cpu = ray.get(actor.__ray_call__.remote(probe))[0] - cpu
        requests, spans, rows = zip(*ray.get(pending), strict=True)
        assert rows[0] == rows[1] == {6 * 4096}
        rates = [f"{sum(count) / seconds:,.0f}" for count in (requests, spans)]
        table.rows.append([label, *rates, str(threads), f"{cpu / sum(requests) * 1e3:.2f} ms"])
    return table


def run(lengths: Path | None = None) -> list[Table]:
    with local_ray(log_to_driver=False):
        served = coordinator()
    return [dealing(), served]


if __name__ == "__main__":
    show(run())
