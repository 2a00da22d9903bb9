"""Has workers load a corpus's tokenizer and packer while the coordinator is still starting.

Each of the two takes seconds. Without this, the first batch would wait for one after the other.
"""

import contextlib
from collections.abc import Callable, Sequence

import ray

_MOST_WORKERS = 64


def warm_up(loaders: Sequence[Callable[[], object]], workers: int) -> None:
    """Run the `loaders` in so many tasks, on CPUs that are free. Nothing waits for them."""
    free = int(ray.available_resources().get("CPU", 0))
    if loaders and (tasks := min(workers, free, _MOST_WORKERS)):
        shared = ray.put(loaders)
        for _ in range(tasks):
            _load.remote(shared)


@ray.remote(max_retries=0)
def _load(loaders: Sequence[Callable[[], object]]) -> None:
    for load in loaders:
        with contextlib.suppress(Exception):  # A reading task meets the same error, and reports it.
            load()
