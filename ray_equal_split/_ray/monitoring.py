"""What Ray's dashboard shows of an iterator, and what a cluster knows of its jobs."""

import inspect
from collections.abc import Mapping
from typing import Any

import ray

from .fit import internals, newer_attribute

with internals():
    from ray._private.worker import global_worker as _worker
    from ray.core.generated import common_pb2
    from ray.data._internal.stats import DatasetStats, _StatsManager


@internals()
def dataset_name_of(executor: Any) -> str:
    """The name that `Dataset.set_name` or Ray Train gave. Ray's own id adds one for each run."""
    return executor._dataset_id.rsplit("_", 2)[0]


@internals()
def report_iteration(
    dataset_id: str, split: int, seconds: Mapping[str, float], rows: int, batches: int
) -> None:
    """Set the `data_iter_*` metrics. `seconds` has the names of Ray's timers."""
    stats = DatasetStats(metadata={}, parent=None)
    for name, value in seconds.items():
        getattr(stats, f"iter_{name}_s").add(value)
    if newer_attribute(stats, "iter_rows_total") is not None:
        stats.iter_rows_total, stats.iter_batches_total = rows, batches
    update: Any = _StatsManager.update_iteration_metrics
    if "split_index" in inspect.signature(update).parameters:
        update(stats, dataset_id, str(split))
    else:
        update(stats, f"{dataset_id}_split_{split}")


@internals()
def live_jobs() -> set[str]:
    return {job["JobID"] for job in ray._private.state.jobs() if not job["IsDead"]}


@internals()
def lost_nodes() -> set[str]:
    """The dead nodes, but for those that the autoscaler ended because they held nothing."""
    idle = common_pb2.NodeDeathInfo.AUTOSCALER_DRAIN_IDLE  # type: ignore[attr-defined]
    return {n["NodeID"] for n in ray.nodes() if not n["Alive"] and n["DeathReason"] != idle}


def connection() -> object:
    """Another object after each `ray.init`. It turns None before `ray.shutdown` frees anything."""
    return _worker.node


def is_driver() -> bool:
    return _worker.mode == ray.SCRIPT_MODE


@internals()
def started_the_cluster() -> bool:
    """Whether the cluster ends with this process."""
    return is_driver() and _worker.node.is_head()


@internals()
def find_cluster() -> str:
    """The address of a cluster that runs on this machine, or nothing."""
    try:
        return ray._private.services.canonicalize_bootstrap_address_or_die("auto")
    except ConnectionError:
        return ""
