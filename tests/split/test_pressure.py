"""Memory, processors and lifetimes. The cluster's object store holds 300 MB."""

import contextlib
import gc
import importlib
import re
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import psutil
import pyarrow as pa
import pytest
import ray

from ray_equal_split import SplitError, _ray, streaming_split
from ray_equal_split.split.coordinator.actor import Coordinator
from ray_equal_split.split.messages import Activity, LoopEnd
from tests.helpers import (
    CPUS,
    blocks_of,
    distinct,
    eventually,
    flat,
    ids,
    in_coordinator,
    keep_log,
    live_actors,
    logged,
    numbered,
    store_stats,
)
from tests.split.pipelines import at_rest, in_pipeline, listen_for_calls, memory_budget

pytestmark = pytest.mark.stress
MB = 2**20


@pytest.fixture(autouse=True)
def idle_cluster(cluster):
    """Waits until the splits of earlier tests have let go of their CPUs and blocks."""
    gc.collect()
    eventually(lambda: ray.available_resources().get("CPU") == CPUS)
    eventually(lambda: store_stats().object_store_bytes_used < 20 * MB)


def heavy(blocks, pool=None, rows_per_task=1, cpus=1):
    """Blocks of one 2 MB row, made by tasks or by a pool of actors."""

    def inflate(batch):
        for row in batch["id"]:
            yield {"id": np.array([row]), "data": np.zeros((1, 2 * MB), np.uint8)}

    class Inflate:
        def __call__(self, batch):
            yield from inflate(batch)

    ds = ray.data.range(blocks, override_num_blocks=blocks // rows_per_task)
    ds.context.target_max_block_size = 2 * MB
    if pool is None:
        return ds.map_batches(inflate, batch_size=None, num_cpus=cpus)
    compute = ray.data.ActorPoolStrategy(size=1)
    return ds.map_batches(Inflate, batch_size=None, compute=compute, num_cpus=pool)


def start(split, **how):
    held = (batch["id"].tolist() for batch in split.iter_batches(batch_size=1, **how))
    return held, next(held)


def stalled(ds):
    """A split of `ds` after one batch, once its pipeline has filled its memory budget."""
    # Ray's own budget would grow and shrink as other pipelines end and begin.
    budget = ray.data.ExecutionResources.for_limits(object_store_memory=30 * MB)
    ds.context.execution_options.resource_limits = budget
    (split,) = streaming_split(ds, 1)
    keep_log(split)
    held, first = start(split, prefetch_batches=0)  # So nothing is read behind the test's back.
    eventually(lambda: in_pipeline(split, memory_budget) == 30 * MB)
    at_rest(split)
    return split, held, first


@pytest.mark.parametrize("pool", [None, 1])
def test_a_paused_split_neither_stalls_its_peer_nor_loses_rows(pool):
    fast, paused = streaming_split(heavy(400, pool, rows_per_task=4), 2)
    held, first = start(paused)
    with pytest.warns(UserWarning, match=r"split 1 has .* unread bytes.*close\(\)"):
        rows = ids(fast, batch_size=1)
    fast.close()
    assert len(rows) == 200
    assert distinct([rows, first, flat(held)]) == 400


def test_a_pipeline_that_is_held_back_sleeps_in_each_turn():
    split, _held, _ = stalled(heavy(100))

    def turns_with_a_rest(execution):
        steering, rests = sys.modules["ray_equal_split._ray.steering"], []
        with mock.patch.object(steering, "time", SimpleNamespace(sleep=rests.append)):
            eventually(lambda: len(rests) > 3)
        return rests

    assert min(in_pipeline(split, turns_with_a_rest)) > 0


def test_an_epoch_learns_which_cpus_it_may_use_without_waiting_a_second():
    """With Ray's interval as good as endless, a second task would never start."""

    def look_every(seconds):
        module = importlib.import_module("ray.data._internal.execution.resource_manager")
        module.ResourceManager.GLOBAL_LIMITS_UPDATE_INTERVAL_S = seconds

    def limits(execution):
        manager = execution._executor._resource_manager
        return manager._global_limits.cpu > 1, manager.GLOBAL_LIMITS_UPDATE_INTERVAL_S

    (split,) = streaming_split(heavy(400), 1)
    in_coordinator(split, lambda: look_every(3600))
    try:
        _held = start(split, prefetch_batches=0)
        eventually(lambda: in_pipeline(split, limits) == (True, 3600), seconds=20)
    finally:
        in_coordinator(split, lambda: look_every(1))


def test_only_the_coordinators_process_looks_at_its_tasks_more_often():
    def wait_s():
        state = sys.modules["ray.data._internal.execution.streaming_executor_state"]
        return state.WAIT_FOR_TASK_COMPLETION_TIMEOUT_S

    ray.data.range(1).take()
    (split,) = streaming_split(heavy(1), 1)
    ids(split)
    assert in_coordinator(split, wait_s) < wait_s() == 0.1


def test_idle_splits_stop_the_pipeline_and_lockstep_spills_nothing():
    spilled = store_stats().spilled_bytes_total
    splits = streaming_split(heavy(300), 2)
    held, firsts = zip(*map(start, splits), strict=True)
    at_rest(splits[0])
    assert store_stats().object_store_bytes_used < 250 * MB
    assert distinct([*firsts, *flat(zip(*held, strict=True))]) == 300
    assert store_stats().spilled_bytes_total == spilled


def test_nothing_is_held_for_a_closed_split():
    spilled = store_stats().spilled_bytes_total
    reader, closed = streaming_split(heavy(400, rows_per_task=4), 2)
    closed.close()
    assert len(ids(reader, batch_size=1)) == 200
    assert store_stats().spilled_bytes_total == spilled


def test_max_lag_bytes_cuts_off_the_laggard_alone():
    a, b, laggard = streaming_split(heavy(90), 3, max_lag_bytes=30 * MB)
    held, _ = start(laggard)
    steps = zip(*(split.iter_batches(batch_size=1) for split in (a, b)), strict=True)
    assert sum(1 for _ in steps) == 30
    for read in (lambda: flat(held), lambda: ids(laggard)):
        with pytest.raises(SplitError, match=f"split 2 was cut off.*max_lag_bytes={30 * MB:,}"):
            read()


def test_the_no_progress_limit_spares_a_pause_but_not_a_stuck_pipeline():
    ds = heavy(120, rows_per_task=4)
    if not hasattr(ds.context, "execution_no_progress_timeout_s"):
        pytest.skip("this Ray has no such limit")
    ds.context.execution_no_progress_timeout_s = 600

    def an_hour_passes(execution):
        execution._executor._no_progress_guard._last_progress_time -= 3600

    split, held, first = stalled(ds)
    in_pipeline(split, an_hour_passes)
    at_rest(split)
    assert distinct([first, flat(held)]) == 120

    stuck = numbered(1).map(lambda _: time.sleep(600))
    stuck.context.execution_no_progress_timeout_s = 1
    with pytest.raises(Exception, match="no progress"):
        ids(*streaming_split(stuck, 1))
    eventually(lambda: ray.available_resources().get("CPU") == CPUS)


@pytest.mark.parametrize("pool", [None, CPUS - 1])
def test_a_half_read_validation_set_does_not_stall_training(pool):
    """Its actors, or its tasks that wait with their output, hold the CPUs that training needs."""
    validation, held, first = stalled(heavy(400, pool, rows_per_task=20, cpus=CPUS - 1))
    # If it has stalled between two tasks it holds no CPU, and reading on starts the next.
    while not in_pipeline(validation, lambda execution: execution.steering.held()):
        first += flat(next(held) for _ in range(5))
        at_rest(validation)
    before = at_rest(validation)
    (training,) = streaming_split(numbered(8).map(lambda row: row, num_cpus=2), 1)
    assert len(ids(training)) == 8
    # It lacks 2 if a task of its own, or the validation set's reader, has the last CPU just then.
    assert re.search("makes room for another that lacks [12] CPU", logged(validation))
    assert at_rest(validation) - before < 300 * MB  # Of 800 MB, if it ran on.
    assert distinct([first, flat(held)]) == 400


def test_a_job_that_waits_for_what_nobody_holds_leaves_others_alone():
    idle, *_held = stalled(heavy(400, rows_per_task=20, cpus=CPUS // 2))
    before = at_rest(idle)
    (starved,) = streaming_split(numbered(1).map(lambda row: row, num_cpus=1, num_gpus=1), 1)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(ids, starved)
        try:
            eventually(lambda: "1 GPU, and no node has that much" in logged(starved))
            listen_for_calls(idle)
            assert at_rest(idle) - before < 10 * MB
        finally:
            starved.close()
        assert isinstance(waiting.exception(), SplitError)
    assert "makes room" not in logged(idle)


@pytest.mark.own_process
def test_a_failure_to_call_for_room_ends_no_epoch(tmp_path):
    def break_the_call():
        _ray.Steering.lacking = lambda _: called.touch() or 1 / 0

    called = tmp_path / "called"
    (split,) = streaming_split(numbered(1).map(lambda row: eventually(called.exists) and row), 1)
    keep_log(split)
    in_coordinator(split, break_the_call)
    assert ids(split) == [0]
    expected = "cannot share resources with other pipelines: ZeroDivisionError"
    eventually(lambda: expected in logged(split))


@pytest.mark.filterwarnings("ignore:split . (has|reads)")
def test_an_unfinished_epoch_does_not_starve_the_next():
    quitter, absent = streaming_split(heavy(120, pool=CPUS - 1, rows_per_task=4), 2)
    first = start(quitter)[1]
    assert len(ids(quitter, batch_size=1)) == 60
    assert distinct([first, ids(absent, batch_size=1)]) == 61


@pytest.mark.parametrize("pool", [None, 2])
def test_an_epoch_that_all_have_left_frees_everything(pool):
    gc.collect()  # What earlier tests have left must not hide what this one leaves.
    eventually(lambda: store_stats().object_store_bytes_used < MB)
    splits = streaming_split(heavy(600, pool, rows_per_task=4), 2)
    held = [start(split)[0] for split in splits]
    assert all(next(loop) and next(loop) for loop in held)  # More than a look.
    assert store_stats().object_store_bytes_used > MB
    assert bool(live_actors("MapWorker")) == bool(pool)
    del held
    eventually(lambda: not live_actors("MapWorker"))
    eventually(lambda: ray.available_resources().get("CPU") == CPUS)
    eventually(lambda: store_stats().object_store_bytes_used < MB)


@pytest.mark.parametrize("ending", ["enough rows", "left", "error"])
def test_a_task_that_misses_the_interrupt_is_ended_all_the_same(ending, tmp_path):
    """Python drops an interrupt that arrives in a finalizer, and native code never sees one."""
    pid, over = tmp_path / "pid", tmp_path / "over"

    def deaf(batch):
        if batch["id"][0] == 1:
            eventually(pid.exists)
            raise ValueError("the other task fails")
        pid.write_text(str(psutil.Process().pid))
        try:
            yield from [batch] * 8
        finally:  # Also if the interrupt arrives between two batches, in Ray's own code.
            while not over.exists():
                with contextlib.suppress(KeyboardInterrupt):
                    time.sleep(1)

    tasks = 2 if ending == "error" else 1
    ds = numbered(tasks).map_batches(deaf, batch_size=None)
    ds.context.target_max_block_size = 1
    (split,) = streaming_split(ds, 1, rows_per_split=2 if ending == "enough rows" else None)
    try:
        if ending == "error":
            with pytest.raises(Exception, match="the other task fails"):
                ids(split)
        elif ending == "left":
            start(split)
        else:
            assert ids(split) == [0, 0]
        eventually(lambda: not psutil.pid_exists(int(pid.read_text())), seconds=20)
    finally:
        over.touch()


@pytest.mark.own_process
def test_the_coordinator_ends_with_its_iterators():
    splits = streaming_split(heavy(600, pool=1, rows_per_task=4), 2)
    held, _ = start(splits[0])
    process = psutil.Process(in_coordinator(splits[0], lambda: psutil.Process().pid))
    del splits, held
    process.wait(60)
    eventually(lambda: not live_actors("MapWorker"))


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.own_process
def test_memory_and_threads_stay_flat_over_200_epochs(streaming):
    def measure():
        gc.collect()
        # Ray itself keeps about a hundred small objects for each execution, so count ours.
        owners = (str(type(item).__module__) for item in gc.get_objects())
        objects = sum(owner.startswith(("ray_equal_split", "_asyncio")) for owner in owners)
        return objects, psutil.Process().memory_info().rss, threading.active_count()

    splits = streaming_split(numbered(2) if streaming else blocks_of([1, 1]), 2)
    for epoch in range(220):
        if epoch == 20:
            objects, rss, threads = in_coordinator(splits[0], measure)
            here = threading.active_count()
        assert distinct(ids(split) for split in splits) == 2
    after = in_coordinator(splits[0], measure)
    assert after[0] - objects < 50
    assert after[1] - rss < (40 if streaming else 20) * MB  # Ray keeps 100 KB of its early runs.
    assert after[2] <= threads + 2
    eventually(lambda: threading.active_count() <= here)


def test_small_blocks_do_not_stay_in_the_coordinators_heap():
    def objects():
        return ray._private.worker.global_worker.core_worker.get_memory_store_size()

    def single_rows(_):
        return (pa.table({"id": [row]}) for row in range(400))

    (split,) = streaming_split(_ray.map_blocks(numbered(1), single_rows, {}), 1, equal=False)
    before = in_coordinator(split, objects)
    assert len(ids(split)) == 400
    eventually(lambda: in_coordinator(split, objects) - before < 200)


@pytest.mark.own_process
def test_sending_stored_blocks_again_and_again_costs_the_coordinator_no_memory():
    """Ray would keep 0.5 KB for each of the 120,000 references."""

    def memory():
        return psutil.Process().memory_info().rss

    def deal_an_epoch():
        for link in (split._link for split in splits):
            loop = link.call(Coordinator.claim, link.split, 1).id
            reply = link.call(Coordinator.take, link.split, loop, None, False)
            assert reply.last and len(reply.tickets) == 200
            link.call(Coordinator.finish, link.split, loop, LoopEnd(Activity()))

    splits = streaming_split(blocks_of([50] * 200), 50, interleave=True)
    deal_an_epoch()
    before = in_coordinator(splits[0], memory)
    for _ in range(12):
        deal_an_epoch()
    assert in_coordinator(splits[0], memory) - before < 20 * MB


def test_a_pipeline_that_is_done_lets_its_actors_go_although_its_rows_are_unread():
    held, first = start(*streaming_split(heavy(4, pool=1), 1))
    eventually(lambda: not live_actors("MapWorker"))
    assert distinct([first, flat(held)]) == 4


def test_cancelling_tasks_just_as_they_end_does_not_end_the_process():
    """With a plain `ray.cancel`, a check in Ray's core fails within a few hundred rounds."""

    @ray.remote
    def one_block():
        yield bytes(200_000)

    @ray.remote(num_cpus=0)
    class Owner:
        def race(self, rounds):
            threads, cancel = set(), ray.cancel

            def noting(ref, **how):
                threads.add(threading.get_native_id())
                cancel(ref, **how)

            with mock.patch.object(ray, "cancel", noting):
                for _ in range(rounds):
                    tasks = [one_block.remote() for _ in range(4)]
                    ray.wait(tasks[:1])
                    _ray.cancel_tasks([task.completed() for task in tasks] * 20)
            return {Path(f"/proc/self/task/{thread}/comm").read_text() for thread in threads}

    assert ray.get(Owner.remote().race.remote(400), timeout=200) == {"worker.io\n"}


def test_a_stopped_pipeline_interrupts_no_task_whose_worker_lives_on(tmp_path):
    """An interrupt can leave a lock held, on which a later task of that worker would hang."""
    pid, interrupted = tmp_path / "pid", tmp_path / "interrupted"

    def slow(batch):
        if batch["id"][0]:
            try:
                pid.write_text(str(psutil.Process().pid))
                for _ in range(6000):
                    time.sleep(0.01)
            except KeyboardInterrupt:
                interrupted.touch()
                raise
        return batch

    (split,) = streaming_split(numbered(2).map_batches(slow, batch_size=None), 1)
    _held = start(split)
    worker = int(eventually(lambda: pid.exists() and pid.read_text()))
    split.close()
    eventually(lambda: interrupted.exists() or not psutil.pid_exists(worker), seconds=20)
    assert not interrupted.exists()
