"""The cluster's key-value store: small notes that every process can see, with no actor to run."""

from .fit import internals

with internals():
    from ray.experimental.internal_kv import (
        _internal_kv_del,
        _internal_kv_get,
        _internal_kv_list,
        _internal_kv_put,
    )

_NAMESPACE = b"ray_equal_split"


def read_note(key: str) -> bytes | None:
    return _internal_kv_get(key, namespace=_NAMESPACE)


def write_note(key: str, value: bytes = b"") -> None:
    _internal_kv_put(key, value, namespace=_NAMESPACE)


def take_keys(prefix: str) -> list[str]:
    """Remove the notes whose keys start with `prefix`, and return the keys."""
    keys = _internal_kv_list(prefix, namespace=_NAMESPACE)
    _internal_kv_del(prefix, del_by_prefix=True, namespace=_NAMESPACE)
    return [key.decode() for key in keys]
