"""What `pack` will make of a Dataset, found by one pass over it."""

import pickle
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import Dataset

from .. import _ray
from ..corpus.chunk.stages import Ending
from ..corpus.stage import extend, is_corpus
from .arrow.packer import Packer
from .planning.steps import Estimate, Job, estimate_windows
from .stage import check_dataset, windows_in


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

    def measure(table: pa.Table, order: np.ndarray | None) -> list[pa.Table]:
        """One row for each window that `pack` would make of these rows."""
        return [pa.table({"sizes": list(map(pickle.dumps, packer.window_sizes(table, order)))})]

    def measure_blocks(blocks: Iterable[Any]) -> Iterator[pa.Table]:
        for table in windows_in(blocks, packer):
            yield from measure(table, None)

    if is_corpus(ds):
        measured = extend(ds, Ending("estimate", measure, {}, window), {})
    else:
        measured = _ray.map_blocks(ds, measure_blocks, {}, rows_per_task=window)
    rows = _ray.copy_for_epoch(measured, 0, ordered=True).iter_rows()
    return estimate_windows((pickle.loads(row["sizes"]) for row in rows), packer.options, job)
