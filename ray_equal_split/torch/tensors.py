"""Turns a table into tensors, which is the default `collate_fn`, and moves batches to a device."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from ray.data.block import BlockAccessor

from .._common.scalars import split_off_scalars
from ._compat import pytree


def moved(batch: Any, device: torch.device) -> Any:
    """The batch on a device, except for the scalars that a model reads on the host.

    A copy to a GPU is queued, and the host does not wait for it.
    """
    rest, put_back = split_off_scalars(batch)
    return put_back(pytree("tree_map")(lambda value: on_device(value, device), rest))


def on_device(value: Any, device: torch.device) -> Any:
    if not torch.is_tensor(value):
        return value.to(device=device) if hasattr(value, "to") else value
    is_upload = value.device.type == "cpu" != torch.device(device).type
    return _pinned(value, device).to(device, non_blocking=is_upload)


def pinned(batch: Any, device: torch.device) -> Any:
    """The batch in memory from which that device can copy by itself, if it is a GPU."""
    if not _wants_pinned(device):
        return batch
    rest, put_back = split_off_scalars(batch)
    return put_back(pytree("tree_map")(lambda value: _pinned(value, device), rest))


def _wants_pinned(device: torch.device) -> bool:
    return torch.device(device).type == "cuda"


def _pinned(value: Any, device: torch.device) -> Any:
    if not (_wants_pinned(device) and torch.is_tensor(value) and value.device.type == "cpu"):
        return value
    if value.layout != torch.strided:
        return value
    value = value.contiguous() if 0 in value.stride() else value  # Expanded ones cannot be pinned.
    with torch.cuda.device(device):  # Or a new thread would open a context on GPU 0.
        return value.pin_memory()


def to_tensors(table: pa.Table) -> dict[str, Any]:
    """A tensor for each column of numbers or of equally long lists. Any other becomes a list."""
    columns: Any = BlockAccessor.for_block(table).to_numpy()
    return {name: _converted(name, values) for name, values in columns.items()}


def _converted(name: str, values: np.ndarray) -> Any:
    if values.dtype.kind in "biufc":
        return torch.tensor(values)  # A copy, because the object store's memory is read-only.
    if values.dtype == object and all(isinstance(row, np.ndarray) for row in values.flat):
        if len(shapes := {row.shape for row in values.flat}) > 1:
            raise ValueError(
                f"column {name!r} has rows of shapes {min(shapes)} and {max(shapes)}, which make "
                "no tensor; pass a collate_fn that pads them, such as PackedCollator for packs"
            )
        if shapes:
            return _converted(name, np.stack(list(values.flat)).reshape(values.shape + min(shapes)))
    return values.tolist()
