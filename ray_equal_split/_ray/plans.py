"""Reads what a Dataset's logical plan says without running it, such as its row count and files."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import DataContext, Dataset
from ray.data.block import BlockAccessor
from ray.data.dataset import MaterializedDataset, Schema
from ray.data.datasource import FileBasedDatasource

from .._common.seekable import Seekable
from .blocks import Block, blocks_in
from .fit import advice, internals, newer_attribute, replace_attribute

_FOR_SPLITS = "ray_equal_split.for_splits"


class OwnOperator:
    """Marks our operators in a plan, so that they can be found without importing `operators`."""


class StreamOperator(OwnOperator):
    """Marks the operator that stands for a seekable `stream`."""

    stream: Seekable


def check_dataset(ds: object) -> None:
    if not isinstance(ds, Dataset):
        raise TypeError(f"expected a ray.data.Dataset, not a {type(ds).__name__}")


@internals()
def private_copy(ds: Dataset) -> Dataset:
    """A copy with its own plan and context."""
    return Dataset.copy(ds, _deep_copy=True)


def copy_for_epoch(ds: Dataset, epoch: int, ordered: bool) -> Dataset:
    """A private copy whose next run has the per-epoch shuffles of `epoch`."""
    ds = private_copy(ds)
    replace_attribute(ds.context, "_execution_idx", epoch)
    ds.context.execution_options.preserve_order |= ordered
    return ds


def mark_for_splits(context: DataContext, is_partial: bool) -> None:
    context.set_config(_FOR_SPLITS, "some chunks" if is_partial else "an epoch")


@internals()
def is_partial(executor: Any) -> bool:
    """Whether another executor makes the rest of this one's epoch."""
    return executor._data_context.get_config(_FOR_SPLITS) == "some chunks"


def is_for_splits(context: DataContext) -> bool:
    """Whether a coordinator runs the pipeline that has this context."""
    return bool(context.get_config(_FOR_SPLITS))


@internals()
def stored_blocks(ds: Dataset) -> list[Block] | None:
    """The blocks of a dataset that needs no executor, such as a materialized one."""
    if (bundles := _bundles_of(ds._logical_plan.dag)) is None:
        return None
    return [b for each in bundles for b in blocks_in(each) if b.rows != 0]


@internals()
def _bundles_of(op: Any) -> Any:
    from ray.data._internal.logical.interfaces import SourceOperator

    return op.output_data() if isinstance(op, SourceOperator) else None


@internals()
def streams_in(ds: Dataset) -> list[Seekable]:
    ops = ds._logical_plan.dag.post_order_iter()
    return [op.stream for op in ops if isinstance(op, StreamOperator)]


@internals()
def seekable_stream(ds: Dataset) -> Seekable | None:
    """The stream that `ds` is, if no other stage follows it."""
    inputs = ds._logical_plan.dag.input_dependencies
    return inputs[0].stream if inputs and isinstance(inputs[0], StreamOperator) else None


@advice("the warning about lost nodes")
def function_stage(ds: Dataset) -> str | None:
    """The name of a stage that runs a function of the user's."""
    from ray.data._internal.logical.operators import AbstractUDFMap

    stages = (op for op in ds._logical_plan.dag.post_order_iter() if isinstance(op, AbstractUDFMap))
    return next((op.name for op in stages if op.fn and not isinstance(op, OwnOperator)), None)


@internals()
def known_rows(ds: Dataset) -> int | None:
    """The row count that the plan implies. `_meta_count` may be an earlier run's instead."""
    if ds.context.max_errored_blocks != 0 and stored_blocks(ds) is None:
        return None
    return ds._logical_plan.dag.infer_metadata().num_rows


@advice("naming the stage behind a refused resume")
def block_dependent_stage(ds: Dataset) -> str | None:
    """The name of a stage whose order of rows depends on how its input is cut into blocks."""
    from ray.data._internal.logical import operators

    for op in ds._logical_plan.dag.post_order_iter():
        if isinstance(op, operators.RandomShuffle):
            return "random_shuffle"
        if isinstance(op, operators.RandomizeBlocks):
            return "randomize_block_order"
        if isinstance(op, operators.Mix):
            return "mix"
        if isinstance(op, operators.Repartition) and op.shuffle:
            return "repartition(shuffle=True)"
    return None


@internals()
def input_files(ds: Dataset) -> list[tuple[Any, str]]:
    """The file system and path of each file that Ray's readers will read, before any shuffle."""
    from ray.data._internal.datasource.parquet_datasource import ParquetDatasource
    from ray.data._internal.logical import operators

    files: list[tuple[Any, str]] = []
    for op in ds._logical_plan.dag.post_order_iter():
        reader: Any = op.datasource if isinstance(op, operators.Read) else None
        if isinstance(reader, ParquetDatasource):
            files += ((reader._filesystem, path) for path in reader._pq_paths)
        elif isinstance(reader, FileBasedDatasource):
            files += ((reader._filesystem, path) for path in reader._paths())
        elif isinstance(op, operators.ListFiles) and op.filesystem is not None:
            files += ((op.filesystem, path) for path in _listed(op))
    return files


@internals()
def _listed(op: Any) -> Iterable[str]:
    from ray.data._internal.execution.interfaces.task_context import TaskContext
    from ray.data._internal.planner import plan_list_files_op as listing

    # An indexer that splits files would read each footer. Only the names are wanted here.
    whole_files = newer_attribute(op.file_indexer, "as_whole_file_indexer")
    roots = pa.table({listing.PATH_COLUMN_NAME: op.paths})
    blocks = listing.list_files_for_each_block(
        [roots],
        TaskContext(0, op.name),
        indexer=(whole_files and whole_files()) or op.file_indexer,
        filesystem=op.filesystem,
        file_extensions=op.file_extensions,
        partition_filter=op.partition_filter,
        preserve_order=True,
    )
    return dict.fromkeys(p for b in blocks for p in b[listing.PATH_COLUMN_NAME].to_pylist())


def schema_of(base: Any, context: DataContext, flag: str | None) -> Schema:
    """The public form of a block schema, with the boolean column `flag` added."""
    if flag and isinstance(base, pa.Schema):
        base = base.append(pa.field(flag, pa.bool_()))
    elif flag:  # Ray's own schema, of a pandas block.
        base = type(base)((*base.names, flag), (*base.types, np.dtype(bool)))
    return Schema(base, data_context=context)


@internals()
def bundle_of(block: Any) -> Any:
    """Put a block into the object store."""
    from ray.data._internal.execution.interfaces.ref_bundle import BlockEntry, RefBundle

    accessor = BlockAccessor.for_block(block)
    ref: Any = ray.put(block)
    entry = BlockEntry(ref, accessor.get_metadata())
    return RefBundle((entry,), owns_blocks=False, schema=accessor.schema())


@internals()
def materialized(blocks: Iterable[Any], context: DataContext) -> MaterializedDataset:
    """A dataset that this process owns, so that it outlives the coordinator."""
    from ray.data._internal.logical.interfaces import LogicalPlan
    from ray.data._internal.logical.operators import InputData
    from ray.data._internal.stats import DatasetStats

    source = InputData(input_data=list(map(bundle_of, blocks)))
    stats = DatasetStats(metadata={}, parent=None)
    return MaterializedDataset(LogicalPlan(source, context), context, stats)


@internals()
def take_over_blocks(ds: Dataset, most_bytes: int) -> bool:
    """Copy the blocks that `ds` starts from, to outlive their owner. False if too many."""
    inputs = list(filter(None, map(_bundles_of, ds._logical_plan.dag.post_order_iter())))
    if sum(bundle.size_bytes() for bundles in inputs for bundle in bundles) > most_bytes:
        return False
    for bundles in inputs:
        bundles[:] = [bundle_of(ray.get(ref)) for bundle in bundles for ref in bundle.block_refs]
    return True
