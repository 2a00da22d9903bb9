"""What `pack` will make of a Dataset, found by one pass over it."""

from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import Dataset

from .. import _ray, corpus
from .._arrow import lengths_of
from .arrow import Packer
from .planning import Estimate, Job, estimate_windows
from .stage import check_dataset


def estimate(
    ds: Dataset,
    max_length: int,
    *,
    world_size: int = 1,
    batch_size: int = 1,
    grad_accum: int = 1,
    remainder: str = "drop",
    **options: Any,
) -> Estimate:
    """Count what `pack(ds, max_length, **options)` will give. This runs `ds` once.

    On an ordered stream the count is exact: `streaming_split(packs, world_size, deterministic=True,
    multiple_of=batch_size * grad_accum, remainder=remainder)` gives `steps_per_epoch` steps.

    >>> import ray
    >>> ds = ray.data.from_items([{"input_ids": [7] * 4}] * 100)
    >>> estimate(ds, 8, world_size=4, batch_size=2).steps_per_epoch
    6
    """
    job = Job(world_size, batch_size, grad_accum, remainder)
    packer = Packer(max_length, **options)
    check_dataset(ds, packer)
    window = packer.options.window

    def measure(table: pa.Table) -> pa.Table:
        tokens = packer.prepare(table)[packer.options.column]
        return pa.table({"length": lengths_of(tokens)})

    def measure_chunk(table: pa.Table, order: np.ndarray | None) -> list[pa.Table]:
        """One row for each window, since windows start anew in each chunk."""
        lengths = measure(table)["length"].to_numpy()
        edges = np.r_[0 : len(lengths) : min(window, len(lengths)), len(lengths)]
        ordered = lengths if order is None else lengths[order]
        return [pa.table({"length": pa.LargeListArray.from_arrays(edges, ordered)})]

    if corpus.is_corpus(ds):
        chunks = corpus.extend(ds, corpus.Ending("estimate", measure_chunk, {}), {})
        batches = _ray.copy_for_epoch(chunks, 0, ordered=True).iter_batches(batch_size=1)
        windows = (batch["length"][0] for batch in batches)
    else:
        lengths = _ray.copy_for_epoch(ds, 0, ordered=True).map_batches(
            measure, batch_size=None, batch_format="pyarrow"
        )
        windows = (batch["length"] for batch in lengths.iter_batches(batch_size=window))
    return estimate_windows(windows, packer.options, job)
