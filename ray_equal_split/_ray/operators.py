"""Two operators that Ray Data lacks.

`BlockMap` runs a function from blocks to blocks, in tasks that get exact multiples of a row count,
and leaves the output blocks as they are. Ray's own stages need three operators for that, and copy
the data in each. `ChunkSource` feeds it the chunks of a seekable stream a few at a time, where
Ray's readers list all their tasks before the first one starts.

Unpickling a Dataset that has one of them imports this module, which tells the planner of both.
"""

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import pyarrow as pa
from ray import cloudpickle
from ray.data import DataContext, Dataset
from ray.data.block import BlockMetadata

from .._common.seekable import Seekable
from .fit import internals, replace_attribute
from .plans import OwnOperator, StreamOperator, bundle_of, streams_in

with internals():
    from ray.data._internal.compute import get_compute
    from ray.data._internal.execution.bundle_queue import ExactMultipleSize, RebundleQueue
    from ray.data._internal.execution.operators.input_data_buffer import InputDataBuffer
    from ray.data._internal.execution.operators.map_operator import MapOperator
    from ray.data._internal.execution.operators.map_transformer import (
        BlockMapTransformFn,
        MapTransformer,
    )
    from ray.data._internal.logical.interfaces import LogicalOperator, LogicalPlan, SourceOperator
    from ray.data._internal.logical.operators import MapBatches
    from ray.data._internal.planner.planner import Planner
    from ray.data._internal.stats import DatasetStats

    _OVERRIDDEN = InputDataBuffer._get_next_inner  # Under another name, ours would not be called.

_QUEUED_CHUNKS = 64  # Waiting for a task. A scheduling step starts at most this many.


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class BlockMap(MapBatches, OwnOperator):
    """A stage that maps blocks to blocks. It may know its output's schema and row count."""

    rows_per_task: int | None = None
    known_schema: pa.Schema | None = None
    known_rows: int | None = None

    def infer_schema(self) -> pa.Schema | None:
        return self.known_schema

    def infer_metadata(self) -> BlockMetadata:
        return BlockMetadata(self.known_rows, None, None, None)


@dataclasses.dataclass(frozen=True, repr=False, eq=False)
class ChunkSource(LogicalOperator, SourceOperator, StreamOperator):
    """The chunks of a seekable stream as a Dataset's source, from a block of chunk `first` on."""

    stream: Seekable = dataclasses.field(kw_only=True)
    first: int = 0
    block: int = 0
    most: int = sys.maxsize

    @property
    def num_outputs(self) -> int:
        return self.count(0)

    def count(self, epoch: int) -> int:
        return min(self.most, self.stream.count_chunks(epoch, self.first))

    def output_data(self) -> None:
        return None


class _ChunkFeed(InputDataBuffer):
    """Runs a `ChunkSource`. It plans a chunk only when the next stage is nearly ready for it."""

    def __init__(self, context: DataContext, chunks: Iterator[Any], count: int) -> None:
        super().__init__(context, input_data=[])
        self._chunks, self._count, self._fed = chunks, count, 0

    def num_outputs_total(self) -> int:
        return self._count

    def has_next(self) -> bool:
        (reader,) = self.output_dependencies
        started = reader.metrics.num_inputs_received
        wanted = self._count if reader.has_execution_finished() else 0
        self._fed = max(self._fed, wanted)  # After a `limit`, the rest is never made.
        return self._fed < min(self._count, started + min(_QUEUED_CHUNKS, 2 + started))

    def has_completed(self) -> bool:
        return self._fed == self._count

    def _get_next_inner(self) -> Any:
        self._fed += 1
        return bundle_of(pa.table({"chunk": [cloudpickle.dumps(next(self._chunks))]}))


@internals()
def _plan_chunk_source(op: ChunkSource, inputs: list[Any], context: DataContext) -> Any:
    op.stream.check()
    epoch = context._execution_idx
    return _ChunkFeed(context, op.stream.chunks(epoch, op.first, op.block), op.count(epoch))


@internals()
def _plan_block_map(op: Any, inputs: list[Any], context: DataContext) -> Any:
    function = op.fn
    step = BlockMapTransformFn(lambda blocks, _: function(blocks), disable_block_shaping=True)
    return MapOperator.create(
        MapTransformer([step]),
        inputs[0],
        context,
        name=op.name,
        compute_strategy=get_compute(op.compute),
        ref_bundler=op.rows_per_task and RebundleQueue(ExactMultipleSize(op.rows_per_task)),
        supports_fusion=False,  # A fused operator would bundle and cut blocks in Ray's way.
        # Its output is no larger than what it has in memory, so it need not wait to pass it on.
        ray_remote_args={"_generator_backpressure_num_objects": -1, **op.ray_remote_args},
    )


with internals():  # The first match wins, so ours go before `MapBatches`.
    _OURS = {BlockMap: _plan_block_map, ChunkSource: _plan_chunk_source}
    replace_attribute(Planner, "_DEFAULT_PLAN_FNS", _OURS | Planner._DEFAULT_PLAN_FNS)


def _checking_streams(split: Callable[..., Any]) -> Callable[..., Any]:
    """One of Ray's train-test splits, which a stream anywhere in the plan may now refuse.

    A subclass would not do, since each further stage returns a plain Dataset.
    """

    @functools.wraps(split)
    def checked(ds: Dataset, *args: Any, **options: Any) -> Any:
        for stream in streams_in(ds):
            stream.check_split(split.__name__, options)
        return split(ds, *args, **options)

    return checked


for _name in {"train_test_split", "streaming_train_test_split"} & set(dir(Dataset)):
    setattr(Dataset, _name, _checking_streams(getattr(Dataset, _name)))


@internals()
def map_blocks(
    ds: Dataset,
    function: Callable[[Iterable[Any]], Iterator[Any]],
    task_options: dict[str, Any],
    **fields: Any,
) -> Dataset:
    """`ds` followed by a `BlockMap` with these `fields`."""
    fn: Any = function
    plain = ds.map_batches(fn, batch_size=None, udf_modifying_row_count=True, **task_options)
    op: Any = plain._logical_plan.dag
    usual = {field.name: getattr(op, field.name) for field in dataclasses.fields(op) if field.init}
    return Dataset._from_parent(plain, LogicalPlan(BlockMap(**usual, **fields), plain.context))


@internals()
def chunk_dataset(stream: Seekable, context: DataContext) -> Dataset:
    """One row for each chunk. `chunks_in` reads them in the next stage's tasks."""
    plan = LogicalPlan(ChunkSource(stream=stream), context)
    return Dataset(plan, context, DatasetStats(metadata={}, parent=None))


def chunks_in(blocks: Iterable[pa.Table]) -> Iterator[Any]:
    return (cloudpickle.loads(chunk.as_py()) for block in blocks for chunk in block["chunk"])


@internals()
def seek(ds: Dataset, **fields: Any) -> Dataset:
    """A seekable `ds`, whose `ChunkSource` has these `fields` changed."""
    op: Any = ds._logical_plan.dag
    source = dataclasses.replace(op.input_dependencies[0], **fields)
    moved = dataclasses.replace(op, input_dependencies=[source], known_rows=None)
    return Dataset._from_parent(ds, LogicalPlan(moved, ds.context))


@internals()
def cut_after_first_chunk(ds: Dataset, epoch: int) -> tuple[Dataset, Dataset | None]:
    """A seekable `ds` as two that follow each other. There is no second if it has one chunk."""
    source: Any = ds._logical_plan.dag.input_dependencies[0]
    if source.count(epoch) < 2:
        return ds, None
    return seek(ds, most=1), seek(ds, first=source.first + 1, block=0)
