"""Starts a coordinator, and makes its splits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

import ray
from ray.data import Dataset

from ... import _ray
from ..._common.totals import balance_of
from ..coordinator.actor import Coordinator
from ..directory import new_name
from ..options import SplitOptions
from .iterator import SplitIterator
from .link import Link
from .siblings import Siblings

_CoordinatorActor: Any = ray.remote(num_cpus=0)(Coordinator)


def streaming_split(
    ds: Dataset,
    n: int,
    *,
    global_batch: int | None = None,
    equal: bool = True,
    locality_hints: Sequence[str] | None = None,
    remainder: Literal["drop", "pad"] | None = None,
    padding_column: str | None = None,
    multiple_of: int = 1,
    replicas: int | Sequence[Sequence[int]] = 1,
    rows_per_split: int | None = None,
    deterministic: bool | None = None,
    interleave: bool | None = None,
    prefetch_next_epoch: bool = False,
    max_lag_bytes: int | None = None,
    epoch_rows: int | Literal["count"] | None = None,
) -> list[SplitIterator]:
    """Split `ds` into `n` iterators with equal row counts, none of which waits for another.

    >>> splits = streaming_split(ray.data.range(10), 4, remainder="pad")
    >>> [len(list(split.iter_rows())) for split in splits]
    [3, 3, 3, 3]

    Args:
        global_batch: The rows of an optimizer step, over all ranks. Step `k` then has the same
            rows on any number of ranks, no row is dropped, and a job can resume.
        equal: If false, blocks go first come, first served, and no row is dropped.
        locality_hints: Each split's node id. Blocks stay on their node where equality allows.
        remainder: Rows that do not divide are dropped by default. `"pad"` adds padding rows.
        padding_column: The name of an added boolean column that is true on the padding rows.
        multiple_of: Each split's row count is a multiple of this.
        replicas: Each run of this many iterators gets the same rows in the same order. Or
            lists of the iterators that do, such as `[[0, 2], [1, 3]]`.
        rows_per_split: A fixed epoch length. A longer stream is cut off.
        deterministic: Give each split the same rows in every job. `state_dict` needs this.
        interleave: Deal row `j` to shard `j % shards`, in place of whole blocks. Packs from
            `pack(balance=)` are always dealt in this way.
        prefetch_next_epoch: Start the next epoch's pipeline as soon as this one's has finished.
        max_lag_bytes: A split that falls further behind than this gets an error, and is closed.
        epoch_rows: A fixed epoch length over all shards, so it suits every world size. With
            `"count"`, each epoch keeps its own length, which a pass finds when it is asked for.
    """
    options = SplitOptions(
        n,
        equal=equal,
        locality_hints=locality_hints,
        remainder=remainder,
        padding_column=padding_column,
        multiple_of=multiple_of,
        replicas=replicas,
        rows_per_split=rows_per_split,
        deterministic=deterministic,
        interleave=interleave,
        prefetch_next_epoch=prefetch_next_epoch,
        max_lag_bytes=max_lag_bytes,
        epoch_rows=epoch_rows,
        global_batch=global_batch,
    )
    splits = start_splits(ds, options)[1]
    siblings = Siblings(ds, options.layout.shards)
    for split in splits:
        split.join(siblings)
    return splits


def start_splits(
    ds: Dataset, options: SplitOptions, is_read_first: bool = True, **actor_options: Any
) -> tuple[Any, list[SplitIterator]]:
    """The coordinator's handle, and its splits."""
    _ray.check_dataset(ds)
    _ray.check_fit()
    for stream in _ray.streams_in(ds):
        stream.check()
    if balance_of(ds.context) > 1 and options.layout.shards > 1:
        if not options.equal:
            raise ValueError(
                "pack's balance has no effect under equal=False; leave out one of the two"
            )
        options = replace(options, interleave=True)
    # The caller owns the actor, so on the caller's node it adds no new way for the job to fail.
    actor_options |= _ray.on_this_node() | new_name()
    actor_options["enable_task_events"] = False  # Or Ray would keep a record of every request.
    actor = _CoordinatorActor.options(**actor_options, max_concurrency=4 * options.n + 1000)
    coordinator = actor.remote(ds, options)
    for stream in _ray.streams_in(ds):
        stream.warm_up()
    if is_read_first and _ray.seekable_stream(ds):
        coordinator.open_early.remote()
    options = replace(options, locality_hints=None)  # A pickled split need not grow with n.
    return coordinator, [SplitIterator(Link(coordinator, i, options)) for i in range(options.n)]


def start_shared_splits(
    ds: Dataset, options: SplitOptions, jobs: Sequence[str]
) -> tuple[list[SplitIterator], bool]:
    """Splits that last until all their Ray `jobs` have ended, and whether this process may end."""
    coordinator, splits = start_splits(ds, options, lifetime="detached")
    return splits, Link(coordinator, 0, options).call(Coordinator.serve_jobs, jobs)
