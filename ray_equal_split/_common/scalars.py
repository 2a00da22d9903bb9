"""The entries of a collated batch that a model reads on the host, in every layer.

On a GPU each such read would wait for the device, so no transfer of ours moves them.
"""

from collections.abc import Callable, Mapping
from typing import Any

HOST_SCALARS = ("use_cache", "max_length_q", "max_length_k")


def split_off_scalars(batch: Any) -> tuple[Any, Callable[[Any], Any]]:
    """The batch without them, and a function that puts them back. Any other batch is unchanged."""
    if not (isinstance(batch, dict) and all(name in batch for name in HOST_SCALARS)):
        return batch, lambda rest: rest
    names, scalars = list(batch), {name: batch[name] for name in HOST_SCALARS}

    def put_back(rest: Mapping[str, Any]) -> dict[str, Any]:
        return {name: scalars[name] if name in scalars else rest[name] for name in names}

    return {name: batch[name] for name in names if name not in scalars}, put_back
