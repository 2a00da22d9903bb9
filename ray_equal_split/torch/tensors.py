"""Turns a table into tensors, which is the default `collate_fn`, and moves batches to a device."""

from typing import Any

import numpy as np
import pyarrow as pa
import torch
from ray.data.block import BlockAccessor

from .._common.scalars import split_off_scalars
from ._compat import pytree


def moved(batch: Any, device: torch.device, non_blocking: bool = False) -> Any:
    """The batch on a device, except for the scalars that a model reads on the host."""

    def move(value: Any) -> Any:
        return value.to(device=device, non_blocking=non_blocking) if hasattr(value, "to") else value

    rest, put_back = split_off_scalars(batch)
    return put_back(pytree("tree_map")(move, rest))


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
