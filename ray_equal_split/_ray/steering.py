"""Makes a running pipeline release its CPUs and actors, without cancelling a task.

Ray can never rebuild the blocks of a cancelled task, or of a killed actor, after a node is lost. So
running tasks are always allowed to finish, and their output is collected. No new ones start.
"""

import logging
import math
import time
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any

import ray

from .fit import internals, replace_attribute

with internals():
    from ray._private.state import available_resources_per_node
    from ray.data._internal.actor_autoscaler import ActorPoolScalingRequest
    from ray.data._internal.execution.interfaces.physical_operator import DataOpTask
    from ray.data._internal.execution.operators.map_operator import MapOperator

logger = logging.getLogger("ray_equal_split")

Resources = dict[str, float]

_REST_S = 0.02


class Steering:
    """Pauses or winds down one executor, so that it frees its CPUs and GPUs.

    Any thread may call it. The executor's own thread does the work, between two of its steps.
    """

    @internals()
    def __init__(self, executor: Any) -> None:
        self.paused = self.winding_down = False
        self.bytes_taken = 0  # To make room, beyond Ray's memory budget, since the pause began.
        self._executor = executor
        self._requests: SimpleQueue[tuple[Resources, float]] = SimpleQueue()
        self._finishing: set[tuple[Any, int]] = set()
        self._discarding = False
        self._step = executor._scheduling_loop_step
        self._output = executor._output_node[1].output_queue
        # These are used later, in the executor's own thread, where an error would end the run.
        _ = executor._backpressure_policies, executor._output_node[1].mark_finished
        for state in executor._topology.values():
            _ = state.add_output
            self._unless_paused(state, "has_pending_bundles")
        self._unless_paused(executor._actor_autoscaler, "try_trigger_scaling")
        executor._scheduling_loop_step = self._steered_step

    def wind_down(self) -> None:
        """No further block is wanted. The executor ends when its running tasks have."""
        self.winding_down = True

    def make_room(self, lacking: Resources, most_bytes: float) -> None:
        """Pause, and give up as many tasks and actors as free `lacking`."""
        self._requests.put((lacking, most_bytes))

    def resume(self) -> None:
        if self.paused and not self.winding_down:
            self.paused, self.bytes_taken = False, 0

    @internals()
    def held(self) -> set[str]:
        """The resources of which running tasks or actors hold some."""
        return {name for op in self._operators() if _units(op) for name in _needs(op)}

    @internals()
    def lacking(self) -> tuple[Resources, Resources]:
        """What others could free for an operator that cannot start, and what no node has."""
        totals = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
        free = available_resources_per_node()
        lacking: Resources = {}
        for op in self._operators():
            pools = op.get_autoscaling_actor_pools()
            if op.has_completed() or any(pool.num_running_actors() for pool in pools):
                continue
            needs = _needs(op)
            gaps = [_gap(needs, free.get(n, {})) for n in totals if not _gap(needs, totals[n])]
            if not gaps:
                return {}, needs
            for name, amount in min(gaps, key=lambda gap: sum(gap.values())).items():
                lacking[name] = max(amount, lacking.get(name, 0))
        return lacking, {}

    def _operators(self) -> list[Any]:
        return list(self._executor._topology) if self._executor.is_alive() else []

    def _unless_paused(self, owner: Any, name: str) -> None:
        method = getattr(owner, name)
        setattr(owner, name, lambda: not self.paused and method())

    def _steered_step(self, topology: Any) -> bool:
        while not self._requests.empty():
            try:
                self._make_room(*self._requests.get())
            except Exception:
                logger.exception("Could not make room for another pipeline.")
        if self.winding_down and not self._discarding:
            self._discard_output(topology)
        if not self._resting_step(topology) and not self.winding_down:
            # The stream has ended. Behind a `limit`, tasks may still be running.
            self._executor._output_node[1].mark_finished()
            self.winding_down = True
        return not self.winding_down or any(op.num_active_tasks() for op in topology)

    def _resting_step(self, topology: Any) -> bool:
        """Ray's loop never sleeps while it is held back, which costs a core and the GIL."""
        before = len(self._output)
        goes_on = self._step(topology)
        if goes_on and len(self._output) == before > 0:
            time.sleep(_REST_S)
        return goes_on

    @internals()
    def _discard_output(self, topology: Any) -> None:
        self.paused = self._discarding = True
        replace_attribute(self._executor, "_backpressure_policies", [])
        for state in topology.values():
            replace_attribute(state, "add_output", lambda bundle: None)

    @internals()
    def _make_room(self, lacking: Resources, most_bytes: float) -> None:
        self.paused = True
        for op in self._operators():
            needs = _needs(op)
            wanted = [math.ceil(lacking[name] / needs[name]) for name in needs.keys() & lacking]
            if not (units := min(_units(op), max(wanted, default=0))):
                continue
            lacking = _gap(lacking, {name: units * amount for name, amount in needs.items()})
            pools = op.get_autoscaling_actor_pools()
            for task in list(_tasks(op))[: None if pools else units]:
                if (op, task.task_index()) not in self._finishing:
                    self._finishing.add((op, task.task_index()))
                    task.on_data_ready = self._beyond_budget(task.on_data_ready, most_bytes)
            for pool in pools:  # Only idle actors go. The others do at a later request.
                request = ActorPoolScalingRequest.downscale(delta=-units, force=True, reason="room")
                pool.scale(request)

    def _beyond_budget(self, read: Callable[..., int], most_bytes: float) -> Callable[..., int]:
        def read_more(budget: int | None, *rest: Any) -> int:
            if budget != 0 or not self.paused or self.bytes_taken >= most_bytes:
                return read(budget, *rest)
            self.bytes_taken += (nbytes := read(1, *rest))
            return nbytes

        return read_more


def _tasks(op: Any) -> Iterator[Any]:
    return (task for task in op.get_active_tasks() if isinstance(task, DataOpTask))


def _units(op: Any) -> int:
    """How many actors an operator has, or else how many tasks."""
    pools = op.get_autoscaling_actor_pools()
    return sum(pool.num_running_actors() for pool in pools) if pools else op.num_active_tasks()


def _needs(op: Any) -> Resources:
    """What one task or actor of an operator takes."""
    usual = op.min_scheduling_resources()
    custom = op._ray_remote_args.get("resources") if isinstance(op, MapOperator) else None
    needs = {"CPU": usual.cpu, "GPU": usual.gpu, "memory": usual.memory, **(custom or {})}
    return {name: amount for name, amount in needs.items() if amount}


def _gap(needs: Resources, have: Resources) -> Resources:
    gaps = {name: amount - have.get(name, 0) for name, amount in needs.items()}
    return {name: gap for name, gap in gaps.items() if gap > 1e-6}
