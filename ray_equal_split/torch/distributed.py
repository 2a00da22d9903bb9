"""Splits for ranks that `torchrun` or `accelerate launch` has started."""

import atexit
import sys
import time
from typing import Any

import ray
import torch.distributed as dist
from ray import cloudpickle
from ray.data import Dataset

from .. import _ray
from ..split.consumer.iterator import SplitIterator
from ..split.consumer.start import start_shared_splits
from ..split.errors import SplitError
from ..split.options import SplitOptions


def distributed_split(ds: Dataset | None, *, mesh: Any = None, **options: Any) -> SplitIterator:
    """This rank's split of `ds`. Every rank of the default process group must call it.

    Rank 0 makes the splits, so the others may pass `None`. A rank that has not called `ray.init`
    joins rank 0's cluster. The splits last until every rank has left Ray.

    Args:
        ds: The dataset.
        mesh: The data-parallel dimension of a `DeviceMesh`, such as `mesh["dp"]`. Ranks with the
            same place in it get the same rows.
        **options: As for `streaming_split`. Only rank 0's are used.
    """
    if not dist.is_initialized():
        raise RuntimeError(
            "distributed_split needs a process group; call "
            "torch.distributed.init_process_group() first"
        )
    if mesh is not None:
        if "replicas" in options:
            raise ValueError("mesh and replicas both say which ranks get the same rows; pass one")
        options["replicas"] = _replicas_in(mesh)
    address = _from_rank_0(lambda: _check(ds, options))
    if not ray.is_initialized():
        ray.init(address, log_to_driver=False)
    context = ray.get_runtime_context()
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, (context.get_node_id(), context.get_job_id()))
    nodes, jobs = zip(*ranks, strict=True)

    def start() -> list[SplitIterator]:
        assert ds is not None
        known = {node["NodeID"] for node in ray.nodes()}
        if strangers := [rank for rank, node in enumerate(nodes) if node not in known]:
            raise SplitError(
                f"ranks {strangers} are on another Ray cluster than rank 0; call "
                "ray.init(address=...) with the same address on every rank, or only on rank 0"
            )
        checked = SplitOptions(len(ranks), locality_hints=nodes, **options)
        splits, independent = start_shared_splits(ds, checked, jobs)
        if not independent or _ray.started_the_cluster():
            atexit.register(_outlast, set(jobs) - {jobs[0]})
        return splits

    return _from_rank_0(start)[dist.get_rank()]


def _replicas_in(mesh: Any) -> list[list[int]]:
    if getattr(mesh, "ndim", None) != 1:
        raise ValueError(
            f'mesh must be the one data-parallel dimension, such as mesh["dp"], not {mesh!r:.100}; '
            "flatten several into one"
        )
    places: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(places, mesh.get_local_rank())
    return [[rank for rank, own in enumerate(places) if own == n] for n in range(mesh.size())]


def _check(ds: Dataset | None, options: dict[str, Any]) -> str:
    _ray.check_dataset(ds)
    SplitOptions.check_without_n(options)
    return ray.get_runtime_context().gcs_address


def _from_rank_0(function: Any) -> Any:
    """Its result on every rank. If it fails, every rank raises, and none is left waiting."""
    sent: list[Any] = [None]
    if dist.get_rank() == 0:
        try:
            sent[0] = cloudpickle.dumps((function(), None))
        except Exception as error:
            sent[0] = cloudpickle.dumps((None, error))
            dist.broadcast_object_list(sent)
            raise
    dist.broadcast_object_list(sent)
    result, failure = cloudpickle.loads(sent[0])
    if failure:
        raise failure
    return result


def _outlast(peers: set[str]) -> None:
    """Wait at exit until the `peers` have left Ray, unless this process has failed.

    It holds the cluster or their data, which would end with it.
    """
    if hasattr(sys, "last_value"):
        return
    if dist.is_initialized():
        dist.destroy_process_group()  # A peer in a collective must fail, and not wait for this.
    while ray.is_initialized() and peers & _ray.live_jobs():
        time.sleep(0.5)
