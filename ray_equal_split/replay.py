"""Finds the source rows behind the steps of a job, from its state."""

from collections.abc import Mapping
from dataclasses import asdict
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from ray.data import Dataset

from ._common.arrow import is_list
from ._common.checks import whole_number
from ._common.names import PROVENANCE
from .split.consumer.start import streaming_split
from .split.resume.state import State

_REPEAT = "__repeat"


def source_rows(
    ds: Dataset, state: Mapping[str, Any], *, batch_size: int | None = None, steps: int = 1
) -> pa.Table:
    """The source rows of the `steps` batches that each shard took after `state`.

    It has a row for each sequence, with the columns `step` (from 0), `shard`, `source`,
    `source_file`, `source_row` and `repeat`, which is true on padding. Steps go on into the next
    epoch if they have to.

    Args:
        ds: The job's dataset, from `read_corpus(..., provenance=True)`. The job itself need not
            have had `provenance`.
        state: From `state_dict()`. It holds the job's world size and splitting options.
        batch_size: The rows that one shard takes in a step, if there is no `global_batch`.
        steps: How many to list.
    """
    whole_number("steps", steps)
    layout = State.from_dict(state).position.layout
    size = layout.share(1) if layout.global_batch else whole_number("batch_size", batch_size)
    options: dict[str, Any] = asdict(layout) | {"padding_column": _REPEAT if layout.pads else None}
    splits = streaming_split(ds, options.pop("shards"), deterministic=True, **options)
    tables: list[pa.Table] = []
    try:
        for split in splits:
            split.load_state_dict(state)
        for _ in range(steps + 1):  # Epochs. The state's own may have no step left.
            loops = [s.iter_batches(batch_size=size, batch_format="pyarrow") for s in splits]
            for batches in islice(zip(*loops, strict=True), steps - len(tables)):
                step = (_sources(batch, len(tables), shard) for shard, batch in enumerate(batches))
                tables.append(pa.concat_tables(step))
            if len(tables) == steps:
                return pa.concat_tables(tables)
        raise ValueError(f"{steps + 1} epochs of the dataset have only {len(tables)} steps")
    finally:
        for split in splits:
            split.close()


def _sources(batch: pa.Table, step: int, shard: int) -> pa.Table:
    if not set(PROVENANCE) <= set(batch.column_names):
        raise ValueError(
            f"the dataset lacks the columns {PROVENANCE}; pass provenance=True to read_corpus"
        )
    columns = {name: batch[name].combine_chunks() for name in PROVENANCE}
    repeats = batch[_REPEAT] if _REPEAT in batch.column_names else pa.repeat(False, len(batch))
    if is_list(columns["source"].type):  # Packs.
        repeats = repeats.take(pc.list_parent_indices(columns["source"]))
        columns = {name: column.flatten() for name, column in columns.items()}
    place = {"step": pa.repeat(step, len(repeats)), "shard": pa.repeat(shard, len(repeats))}
    return pa.table(place | columns | {"repeat": repeats})
