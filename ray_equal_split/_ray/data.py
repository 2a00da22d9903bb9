"""Datasets and blocks."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import DataContext, Dataset
from ray.data.block import BlockAccessor

from .fit import internals

with internals():
    from ray.data._internal.delegating_block_builder import DelegatingBlockBuilder
    from ray.data._internal.execution.interfaces.ref_bundle import BlockEntry, RefBundle
    from ray.data._internal.logical.interfaces import LogicalPlan, SourceOperator
    from ray.data._internal.logical.operators import InputData
    from ray.data._internal.pandas_block import PandasBlockSchema
    from ray.data._internal.stats import DatasetStats
    from ray.data.dataset import MaterializedDataset, Schema


@dataclass(frozen=True)
class Block:
    """What the coordinator knows of a block. The data stays in the object store."""

    ref: Any
    rows: int
    nbytes: int
    node: str | None = None


def blocks_in(bundle: Any) -> list[Block]:
    return [
        Block(entry.ref, entry.metadata.num_rows, entry.metadata.size_bytes)
        for entry in bundle.blocks
        if entry.metadata.num_rows != 0
    ]


@internals()
def private_copy(ds: Dataset) -> Dataset:
    """A copy with its own plan and context."""
    return Dataset.copy(ds, _deep_copy=True)


@internals()
def stored_blocks(ds: Dataset) -> list[Block] | None:
    """The blocks of a dataset that needs no executor, such as a materialized one."""
    source = ds._logical_plan.dag
    bundles = source.output_data() if isinstance(source, SourceOperator) else None
    return None if bundles is None else [block for b in bundles for block in blocks_in(b)]


@internals()
def known_rows(ds: Dataset) -> int | None:
    """The row count that the plan implies. `_meta_count` may be an earlier run's instead."""
    if ds.context.max_errored_blocks != 0 and stored_blocks(ds) is None:
        return None
    return ds._logical_plan.dag.infer_metadata().num_rows


def schema_of(base: Any, context: DataContext, flag: str | None) -> Schema:
    """The public form of a block schema, with the boolean column `flag` added."""
    if flag and isinstance(base, PandasBlockSchema):
        base = PandasBlockSchema((*base.names, flag), (*base.types, np.dtype(bool)))
    elif flag:
        base = base.append(pa.field(flag, pa.bool_()))
    return Schema(base, data_context=context)


def concat(blocks: list[Any]) -> Any:
    """One block of the rows of `blocks`, in order, whatever their kinds and schemas."""
    if len(blocks) == 1:
        return blocks[0]
    if len({type(block) for block in blocks}) > 1:
        blocks = [BlockAccessor.for_block(block).to_arrow() for block in blocks]
    builder = DelegatingBlockBuilder()
    for block in blocks:
        builder.add_block(block)
    return builder.build()


@internals()
def materialized(blocks: Iterable[Any], context: DataContext) -> MaterializedDataset:
    """A dataset that this process owns, so that it outlives the coordinator."""
    bundles = []
    for block in blocks:
        accessor = BlockAccessor.for_block(block)
        ref: Any = ray.put(block)
        entry = BlockEntry(ref, accessor.get_metadata())
        bundles.append(RefBundle((entry,), owns_blocks=False, schema=accessor.schema()))
    plan = LogicalPlan(InputData(input_data=bundles), context)
    return MaterializedDataset(plan, context, DatasetStats(metadata={}, parent=None))


def hand_over(finalized: Any) -> Any:
    """The batch in a `_finalize_fn` result. Newer Rays add a hook for the caller's thread."""
    if not hasattr(finalized, "on_consume"):
        return finalized
    if finalized.on_consume:
        finalized.on_consume()
    return finalized.data
