"""Every private Ray name that we use, and each difference between Ray versions."""

from .blocks import (
    Block,
    concat,
    is_on_this_node,
    iter_rows,
    order_hash,
    pick_rows,
    rebatch,
    slice_rows,
    to_arrow,
    unwrap_finalized,
    without_pinning,
)
from .data import (
    block_dependent_stage,
    check_dataset,
    copy_for_epoch,
    input_files,
    is_for_splits,
    known_rows,
    materialized,
    private_copy,
    schema_of,
    stored_blocks,
    take_over_blocks,
)
from .execution import Execution, allow_blocking_calls, check_fit, on_this_node
from .fit import internals
from .monitoring import (
    connection,
    dataset_name_of,
    find_cluster,
    is_driver,
    live_jobs,
    lost_nodes,
    report_iteration,
    started_the_cluster,
)
from .operators import (
    chunk_dataset,
    chunks_in,
    function_stage,
    map_blocks,
    seek,
    seekable_stream,
    streams_in,
)
from .steering import Steering
from .store import delete_key, list_keys, read_key, write_key
from .tasks import (
    plain_task_options,
    tag_tasks,
    task_memory,
    task_number,
    task_option_names,
    task_tag,
)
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
    "Steering",
    "allow_blocking_calls",
    "block_dependent_stage",
    "check_dataset",
    "check_fit",
    "chunk_dataset",
    "chunks_in",
    "concat",
    "configure_unsplit",
    "connection",
    "copy_for_epoch",
    "dataset_name_of",
    "dataset_of",
    "delete_key",
    "end_with_workers",
    "find_cluster",
    "function_stage",
    "input_files",
    "is_driver",
    "is_for_splits",
    "is_on_this_node",
    "iter_rows",
    "known_rows",
    "list_keys",
    "live_jobs",
    "lost_nodes",
    "map_blocks",
    "materialized",
    "on_this_node",
    "order_hash",
    "pick_rows",
    "plain_task_options",
    "private_copy",
    "read_key",
    "rebatch",
    "report_iteration",
    "resolve_batch_format",
    "schema_of",
    "seek",
    "seekable_stream",
    "slice_rows",
    "started_the_cluster",
    "stored_blocks",
    "streams_in",
    "tag_tasks",
    "take_over_blocks",
    "task_memory",
    "task_number",
    "task_option_names",
    "task_tag",
    "to_arrow",
    "trainer_datasets",
    "unwrap_finalized",
    "without_pinning",
    "write_key",
]
