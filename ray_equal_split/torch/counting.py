"""Adds up a step's counts over the ranks, and checks that they all are in the same phase."""

import hashlib
import json
from typing import Any, NamedTuple

import numpy as np
import torch

from ..split.errors import OtherChange
from ..split.phases import Phase
from .batching import Counted
from .breakdown import Breakdown, Values
from .ranks import ranks_in, summed


class StepCounts(NamedTuple):
    """The gradient is averaged over the `items`, so only those count every replica."""

    items: int
    tokens: int
    input_tokens: int
    sequences: int
    tokens_by: dict[Any, int]
    input_tokens_by: dict[Any, int]


def count_step(
    batches: list[Counted],
    phase: Phase,
    values: Values | None,
    group: Any,
    copies: int,
    device: torch.device,
) -> StepCounts:
    """It takes one all-reduce, and more only in a step in which some rank sees a new value.

    `phase` begins with this step. The coordinator has refused it to a rank with no `batches`.
    """
    breakdowns = [batch.by for batch in batches if batch.by]
    unknown = values.unknown(breakdowns) if values else set()
    counts = [(b.items, b.targets or 0, b.inputs, b.real.sequences) for b in batches]
    marks = _marks_of(phase)
    own = [
        *map(sum, zip((0, 0, 0, 0), *counts, strict=True)),
        *(not batches, len(unknown)),
        *marks,
        *(mark**2 for mark in marks),
        *_by_value(values, [] if unknown else breakdowns),
    ]
    totals = list(map(int, summed(own, group, device)))
    items, tokens, inputs, sequences, refused, new = totals[:6]
    sums, squares, by_value = totals[6:8], totals[8:10], totals[10:]
    # Numbers are all equal just if their variance is 0, which every rank can tell from two sums.
    if refused or [total**2 for total in sums] != [ranks_in(group) * n for n in squares]:
        raise OtherChange(
            f"the ranks have not all made the same change before this step: this one has made "
            f"{phase or 'none'}. Call steps.change() on every rank, with the same values"
        )
    if values and new:
        values.learn(unknown, group, device)
        by_value = list(map(int, summed(_by_value(values, breakdowns), group, device)))
    tokens_by, inputs_by = {}, {}
    for value, place in values.places.items() if values else ():
        if any(found := by_value[2 * place : 2 * place + 2]):
            tokens_by[value], inputs_by[value] = (count // copies for count in found)
    tokens, inputs, sequences = tokens // copies, inputs // copies, sequences // copies
    return StepCounts(items, tokens, inputs, sequences, tokens_by, inputs_by)


def _marks_of(phase: Phase) -> list[int]:
    """Two hashes, so small that sums of their squares are exact."""
    if not phase:
        return [0, 0]
    values = json.loads(json.dumps(phase), parse_int=float)  # The weight 1 is the weight 1.0.
    digest = hashlib.sha256(json.dumps(values, sort_keys=True).encode()).digest()
    return np.frombuffer(digest, "<u2", 2).tolist()


def _by_value(values: Values | None, breakdowns: list[Breakdown]) -> list[float]:
    """The targets and the input tokens of each known value."""
    if not values:
        return []
    sums = np.zeros((len(values.places), 2))
    for each in breakdowns:
        sums[values.places_of(each)] += np.transpose([each.targets, each.inputs])
    return sums.ravel().tolist()
