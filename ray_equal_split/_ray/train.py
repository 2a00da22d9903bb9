"""Ray Train's data configuration."""

import copy
from typing import Any

import ray
from ray.data import Dataset

from .fit import internals


@internals()
def configure_unsplit(config: Any, configure: Any, *args: Any, **kwargs: Any) -> Any:
    """Ray's own `configure` with nothing to split: each dataset gets its execution options."""
    config = copy.copy(config)
    config._datasets_to_split = []
    return configure(config, *args, **kwargs)


@internals()
def dataset_of(iterator: Any) -> Dataset:
    return iterator._base_dataset


def trainer_datasets() -> list[str] | None:
    """All of the trainer's dataset names. Its manager calls `configure` with one at a time."""
    worker = ray._private.worker.global_worker
    manager = worker.actors.get(worker.actor_id) if worker.connected else None
    if type(manager).__name__ != "DatasetManager":
        return None
    return list(getattr(manager, "_datasets", ())) or None
