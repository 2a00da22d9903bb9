"""Runs one epoch of a Dataset inside the coordinator, and pulls its blocks one by one."""

import threading
import time
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import ray
from ray.data import DataContext, DataIterator, Dataset

from .blocks import Block, blocks_in
from .fit import advice, internals, newer_attribute, replace_attribute
from .plans import copy_for_epoch, mark_for_splits
from .tasks import cancel_tasks

if TYPE_CHECKING:
    from .steering import Steering

_KEPT_STATS = 5000
_GRACE_S = 1  # A kill costs the worker, and a new one takes seconds to import what it needs.
_FIRST_LOOKS_S = 0.01


@internals()
def check_fit() -> None:
    """Fail in the caller's process, at once, on a Ray that could not run an epoch."""
    _ = Dataset._create_executor, DataIterator._iter_batches, DataContext._set_current
    _bundle_iterator()


def on_this_node() -> dict[str, Any]:
    """Options that hold an actor to the caller's node. Soft affinity does not, if it has no CPU."""
    return {"label_selector": {"ray.io/node-id": ray.get_runtime_context().get_node_id()}}


@advice("silencing Ray's warning about blocking calls")
def allow_blocking_calls() -> None:
    """Silence Ray's warning about `ray.get` in an async actor. Ours all run in other threads."""
    from ray._private import worker

    replace_attribute(worker, "blocking_get_inside_async_warned", True)


@advice("refilling free CPUs sooner")
def look_at_tasks_often() -> None:
    """Ray's executor waits 0.1 s for *all* its tasks, while the CPUs of those that end stand idle.

    A much shorter wait costs more in turns of its loop than it gains. This holds in the
    coordinator's process alone, which runs none of the user's other datasets.
    """
    from ray.data._internal.execution import streaming_executor_state as state

    replace_attribute(state, "WAIT_FOR_TASK_COMPLETION_TIMEOUT_S", 0.025)


@advice("winding pipelines down and making room for others")
def _steering_for(executor: Any) -> "Steering":
    from .steering import Steering

    return Steering(executor)


@internals()
def _bundle_iterator() -> Callable[[Dataset, Any], Any]:
    """Ray's function that starts an executor.

    It returns before the first block is made, so that a start-up can be cancelled.
    """
    if build := newer_attribute(Dataset, "_build_bundle_iterator"):
        return build
    from ray.data._internal.execution import legacy_compat as old  # type: ignore[attr-defined]

    return lambda ds, executor: old.execute_to_legacy_bundle_iterator(executor, ds._plan)  # type: ignore[attr-defined]


class _HeldBytes:
    """The blocks that count against a pipeline's memory budget after they have left it.

    Ray counts every block that is alive. A laggard's backlog would then use up the budget and
    stall its peers, so a block stops counting once the fastest consumer has passed it.
    """

    def __init__(self, executor: Any) -> None:
        self.total = self._rows = 0
        self._blocks: deque[tuple[int, bytes, int]] = deque()  # (end row, block id, bytes)
        self._on_freed: dict[bytes, Callable[[bytes], None]] = {}
        if counter := newer_attribute(executor, "_block_ref_counter"):
            self._keep_callbacks(counter)

    def _keep_callbacks(self, counter: Any) -> None:
        """Keep the callback by which Ray takes each block off its producer's budget."""
        register, on_freed = counter._add_callback_fn, self._on_freed

        def remember(ref: Any, callback: Callable[[bytes], None]) -> bool:
            def forget(block_id: bytes) -> None:
                on_freed.pop(block_id, None)
                callback(block_id)

            on_freed[ref.binary()] = forget
            return register(ref, forget)

        counter._add_callback_fn = remember

    def add(self, block: Block) -> None:
        self._rows += block.rows
        self.total += block.nbytes
        self._blocks.append((self._rows, block.ref.binary(), block.nbytes))

    def forget_before(self, row: float) -> None:
        while self._blocks and self._blocks[0][0] <= row:
            _, block_id, nbytes = self._blocks.popleft()
            self.total -= nbytes
            if forget := self._on_freed.get(block_id):
                forget(block_id)


class Execution:
    """One run of a dataset. `pull` blocks; `stop` may come from another thread at any time.

    One that `is_partial` makes only some of an epoch, so its counters warn of nothing.
    """

    _planning = threading.Lock()  # Planners read the process's global context, and runs overlap.

    def __init__(self, ds: Dataset, epoch: int, ordered: bool, is_partial: bool = False) -> None:
        self.schema: Any = None
        self.steering: Steering | None = None  # From its start to its stop, if Ray fits it.
        self.source_blocks: tuple[int, ...] = ()  # How many blocks each reader was asked for.
        self.id = ""  # Ray's, by which its dashboard knows the run.
        self.counters: list[Any] = []  # Our `TaskTotals`. Ray's callbacks would hold the executor.
        self._ds, self._epoch, self._ordered, self._is_partial = ds, epoch, ordered, is_partial
        self._executor: Any = None
        self._bundles: Any = None
        # Ray starts an actor again to rebuild its blocks, from arguments that the executor holds.
        self._kept: Any = None
        self._final_stats: Any = None
        self._stopped = self._pulling = self._is_trimmed = False
        self._lock = threading.Lock()

    @internals()
    def start(self) -> None:
        with self._lock:
            if self._stopped:
                return
            with self._planning:
                ds = copy_for_epoch(self._ds, self._epoch, self._ordered)
                mark_for_splits(ds.context, self._is_partial)
                DataContext._set_current(ds.context)
                executor = ds._create_executor()
                self._bundles = _bundle_iterator()(ds, executor)  # Dropping it ends the run.
            self._executor = executor
            self.id = executor._dataset_id
            self.counters = [each for each in executor._callbacks if hasattr(each, "totals")]
            executor.set_external_consumer_bytes(0)
            self._held = _HeldBytes(executor)
            self.steering = _steering_for(executor)
            _ask_for_resources_soon(executor)
            self.source_blocks = _source_blocks(executor) or ()
            for op in self._executor._topology:
                _kill_when_forced(op)
            if guard := newer_attribute(executor, "_no_progress_guard"):
                self._excuse_pauses(guard)

    def _excuse_pauses(self, guard: Any) -> None:
        """Let Ray's no-progress limit count only the time in which someone waits for a block."""
        check, clock = guard.check, guard._clock

        def check_while_pulling() -> None:
            if self._pulling:
                check()
            else:
                replace_attribute(guard, "_last_progress_time", clock())

        guard.check = check_while_pulling

    @internals()
    def pull(self, enough: Callable[[int, int], bool], passed: float) -> tuple[list[Block], bool]:
        """Wait for a block, then take ready ones until `enough`. Also says if the stream ended.

        Some may be empty. The fastest consumer has passed the first `passed` rows of this run.
        """
        executor, steering = self._executor, self.steering
        self._check_not_stopped()
        held, output = self._held, executor._output_node[1]
        held.forget_before(passed)
        self._is_trimmed |= bool(_trim_stats(executor))
        executor.set_external_consumer_bytes(before := held.total)
        blocks: list[Block] = []
        self._pulling = True
        try:
            while not blocks or (
                output._exception is None
                and (len(output.output_queue) or output._finished)
                and not enough(len(blocks), held.total - before)
            ):
                if steering and not len(output.output_queue):
                    steering.resume()
                # Ray's own iterator would shut the executor down at the end, running tasks or not.
                bundle = output.get_output_blocking(None)
                for block in blocks_in(bundle):
                    if block.rows != 0:
                        self.schema = bundle.schema
                    held.add(block)
                    blocks.append(block)
        except StopIteration:
            self._check_not_stopped()  # To Ray, a stop looks like the end.
            if not any(op.num_active_tasks() for op in executor._topology):
                executor.shutdown(force=False)
            return blocks, True
        except Exception as error:
            executor.shutdown(force=True, exception=error)  # A stuck task would keep its CPU.
            raise
        finally:
            self._pulling = False
        executor.set_external_consumer_bytes(held.total)
        return blocks, False

    def _check_not_stopped(self) -> None:
        if self._stopped:
            raise RuntimeError("the pipeline was stopped before its end")

    def has_run(self) -> bool:
        """Whether all the work is done, although blocks may still wait to be pulled."""
        executor = self._executor
        return executor is not None and not executor.is_alive()

    def has_ended(self) -> bool:
        return self._stopped or self.has_run()

    @internals()
    def has_output(self) -> bool:
        executor = self._executor
        return executor is not None and len(executor._output_node[1].output_queue) > 0

    @internals()
    def estimated_rows(self) -> int | None:
        """Ray's guess at the length of the whole run, from the tasks that have finished."""
        executor = self._executor
        return executor._output_node[0].num_output_rows_total() if executor else None

    @internals()
    def stats(self) -> str:
        executor = self._executor
        stats = executor.get_stats() if executor else self._final_stats
        note = (
            f"The counts of blocks and rows cover only each stage's last {_KEPT_STATS:,} blocks.\n"
        )
        return note * self._is_trimmed + stats.to_summary().to_string() if stats else ""

    @internals()
    def stop(self, force: bool = True) -> None:
        """End the run. Until a call with `force`, its blocks can be rebuilt if they are lost."""
        with self._lock:
            self._stopped = True
            if self._executor:
                self._executor.shutdown(force=force)
                self._final_stats = self._executor.get_stats()
                self._kept = None if force else self._executor
                self._executor = self._bundles = self.steering = None
            elif force:
                self._kept = None


@advice("using all free CPUs from an epoch's start")
def _ask_for_resources_soon(executor: Any) -> None:
    """Until Ray's executor has been told which resources it may use, it runs one task at a time.

    The answer takes milliseconds, but the executor looks for it only once a second. So it now looks
    often, until it has the answer or that second is over.
    """
    manager, interval = executor._resource_manager, "GLOBAL_LIMITS_UPDATE_INTERVAL_S"
    usual_s, began = getattr(manager, interval), time.monotonic()

    rays_own = manager._get_total_resources

    def ask() -> Any:
        found = rays_own()
        if not found.is_zero() or time.monotonic() - began > usual_s:
            setattr(manager, interval, usual_s)
        return found

    setattr(manager, interval, _FIRST_LOOKS_S)
    manager._get_total_resources = ask


@advice("a bound on the statistics of a long run")
def _trim_stats(executor: Any) -> bool:
    """Ray keeps about 2 KB for each block of each stage. Returns whether any were dropped."""
    from ray.data._internal.execution.operators.map_operator import MapOperator

    kept = [op._output_blocks_stats for op in executor._topology if isinstance(op, MapOperator)]
    long = [stats for stats in kept if len(stats) > _KEPT_STATS]
    for stats in long:
        del stats[:-_KEPT_STATS]
    return bool(long)


@advice("killing the tasks of a stopped pipeline")
def _kill_when_forced(op: Any) -> None:
    """Make a forced stop give the operator's tasks a moment to end, and kill those that do not.

    An interrupt would save the worker, but it is not safe. A task can miss it, and it can arrive
    while the task holds a lock, on which a later task of that worker then waits for ever.
    """

    def cancel(force: bool) -> None:
        tasks = [task.get_waitable() for task in op.get_active_tasks()]
        ends = [task.completed() if hasattr(task, "completed") else task for task in tasks]
        if force and ends:
            _, ends = ray.wait(ends, num_returns=len(ends), timeout=_GRACE_S)
        cancel_tasks(ends, force)

    replace_attribute(op, "_cancel_active_tasks", cancel)


@advice("naming the stage behind a refused resume")
def _source_blocks(executor: Any) -> tuple[int, ...]:
    from ray.data._internal.logical.interfaces import SourceOperator
    from ray.data._internal.logical.operators import Read

    counts = []
    for op in dict.fromkeys(op for ops in executor._topology for op in ops._logical_operators):
        if isinstance(op, Read):
            counts.append(op.get_detected_parallelism())
        elif isinstance(op, SourceOperator) and (bundles := op.output_data()) is not None:
            counts.append(len(bundles))
    return tuple(counts)
