"""Finds the source rows behind the steps of a job, from its state."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from ray.data import Dataset

from ._common.arrow import is_list
from ._common.checks import whole_number
from ._common.names import PROVENANCE
from .split.consumer.iterator import SplitIterator
from .split.consumer.start import streaming_split
from .split.consumer.stepping import StepReader
from .split.dealing.layout import Layout
from .split.phases import Phases, checked_phases
from .split.resume.state import State

_REPEAT = "__repeat"


def source_rows(
    ds: Dataset,
    state: Mapping[str, Any] | None = None,
    *,
    batch_size: int | None = None,
    steps: int = 1,
    global_batch: int | None = None,
    phases: Mapping[Any, Mapping[str, Any]] | None = None,
) -> pa.Table:
    """The source rows of the `steps` batches that each shard took after `state`.

    It has a row for each sequence, with the columns `step` (from 0), `shard`, `source`,
    `source_file`, `source_row` and `repeat`, which is true on padding. Steps go on into the next
    epoch if they have to.

    Args:
        ds: The job's dataset, from `read_corpus(..., provenance=True)`. The job itself need not
            have had `provenance`.
        state: From `state_dict()`. It holds the job's world size and splitting options. `None` is
            the start of training, as one shard sees it.
        batch_size: The rows that one shard takes in a step, if there is no `global_batch`.
        steps: How many to list.
        global_batch: The job's, if there is no `state` to say it.
        phases: The job's `steps.phases`, for those that had not begun when `state` was taken.
    """
    whole_number("steps", steps)
    plan = checked_phases({} if phases is None else phases)
    size = global_batch or plan.get(0, {}).get("global_batch") or batch_size
    if state is None and size is None:
        raise TypeError("without a state, source_rows needs the job's global_batch=")
    start = Layout(1, remainder="pad", interleave=True, global_batch=size)
    layout = start if state is None else State.from_dict(state).position.layout
    if plan and not layout.global_batch:
        raise ValueError("phases need a job with a global_batch, and this state has none")
    size = None if layout.global_batch else whole_number("batch_size", batch_size)
    options: dict[str, Any] = asdict(layout) | {"padding_column": _REPEAT if layout.pads else None}
    splits = streaming_split(ds, options.pop("shards"), deterministic=True, **options)
    try:
        shards = [
            _batches(split, state or {}, size, steps) if size else _steps(split, state, plan)
            for split in splits
        ]
        tables = [
            pa.concat_tables(_sources(batch, step, shard) for shard, batch in enumerate(batches))
            for step, batches in enumerate(islice(zip(*shards, strict=True), steps))
        ]
    finally:
        for split in splits:
            split.close()
    if len(tables) < steps:
        raise ValueError(f"the dataset ends after only {len(tables)} of these {steps} steps")
    return pa.concat_tables(tables)


def _steps(split: SplitIterator, state: Any, phases: Phases) -> Iterator[pa.Table]:
    reader = StepReader(split, None, lambda tables: ((t, len(t)) for t in tables), phases=phases)
    if state is not None:
        reader.load_state_dict(state, remix=False)
    return (step.item for step in reader)


def _batches(split: SplitIterator, state: Any, size: int, steps: int) -> Iterator[pa.Table]:
    split.load_state_dict(state)
    epochs = range(steps + 1)  # The state's own may have no step left.
    return (b for _ in epochs for b in split.iter_batches(batch_size=size, batch_format="pyarrow"))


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
