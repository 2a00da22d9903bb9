"""Runs the coordinators of many tests in one actor, since starting a process takes seconds.

Only the process is shared: the coordinator, its calls and its pipelines are the real ones. A test
of a coordinator's own life or placement is marked `own_process`.
"""

import itertools
from dataclasses import dataclass
from types import SimpleNamespace

import ray

from ray_equal_split.split.coordinator import early_chunk
from ray_equal_split.split.coordinator.actor import Coordinator

_keys = itertools.count()


@ray.remote(num_cpus=0, max_concurrency=10_000)
class Host:
    def __init__(self):
        self.coordinators = {}
        early_chunk._GRACE_S = 3600  # Whether a chunk is begun early would depend on timing.

    async def start(self, key, ds, options):
        self.coordinators[key] = Coordinator(ds, options), options.n

    async def call(self, key, name, *args):
        if name == "__ray_call__":
            return args[0](self.coordinators[key][0])
        return await getattr(self.coordinators[key][0], name)(*args)

    async def end(self, keys):
        for coordinator, n in map(self.coordinators.pop, keys):
            for split in range(n):
                await coordinator.close(split)


@dataclass
class Handle:
    host: object
    key: int

    def __getattr__(self, name):
        if name.startswith("_") and name != "__ray_call__":
            raise AttributeError(name)
        return SimpleNamespace(remote=lambda *args: self.host.call.remote(self.key, name, *args))


class Starter:
    """Stands in for the actor class."""

    def __init__(self, host):
        self.host, self.keys = host, []

    def options(self, **_):
        return self

    def remote(self, ds, options):
        self.keys.append(next(_keys))
        ray.get(self.host.start.remote(self.keys[-1], ds, options))
        return Handle(self.host, self.keys[-1])
