"""Every private Ray name that we use, and each difference between Ray versions."""

from .data import (
    Block,
    concat,
    hand_over,
    known_rows,
    materialized,
    private_copy,
    schema_of,
    stored_blocks,
)
from .execution import Execution, allow_blocking_calls, check_fit
from .fit import internals
from .notes import read_note, take_keys, write_note
from .tasks import tag_tasks, task_tag
from .train import configure_unsplit, dataset_of, end_with_workers, trainer_datasets

with internals():
    from ray.data._internal.execution.execution_callback import ExecutionCallback
    from ray.data.block import _apply_batch_format as resolve_batch_format
    from ray.data.iterator import _IterableFromIterator as Reiterable

__all__ = [
    "Block",
    "Execution",
    "ExecutionCallback",
    "Reiterable",
    "allow_blocking_calls",
    "check_fit",
    "concat",
    "configure_unsplit",
    "dataset_of",
    "end_with_workers",
    "hand_over",
    "known_rows",
    "materialized",
    "private_copy",
    "read_note",
    "resolve_batch_format",
    "schema_of",
    "stored_blocks",
    "tag_tasks",
    "take_keys",
    "task_tag",
    "trainer_datasets",
    "write_note",
]
