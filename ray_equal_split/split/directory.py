"""How a coordinator is named, so that any process of the cluster can find it."""

import contextlib
import uuid
from typing import Any

import ray
from ray.exceptions import RayActorError

from .errors import SplitError
from .progress import Progress

_NAMESPACE = "ray_equal_split"


def new_name() -> dict[str, str]:
    """Actor options. A name does not keep an actor alive."""
    job = ray.get_runtime_context().get_job_id()
    return {"name": f"job {job}/{uuid.uuid4().hex[:8]}", "namespace": _NAMESPACE}


def progress_of_all(timeout_s: float) -> dict[str, Progress | SplitError]:
    """By coordinator. One that does not answer in time gives an error, and a dead one nothing."""
    calls: dict[str, Any] = {}
    actors: Any = ray.util.list_named_actors(all_namespaces=True)
    for name in sorted(actor["name"] for actor in actors if actor["namespace"] == _NAMESPACE):
        with contextlib.suppress(ValueError):  # It has just ended.
            calls[name] = ray.get_actor(name, _NAMESPACE).progress.remote()
    ready, _ = ray.wait(list(calls.values()), num_returns=len(calls) or 1, timeout=timeout_s)
    found: dict[str, Progress | SplitError] = {}
    for name, call in calls.items():
        late = SplitError(f"its coordinator has not answered in {timeout_s:g} s")
        with contextlib.suppress(RayActorError):
            found[name] = ray.get(call) if call in ready else late
    return found
