"""Finds out, by running a model, how its loss depends on `num_items_in_batch`."""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import torch

from ..._common.names import IGNORED, LABELS, NUM_ITEMS
from ..labels import AVERAGES, OWN_TERM
from ..weighting import loss_in, targets_in, without_marks
from .running import CannotTell, Runner

# Powers of two, so that dividing by them rounds nothing, in a range that float16 can hold.
_FEW, _MANY = 2**2, 2**14


def loss_marks(run: Runner, collate: Any, rows: pa.Table, training: bool) -> frozenset[str]:
    """Marks for what the loss does besides dividing a sum over the targets by that count.

    A model that returns no loss has none, since the user then computes it.
    """
    if not run.takes(LABELS):
        return frozenset()

    def loss_of(batch: Mapping[str, Any], count: int) -> float | None:
        batch = without_marks(batch, own_loss=True) | {NUM_ITEMS: count}
        if targets_in(batch) == 0:  # A real row may have none.
            batch[LABELS] = torch.zeros_like(batch[LABELS])
        loss = loss_in(run(batch))
        return None if loss is None else run.largest(float(loss.float().mean()))

    batch = collate(rows)
    with run.in_mode(training):
        few, many = loss_of(batch, _FEW), loss_of(batch, _MANY)
        if few is None or many is None:
            return frozenset()
        if not run.takes(NUM_ITEMS):
            raise CannotTell(f"{run.name} returns a loss, but does not take {NUM_ITEMS}")
        if not (few > 0 and many >= 0):
            raise CannotTell(f"{run.name} has the loss {few} on a small batch")
        if many < few / 2:
            is_only_divided = abs(many * _MANY / _FEW - few) < few / 20
            marks = set() if is_only_divided else {OWN_TERM}
        elif 0.7 < (loss_of(collate(pa.concat_tables([rows] * 2)), _FEW) or 0) / few < 1.4:
            marks = {AVERAGES}
        else:
            raise CannotTell(
                f"the loss of {run.name} is neither a mean nor a sum that is divided by {NUM_ITEMS}"
            )
    return frozenset(marks)


def shifts_labels(run: Runner, batch: Mapping[str, Any]) -> bool:
    """Whether the first label of a row is no target, as in a causal model."""
    labels = batch.get(LABELS)
    if not torch.is_tensor(labels) or labels.dim() != 2 or labels.is_floating_point():
        return True
    second = torch.full_like(labels, IGNORED)
    second[:, 1:2] = 0
    both = second.clone()
    both[:, 0] = 1
    with run.in_mode(training=False):
        without, with_first = (loss_in(run({**batch, LABELS: given})) for given in (second, both))
    return without is None or with_first is None or torch.allclose(without, with_first, rtol=1e-3)
