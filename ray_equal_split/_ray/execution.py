"""Running a dataset from an actor."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

import ray
from ray.data import DataContext, DataIterator, Dataset

from .data import Block, blocks_in, private_copy
from .fit import internals


@internals()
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


class Execution:
    """One run of a dataset. `pull` blocks; `stop` may come from another thread at any time."""

    _planning = threading.Lock()  # Planners read the process's global context, and runs overlap.

    def __init__(self, ds: Dataset, epoch: int, ordered: bool) -> None:
        self.schema: Any = None
        self._ds, self._epoch, self._ordered = ds, epoch, ordered
        self._executor: Any = None
        self._bundles: Any = None
        self._final_stats: Any = None
        self._stopped = self._pulling = False
        self._lock = threading.Lock()
        self._on_freed: dict[bytes, Callable[[bytes], None]] = {}
        self._billed: deque[tuple[int, bytes, int]] = deque()  # (end row, block id, bytes)
        self._rows = self._billed_bytes = 0

    @internals()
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

    @internals()
    def pull(self, enough: Callable[[int, int], bool], passed: float) -> tuple[list[Block], bool]:
        """Wait for a block, then take ready ones until `enough`. Also says if the stream ended.

        The fastest consumer has passed the first `passed` rows. Only laggards hold those, so they
        stop counting against the pipeline's memory budget, or a laggard would slow its peers.
        """
        executor, bundles = self._executor, self._bundles
        self._check_not_stopped()
        while self._billed and self._billed[0][0] <= passed:
            _, block_id, nbytes = self._billed.popleft()
            self._billed_bytes -= nbytes
            if forget := self._on_freed.get(block_id):
                forget(block_id)
        executor.set_external_consumer_bytes(self._billed_bytes)

        output = executor._output_node[1]
        blocks: list[Block] = []
        before = self._billed_bytes
        self._pulling = True
        try:
            while not blocks or (
                output._exception is None
                and (len(output.output_queue) or output._finished)
                and not enough(len(blocks), self._billed_bytes - before)
            ):
                bundle = bundles.get_next()
                for block in blocks_in(bundle):
                    self.schema = bundle.schema
                    self._rows += block.rows
                    self._billed.append((self._rows, block.ref.binary(), block.nbytes))
                    self._billed_bytes += block.nbytes
                    blocks.append(block)
        except StopIteration:
            self._check_not_stopped()  # To Ray's iterator, a stop looks like the end.
            return blocks, True
        finally:
            self._pulling = False
        executor.set_external_consumer_bytes(self._billed_bytes)
        return blocks, False

    def _check_not_stopped(self) -> None:
        if self._stopped:
            raise RuntimeError("the pipeline was stopped before its end")

    def has_run(self) -> bool:
        """Whether all the work is done, although blocks may still wait to be pulled."""
        executor = self._executor
        return executor is not None and not executor.is_alive()

    def _operators(self) -> list[Any]:
        executor = self._executor
        return list(executor._topology) if executor and executor.is_alive() else []

    @internals()
    def holds_processors(self) -> bool:
        """Whether it has actors, or tasks that may be waiting for room to put their output."""
        usages = [op.current_logical_usage() for op in self._operators()]
        return any(usage.cpu or usage.gpu for usage in usages)

    @internals()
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

    @internals()
    def stats(self) -> str:
        executor = self._executor
        stats = executor.get_stats() if executor else self._final_stats
        return stats.to_summary().to_string() if stats else ""

    @internals()
    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            if self._executor:
                self._executor.shutdown(force=True)
                self._final_stats = self._executor.get_stats()
                self._executor = self._bundles = None


def allow_blocking_calls() -> None:
    """Ray warns of any `ray.get` in an async actor. Executors make theirs off the event loop."""
    ray._private.worker.blocking_get_inside_async_warned = True
