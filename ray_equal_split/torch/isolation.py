"""Checks that a model keeps the sequences of a pack apart, under the user's collator."""

from collections.abc import Callable, Mapping
from typing import Any

import pyarrow as pa
import torch

from .checking.isolation import NotIsolated
from .checking.running import CannotTell, Runner
from .checking.verdict import WAYS_OUT, check_layout
from .collator import PackedCollator


def check_isolation(
    model: torch.nn.Module, collator: Callable[[pa.Table], Mapping[str, Any]] | None = None
) -> None:
    """Raise a `ValueError` unless `model` treats each sequence of a pack as if it were alone.

    It runs the model on two tiny packs, changes one sequence, and looks at the output of another.
    A model that cannot be run, or in which no leak could show yet, fails the check too.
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
    try:
        check_layout(Runner(model), collator or PackedCollator())
    except (NotIsolated, CannotTell) as error:
        raise type(error)(f"{error}. {WAYS_OUT}") from error.__cause__
