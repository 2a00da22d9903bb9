"""What `pack` will make of a Dataset, found by one pass over it."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import Dataset

from .. import _ray
from .._common.arrow import values_of, whole
from ..corpus.chunk.steps import Ending
from ..corpus.stage import extend, is_corpus
from .arrow.packer import Packer
from .arrow.sizes import sizes_from, sizes_table
from .planning.steps import Estimate, Job, estimate_windows
from .stage import check_dataset


def estimate(
    ds: Dataset,
    max_length: int,
    *,
    global_batch: int | None = None,
    world_size: int = 1,
    batch_size: int = 1,
    grad_accum: int = 1,
    remainder: str = "drop",
    **options: Any,
) -> Estimate:
    """Count what `pack(ds, max_length, **options)` will give. This runs `ds` once.

    On an ordered stream the count is exact. `steps_per_epoch` is for a split with this
    `global_batch`, or else with `multiple_of=batch_size * grad_accum` and this `remainder`.

    >>> import ray
    >>> ds = ray.data.from_items([{"input_ids": [7] * 4}] * 100)
    >>> estimate(ds, 8, world_size=4, batch_size=2).steps_per_epoch
    6
    """
    job = Job(world_size, batch_size, grad_accum, remainder, global_batch)
    packer = Packer(max_length, **options)
    check_dataset(ds, packer)
    window = packer.options.window

    def measure(table: pa.Table) -> pa.Table:
        return sizes_table(packer.sizes(table))

    def measure_chunk(table: pa.Table, order: np.ndarray | None) -> list[pa.Table]:
        """One row for each window, since windows start anew in each chunk."""
        sizes = measure(table) if order is None else measure(table).take(order)
        edges = np.r_[0 : len(sizes) : window, len(sizes)]
        return [
            pa.table(
                {
                    n: pa.LargeListArray.from_arrays(edges, whole(sizes[n]))
                    for n in sizes.column_names
                }
            )
        ]

    if is_corpus(ds):
        chunks = extend(ds, Ending("estimate", measure_chunk, {}, window), {})
        rows: Iterable[Any] = _ray.copy_for_epoch(chunks, 0, ordered=True).iter_batches(
            batch_size=1, batch_format="pyarrow"
        )
        windows: Iterable[pa.Table] = (
            pa.table({n: values_of(row[n]) for n in row.column_names}) for row in rows
        )
    else:
        measured = _ray.copy_for_epoch(ds, 0, ordered=True).map_batches(
            measure, batch_size=None, batch_format="pyarrow"
        )
        windows = measured.iter_batches(batch_size=window, batch_format="pyarrow")
    return estimate_windows(map(sizes_from, windows), packer.options, job)
