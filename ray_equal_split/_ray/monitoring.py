"""What Ray's dashboard shows of an iterator, and what a cluster knows of its jobs."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import ray

from .fit import advice, internals, newer_attribute


@advice("the dataset's name on metrics")
def dataset_name_of(executor: Any) -> str:
    """The name that `Dataset.set_name` or Ray Train gave. Ray's own id adds one for each run."""
    return executor._dataset_id.rsplit("_", 2)[0]


@advice("Ray's iteration metrics")
def report_iteration(
    dataset_id: str, split: int, seconds: Mapping[str, float], rows: int, batches: int
) -> None:
    """Set the `data_iter_*` metrics. `seconds` has the names of Ray's timers."""
    from ray.data._internal.stats import DatasetStats, _StatsManager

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
    from ray._private.state import jobs

    return {job["JobID"] for job in jobs() if not job["IsDead"]}


def lost_nodes() -> set[str]:
    """The dead nodes, but for those that the autoscaler ended because they held nothing."""
    dead = [node for node in ray.nodes() if not node["Alive"]]
    return {node["NodeID"] for node in dead if not _was_idle(node)}


@advice("telling an idle node's end from a loss")
def _was_idle(node: dict[str, Any]) -> bool:
    from ray.core.generated import common_pb2

    idle = common_pb2.NodeDeathInfo.AUTOSCALER_DRAIN_IDLE  # type: ignore[attr-defined]
    return node.get("DeathReason") == idle


@functools.cache
@internals()
def this_worker() -> Any:
    from ray._private.worker import global_worker

    _ = global_worker.node, global_worker.mode
    return global_worker


def connection() -> Callable[[], bool]:
    """Says whether this process's present connection to Ray still stands.

    It is false before `ray.shutdown` frees anything, and stays so after another `ray.init`. It
    needs no global, since finalizers call it while the interpreter exits.
    """
    worker = this_worker()
    node = worker.node
    return lambda: worker.node is node


def is_driver() -> bool:
    return this_worker().mode == ray.SCRIPT_MODE


@internals()
def started_the_cluster() -> bool:
    """Whether the cluster ends with this process."""
    return is_driver() and this_worker().node.is_head()


@internals()
def find_cluster() -> str:
    """The address of a cluster that runs on this machine, or nothing."""
    from ray._private.services import canonicalize_bootstrap_address_or_die

    try:
        return canonicalize_bootstrap_address_or_die("auto")
    except ConnectionError:
        return ""
