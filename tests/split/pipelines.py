"""Waits for a running pipeline by counting what it does, so that a slow machine changes nothing."""

import ray

from ray_equal_split.split.coordinator.room import Room
from tests.helpers import coordinator_of, eventually

_QUIET_TURNS = 10


def in_pipeline(split, function):
    """Calls `function` on the one `Execution` that the split's coordinator has running."""
    call = coordinator_of(split).__ray_call__
    return ray.get(call.remote(lambda coordinator: function(*coordinator._data.running)))


def memory_budget(execution):
    """It is 0 until Ray has allotted one."""
    return execution._executor._resource_manager.get_global_limits().object_store_memory


def at_rest(split):
    """Waits until the pipeline is held back and stays so. Returns the bytes that it put out."""

    def watch(execution):
        executor, turns = execution._executor, []
        step, last = executor._scheduling_loop_step, executor._output_node[0]

        def watched(topology):
            more = step(topology)
            cannot_start = last._in_task_submission_backpressure or execution.steering.paused
            held = last._in_task_output_backpressure if last.num_active_tasks() else cannot_start
            put_out = last.metrics.bytes_task_outputs_generated
            turns.append(held and memory_budget(execution) and put_out)
            if turns[-1] and turns[-_QUIET_TURNS:].count(turns[-1]) == _QUIET_TURNS:
                executor._scheduling_loop_step, execution.rests_at = step, turns[-1]
            return more

        executor._scheduling_loop_step, execution.rests_at = watched, None

    in_pipeline(split, watch)
    return eventually(lambda: in_pipeline(split, lambda execution: execution.rests_at))


def listen_for_calls(split):
    """Waits until the pipeline has twice looked for calls for room, which it takes to see one."""

    def watch(execution):
        answer, execution.looks = Room.answer, 0

        def watched(room, steering):
            answered = answer(room, steering)
            execution.looks += steering is execution.steering
            if execution.looks == 2:
                Room.answer = answer
            return answered

        Room.answer = watched

    in_pipeline(split, watch)
    eventually(lambda: in_pipeline(split, lambda execution: execution.looks >= 2))
