"""The cluster's key-value store, which every process can reach with no actor to run."""

from .fit import internals

with internals():
    from ray.experimental.internal_kv import (
        _internal_kv_del,
        _internal_kv_get,
        _internal_kv_list,
        _internal_kv_put,
    )

_NAMESPACE = b"ray_equal_split"


def read_key(key: str) -> bytes | None:
    return _internal_kv_get(key, namespace=_NAMESPACE)


def write_key(key: str, value: bytes = b"") -> None:
    _internal_kv_put(key, value, namespace=_NAMESPACE)


def list_keys(prefix: str) -> list[str]:
    return [key.decode() for key in _internal_kv_list(prefix, namespace=_NAMESPACE)]


def delete_key(key: str) -> None:
    _internal_kv_del(key, namespace=_NAMESPACE)
