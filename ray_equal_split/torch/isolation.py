"""Checks that a model keeps the sequences of a pack apart, under the user's collator."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
import torch

from .collating.probes import check_apart
from .collator import PackedCollator


def check_isolation(
    model: torch.nn.Module, collator: Callable[[pa.Table], Mapping[str, Any]] | None = None
) -> None:
    """Raise a `ValueError` unless `model` treats each sequence of a pack as if it were alone.

    It runs the model on two tiny packs, changes one sequence, and looks at the output of another.
    If the collator makes a mask, it also runs a sequence that is longer than the model's window.
    The model and the random state stay as they were. A sharded model needs the call on every rank.

    >>> class Cumulative(torch.nn.Embedding):
    ...     def forward(self, input_ids):
    ...         return super().forward(input_ids).cumsum(1)
    >>> check_isolation(Cumulative(50, 8), PackedCollator(unpack=True))
    >>> check_isolation(Cumulative(50, 8))  # doctest: +ELLIPSIS, +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    NotIsolated: Cumulative lets one sequence of a pack see another...

    Args:
        model: It gets the entries of the batch that its `forward` takes, and gives an output for
            each position.
        collator: The one that training uses. By default, `PackedCollator()`.
    """
    check_apart(model, _for_bare_packs(collator or PackedCollator()))


def _for_bare_packs(collator: Any) -> Any:
    """The same layout, for packs that have only tokens and labels."""
    if isinstance(collator, PackedCollator):
        collator = copy.copy(collator)
        collator.column, collator.pad_to, collator.pad_to_multiple_of = "input_ids", None, None
        collator.mask_column = collator.padding_column = None
        collator.extra_columns = collator.sequence_columns = ()
    return collator
