"""The private Ray names that only packing uses. They are the same from Ray 2.56 to 2.61."""

from typing import Any

from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.data._internal.execution.interfaces.task_context import TaskContext
from ray.data._internal.execution.operators.map_operator import MapOperator
from ray.experimental import internal_kv

__all__ = ["ExecutionCallback", "add_key", "tag_tasks", "take_keys", "task_tag"]

_NAMESPACE = b"ray_equal_split.packing"


def tag_tasks(executor: Any, name: str, value: str) -> None:
    """Have `task_tag(name)` return `value` in the tasks of this one execution."""
    for operator in executor._topology:
        if isinstance(operator, MapOperator):
            operator.add_map_task_kwargs_fn(lambda: {name: value})


def task_tag(name: str) -> str | None:
    task = TaskContext.get_current()
    return task.kwargs.get(name) if task else None


def add_key(key: str) -> None:
    """Add a key to the cluster's key-value store."""
    internal_kv._internal_kv_put(key, b"", namespace=_NAMESPACE)


def take_keys(prefix: str) -> list[str]:
    """Remove the keys that start with `prefix`, and return them."""
    keys = internal_kv._internal_kv_list(prefix, namespace=_NAMESPACE)
    internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace=_NAMESPACE)
    return [key.decode() for key in keys]
