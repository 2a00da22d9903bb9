"""The private Ray names that packing uses. They are the same from Ray 2.56 to 2.61."""

from ray.data import Dataset
from ray.data._internal.execution.execution_callback import ExecutionCallback
from ray.experimental import internal_kv

__all__ = ["ExecutionCallback", "add_key", "take_keys", "with_own_context"]

_NAMESPACE = b"ray_equal_split"


def with_own_context(ds: Dataset) -> Dataset:
    """A copy whose settings can be changed. A Dataset shares them with all that derive from it."""
    return Dataset.copy(ds, _deep_copy=True)


def add_key(key: str) -> None:
    """Add a key to the cluster's key-value store."""
    internal_kv._internal_kv_put(key, b"", namespace=_NAMESPACE)


def take_keys(prefix: str) -> list[str]:
    """Remove the keys that start with `prefix`, and return them."""
    keys = internal_kv._internal_kv_list(prefix, namespace=_NAMESPACE)
    internal_kv._internal_kv_del(prefix, del_by_prefix=True, namespace=_NAMESPACE)
    return [key.decode() for key in keys]
