"""The mean loss of a model over a split."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from .._common.names import NUM_ITEMS
from ..split.consumer.iterator import SplitIterator
from ..split.consumer.reading import Batching
from ..split.messages import EVERY_ROW, LoopPlan
from .batching import Collate, Counted
from .breakdown import Values, logits_in
from .checking.running import left_as_it_was
from .feed import Feed
from .labels import OWN_TERM, PAIRS, PAIRS_REFUSED, marks_of
from .ranks import summed
from .tensors import moved
from .weighting import loss_in
from .wrappers import device_of


def validation_loss(
    split: SplitIterator,
    model: torch.nn.Module,
    batch_size: int = 1,
    *,
    by: str | None = None,
    collate_fn: Collate | None = None,
    group: Any = None,
    check_isolation: bool = True,
) -> Any:
    """The mean loss over the targets of a split. Every rank calls it, and gets the same.

    Each call reads the rows of the split's first epoch, and each row counts once at any world size.
    The model's mode and the random state are kept.

    Args:
        by: A per-sequence column, such as `source`. The result is then a dict with the mean loss
            of each of its values.
        collate_fn: By default, `PackedCollator.for_model(model)`.
        group: The ranks that read the splits. By default all.
        check_isolation: As for `Steps`. A model is checked once, however often it is validated.
    """
    feed = Feed(model, batch_size, collate_fn, group, check_isolation, by, modes=(False,))
    feed.copies_of(split)

    def prepare(tables: Iterator[pa.Table]) -> Iterator[tuple[pa.Table, int]]:
        return ((table, len(table)) for table in tables)

    totals = defaultdict[Any, np.ndarray](lambda: np.zeros(2))  # The summed loss, and its items.
    with left_as_it_was(model):
        for table in split.read_tables(Batching(batch_size), prepare, LoopPlan(EVERY_ROW)):
            batcher = feed.batcher_for(table)
            for counted in batcher(table):
                if PAIRS in marks_of(counted.batch):
                    raise ValueError(PAIRS_REFUSED)
                if counted.by:
                    found = counted.by.values, _losses_by(model, counted), counted.by.targets
                    for value, loss, targets in zip(*found, strict=True):
                        totals[value] += loss, targets
                else:
                    has_own_term = OWN_TERM in batcher.marks
                    totals[None] += _summed_loss(model, counted, has_own_term), counted.items
    values, device = Values(by or ""), device_of(model)
    if by:
        values.learn(set(totals), group, device)
    names = list(values.places) if by else [None]
    sums = summed([number for value in names for number in totals[value].tolist()], group, device)
    pairs = zip(names, sums[::2], sums[1::2], strict=True)
    if not (means := {value: total / items for value, total, items in pairs if items}):
        raise ValueError(
            "the validation data has no token in the loss; look at its labels and masks"
        )
    return means if by else means[None]


def _losses_by(model: torch.nn.Module, counted: Counted) -> list[float]:
    assert counted.by
    batch = moved(counted.batch, device_of(model)) | {NUM_ITEMS: max(1, counted.items)}
    if (logits := logits_in(model(**batch))) is None:
        raise TypeError("validation_loss(by=) needs a model whose output has its logits")
    return counted.by.losses(logits).tolist() if counted.targets else [0.0] * len(counted.by.values)


def _summed_loss(model: torch.nn.Module, counted: Counted, has_own_term: bool) -> float:
    """Given the batch's own count, a model returns the mean whether or not it heeds that count."""
    batch, items = moved(counted.batch, device_of(model)), counted.items

    def loss_over(count: int) -> float:
        return _loss_of(model(**batch | {NUM_ITEMS: max(1, count)}))

    mean = loss_over(items)
    if has_own_term:  # Twice the count halves the mean, and leaves a router's term as it is.
        mean = 2 * (mean - loss_over(2 * items))
    return mean * items if items else 0.0


def _loss_of(output: Any) -> float:
    if (loss := loss_in(output)) is None:
        raise TypeError("validation_loss needs a model that returns its loss for model(**batch)")
    return float(loss)
