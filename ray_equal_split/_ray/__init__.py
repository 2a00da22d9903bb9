"""Every private Ray name that we use, and each difference between Ray versions.

Importing this package touches none of them. `fit` says what happens when one has gone.
"""

from typing import TYPE_CHECKING

from .._lazy import lazy_names
from .blocks import (
    Block,
    Reiterable,
    concat,
    is_on_this_node,
    iter_rows,
    nodes_of,
    order_hash,
    pick_rows,
    rebatch,
    resolve_batch_format,
    slice_rows,
    to_arrow,
    unwrap_finalized,
    without_pinning,
)
from .execution import Execution, allow_blocking_calls, check_fit, on_this_node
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
from .plans import (
    block_dependent_stage,
    check_dataset,
    copy_for_epoch,
    function_stage,
    input_files,
    is_for_splits,
    known_rows,
    materialized,
    private_copy,
    schema_of,
    seekable_stream,
    stored_blocks,
    streams_in,
    take_over_blocks,
)
from .tasks import (
    plain_task_options,
    tag_tasks,
    task_memory,
    task_number,
    task_option_names,
    task_tag,
)
from .train import configure_unsplit, dataset_of, end_with_workers, trainer_datasets

if TYPE_CHECKING:
    from .callbacks import ExecutionCallback
    from .operators import chunk_dataset, chunks_in, map_blocks, seek
    from .steering import Steering
    from .store import delete_key, list_keys, read_key, write_key

# These modules need private names as they are imported, so each loads on first use.
_LAZY = {
    "callbacks": ("ExecutionCallback",),
    "operators": ("chunk_dataset", "chunks_in", "map_blocks", "seek"),
    "steering": ("Steering",),
    "store": ("delete_key", "list_keys", "read_key", "write_key"),
}
__getattr__ = lazy_names(__name__, {n: f"_ray.{part}" for part in _LAZY for n in _LAZY[part]})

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
    "nodes_of",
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
