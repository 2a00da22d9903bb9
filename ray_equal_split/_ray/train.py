"""The private parts of Ray Train that `EqualSplitConfig` needs."""

import copy
from typing import Any

from ray.data import Dataset

from .fit import advice, internals, replace_attribute
from .monitoring import this_worker


@internals()
def configure_unsplit(config: Any, configure: Any, *args: Any, **kwargs: Any) -> Any:
    """Ray's own `configure` with nothing to split: each dataset gets its execution options."""
    config = copy.copy(config)
    replace_attribute(config, "_datasets_to_split", [])
    return configure(config, *args, **kwargs)


@internals()
def dataset_of(iterator: Any) -> Dataset:
    return iterator._base_dataset


@internals()
def _manager() -> Any:
    """The object of Train's dataset manager, if this process is that actor."""

    from ray.train.v2._internal.data_integration.dataset_manager import DatasetManager

    worker = this_worker()
    actor = worker.actors.get(worker.actor_id) if worker.connected else None
    return actor if isinstance(actor, DatasetManager) else None


@advice("the check of per_dataset's names")
def trainer_datasets() -> list[str] | None:
    """The names of all the trainer's datasets. Ray Train configures them one at a time."""
    return list(manager._datasets) if (manager := _manager()) else None


@advice("ending the coordinator with Ray Train's workers")
def end_with_workers(coordinator: Any) -> None:
    """Have Train call `shutdown_executor` on it when the workers stop.

    Ownership is not enough: after `fit()`, the driver's signal handler keeps Train's actors alive.
    """
    if manager := _manager():
        manager._coordinator_actors.append(coordinator)
