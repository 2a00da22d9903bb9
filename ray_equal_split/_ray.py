"""Every private Ray name that the splitter uses, and each difference between Ray versions."""

import contextlib
import copy
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import ray
from ray.data import DataContext, DataIterator, Dataset
from ray.data.block import BlockAccessor

OLDEST, NEWEST = "2.56.1", "2.61"


def _misfit(cause: object) -> RuntimeError:
    return RuntimeError(
        f"ray_equal_split does not fit the internals of Ray {ray.__version__} ({cause}); it is "
        f"tested with Ray {OLDEST} to {NEWEST}: install one of those, or a newer ray_equal_split"
    )


@contextlib.contextmanager
def _internals() -> Iterator[None]:
    """Turn a private name that has moved into an error that says so."""
    try:
        yield
    except (AttributeError, ImportError) as error:
        trace: Any = error.__traceback__
        while trace.tb_next:
            trace = trace.tb_next
        if trace.tb_frame.f_globals is not globals():
            raise  # It came from deeper down, such as the user's datasource.
        raise _misfit(error) from error


with _internals():
    from ray.data._internal.delegating_block_builder import DelegatingBlockBuilder
    from ray.data._internal.execution.interfaces.ref_bundle import BlockEntry, RefBundle
    from ray.data._internal.logical.interfaces import LogicalPlan, SourceOperator
    from ray.data._internal.logical.operators import InputData
    from ray.data._internal.pandas_block import PandasBlockSchema
    from ray.data._internal.stats import DatasetStats
    from ray.data.block import _apply_batch_format as resolve_batch_format
    from ray.data.dataset import MaterializedDataset, Schema
    from ray.data.iterator import _IterableFromIterator as Reiterable
    from ray.experimental import internal_kv

__all__ = ["Reiterable", "resolve_batch_format"]


@_internals()
def check_fit() -> None:
    """Fail in the caller's process, at once, on a Ray that could not run an epoch."""
    _ = Dataset._create_executor, DataIterator._iter_batches, DataContext._set_current
    _bundle_iterator()


def _bundle_iterator() -> Callable[[Dataset, Any], Any]:
    """Starts an executor and returns before its first bundle, so start-up can be cancelled."""
    if hasattr(Dataset, "_build_bundle_iterator"):
        return Dataset._build_bundle_iterator
    from ray.data._internal.execution import legacy_compat as old  # type: ignore[attr-defined]

    return lambda ds, executor: old.execute_to_legacy_bundle_iterator(executor, ds._plan)  # type: ignore[attr-defined]


# Datasets and blocks


@dataclass(frozen=True)
class Block:
    """What the coordinator knows of a block. The data stays in the object store."""

    ref: Any
    rows: int
    nbytes: int
    node: str | None = None


def _blocks(bundle: Any) -> list[Block]:
    return [
        Block(entry.ref, entry.metadata.num_rows, entry.metadata.size_bytes)
        for entry in bundle.blocks
        if entry.metadata.num_rows != 0
    ]


@_internals()
def private_copy(ds: Dataset) -> Dataset:
    """A copy with its own plan and context."""
    return Dataset.copy(ds, _deep_copy=True)


@_internals()
def stored_blocks(ds: Dataset) -> list[Block] | None:
    """The blocks of a dataset that needs no executor, such as a materialized one."""
    source = ds._logical_plan.dag
    bundles = source.output_data() if isinstance(source, SourceOperator) else None
    return None if bundles is None else [block for b in bundles for block in _blocks(b)]


@_internals()
def known_rows(ds: Dataset) -> int | None:
    """The row count that the plan implies. `_meta_count` may be an earlier run's instead."""
    if ds.context.max_errored_blocks != 0 and stored_blocks(ds) is None:
        return None
    return ds._logical_plan.dag.infer_metadata().num_rows


def schema_of(base: Any, context: DataContext, flag: str | None) -> Schema:
    """The public form of a block schema, with the boolean column `flag` added."""
    if flag and isinstance(base, PandasBlockSchema):
        import numpy as np

        base = PandasBlockSchema((*base.names, flag), (*base.types, np.dtype(bool)))
    elif flag:
        import pyarrow as pa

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


@_internals()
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


# Running a dataset


class Execution:
    """One run of a dataset. `pull` blocks; `stop` may come from another thread at any time."""

    _planning = threading.Lock()  # Planners read the process's global context, and runs overlap.

    def __init__(self, ds: Dataset, epoch: int, ordered: bool) -> None:
        self.schema: Any = None
        self._ds, self._epoch, self._ordered = ds, epoch, ordered
        self._executor: Any = None
        self._bundles: Any = None
        self._stopped = self._pulling = False
        self._lock = threading.Lock()
        self._on_freed: dict[bytes, Callable[[bytes], None]] = {}
        self._billed: deque[tuple[int, bytes, int]] = deque()  # (end row, block id, bytes)
        self._rows = self._billed_bytes = 0

    @_internals()
    def start(self) -> None:
        with self._lock:
            if self._stopped:
                return
            with self._planning:
                ds = private_copy(self._ds)
                ds.context._execution_idx = self._epoch  # Per-epoch shuffles are seeded by it.
                ds.context.execution_options.preserve_order |= self._ordered
                DataContext._set_current(ds.context)
                executor = ds._create_executor()
                self._bundles = _bundle_iterator()(ds, executor)
            self._executor = executor
            executor.set_external_consumer_bytes(0)
            if hasattr(executor, "_no_progress_guard"):
                self._excuse_pauses(executor._no_progress_guard)
            if hasattr(executor, "_block_ref_counter"):
                self._watch_bills(executor._block_ref_counter)

    def _excuse_pauses(self, guard: Any) -> None:
        """Let Ray's no-progress limit count only the time in which someone waits for a block."""
        check, clock = guard.check, guard._clock

        def check_while_pulling() -> None:
            if self._pulling:
                check()
            else:
                guard._last_progress_time = clock()

        guard.check = check_while_pulling

    def _watch_bills(self, counter: Any) -> None:
        """Keep the callback by which Ray takes each block off its producer's memory budget."""
        register, on_freed = counter._add_callback_fn, self._on_freed

        def remember(ref: Any, callback: Callable[[bytes], None]) -> bool:
            def forget(block_id: bytes) -> None:
                on_freed.pop(block_id, None)
                callback(block_id)

            on_freed[ref.binary()] = forget
            return register(ref, forget)

        counter._add_callback_fn = remember

    @_internals()
    def pull(self, enough: Callable[[int, int], bool], passed: float) -> tuple[list[Block], bool]:
        """Wait for a block, then take ready ones until `enough`. Also says if the stream ended.

        The fastest consumer has passed the first `passed` rows. Only laggards hold those, so they
        stop counting against the pipeline's memory budget, or a laggard would slow its peers.
        """
        if self._stopped:
            return [], True
        while self._billed and self._billed[0][0] <= passed:
            _, block_id, nbytes = self._billed.popleft()
            self._billed_bytes -= nbytes
            if forget := self._on_freed.get(block_id):
                forget(block_id)
        self._executor.set_external_consumer_bytes(self._billed_bytes)

        output = self._executor._output_node[1]
        blocks: list[Block] = []
        before = self._billed_bytes
        self._pulling = True
        try:
            while not blocks or (
                output._exception is None
                and (len(output.output_queue) or output._finished)
                and not enough(len(blocks), self._billed_bytes - before)
            ):
                bundle = self._bundles.get_next()
                for block in _blocks(bundle):
                    self.schema = bundle.schema
                    self._rows += block.rows
                    self._billed.append((self._rows, block.ref.binary(), block.nbytes))
                    self._billed_bytes += block.nbytes
                    blocks.append(block)
        except StopIteration:
            return blocks, True
        finally:
            self._pulling = False
        self._executor.set_external_consumer_bytes(self._billed_bytes)
        return blocks, False

    def has_run(self) -> bool:
        """Whether all the work is done, although blocks may still wait to be pulled."""
        return self._executor is not None and not self._executor.is_alive()

    def _operators(self) -> list[Any]:
        return [] if self._executor is None or self.has_run() else list(self._executor._topology)

    @_internals()
    def holds_processors(self) -> bool:
        """Whether it has actors, or tasks that may be waiting for room to put their output."""
        usages = [op.current_logical_usage() for op in self._operators()]
        return any(usage.cpu or usage.gpu for usage in usages)

    @_internals()
    def lacks_processors(self) -> bool:
        """Whether an operator with work left and no running actor finds no room in the cluster."""
        free = ray.available_resources()
        needs = [
            op.min_scheduling_resources()
            for op in self._operators()
            if not op.has_completed()
            and not any(pool.num_running_actors() for pool in op.get_autoscaling_actor_pools())
        ]
        return any(n.cpu > free.get("CPU", 0) or n.gpu > free.get("GPU", 0) for n in needs)

    @_internals()
    def stats(self) -> str:
        return self._executor.get_stats().to_summary().to_string() if self._executor else ""

    @_internals()
    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._executor:
                self._executor.shutdown(force=True)


def allow_blocking_calls() -> None:
    """Ray warns of any `ray.get` in an async actor. Executors make theirs off the event loop."""
    ray._private.worker.blocking_get_inside_async_warned = True


def read_note(key: bytes) -> bytes | None:
    """A value that every process of the cluster can see."""
    return internal_kv._internal_kv_get(key)


def write_note(key: bytes, value: bytes) -> None:
    internal_kv._internal_kv_put(key, value, overwrite=True)


# Ray Train


@_internals()
def configure_unsplit(config: Any, configure: Any, *args: Any, **kwargs: Any) -> Any:
    """Ray's own `configure` with nothing to split: each dataset gets its execution options."""
    config = copy.copy(config)
    config._datasets_to_split = []
    return configure(config, *args, **kwargs)


@_internals()
def dataset_of(iterator: Any) -> Dataset:
    return iterator._base_dataset


def trainer_datasets() -> list[str] | None:
    """All of the trainer's dataset names. Its manager calls `configure` with one at a time."""
    worker = ray._private.worker.global_worker
    manager = worker.actors.get(worker.actor_id) if worker.connected else None
    if type(manager).__name__ != "DatasetManager":
        return None
    return list(getattr(manager, "_datasets", ())) or None
