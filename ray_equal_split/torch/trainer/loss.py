"""Weights each batch's loss in a Trainer, so that accumulation and repeats change no step."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import Trainer

from ..._common.names import IGNORED, LABELS, SHIFT_LABELS
from .._compat import private_attribute, replaced
from ..labels import AVERAGES, OWN_TERM, PAIRS, PAIRS_REFUSED, marks_of
from .loaders import Real, TrainerLoader


class SplitLoss(Trainer):
    """Gives each batch of a step a factor for its loss.

    Attributes:
        _real: Of the batch that is being trained on.
    """

    _split_loader: TrainerLoader | None = None
    _real: Real | None = None
    _step: Mapping[int, tuple[Real, float]] = {}  # With its factor, by the id of each batch.

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *others: Any, **options: Any) -> Any:
        if (loader := self._split_loader) is None:
            return super().get_batch_samples(epoch_iterator, *others, **options)
        reals: list[Real] = []

        def noted() -> Iterator[Any]:
            for batch in iter(lambda: next(epoch_iterator, None), None):
                reals.append(loader.real)
                yield batch if loader.real.rows else _unscored(batch)

        count: Any
        batches, count = super().get_batch_samples(noted(), *others, **options)
        if not batches:  # Without a length, the Trainer would go on asking until max_steps.
            self.control.should_epoch_stop = True
            return batches, count
        factors = [float(real.rows > 0) for real in reals]
        marks = marks_of(batches[0]) if self._has_stock_loss else frozenset()
        if AVERAGES in marks or (count is None and loader.split.options.layout.pads):
            count, factors = None, self._shares(batches, reals)
        elif OWN_TERM in marks and count is not None:
            ranks = self.args.world_size // self.get_tp_size()
            parts = len(batches) * (ranks if self.args.average_tokens_across_devices else 1)
            count = count / parts
            factors = [factor / parts for factor in factors]
        self._step = dict(zip(map(id, batches), zip(reals, factors, strict=True), strict=True))
        return batches, count

    @property
    def _has_stock_loss(self) -> bool:
        is_own = type(self).compute_loss is not SplitLoss.compute_loss
        return not is_own and self.compute_loss_func is None

    def _shares(self, batches: list[Any], reals: list[Real]) -> list[float]:
        """For losses that are means, of which the Trainer takes the mean over batches and ranks."""
        sizes = [self._items_in(b, real.rows) for b, real in zip(batches, reals, strict=True)]
        totals = self.accelerator.gather(torch.tensor([sum(sizes)], device=self.args.device))
        return [size * len(sizes) * len(totals) / max(1, int(totals.sum())) for size in sizes]

    def _items_in(self, batch: Any, rows: int) -> int:
        """How many tokens or rows a batch's mean loss is over."""
        labels = batch.get(LABELS) if isinstance(batch, Mapping) else None
        if not (rows and torch.is_tensor(labels) and labels.dim()):
            return rows
        if labels.is_floating_point():
            return len(labels)
        if labels.dim() > 1 and private_attribute(self, "_loss_shifts_labels", "transformers"):
            labels = labels[..., 1:]
        return int((batch.get(SHIFT_LABELS, labels) != IGNORED).sum())

    def training_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        self._real, factor = self._step.get(id(inputs), (None, 1.0))
        if factor == 1:
            return super().training_step(model, inputs, *others, **options)
        usual = self.compute_loss

        def weighted(*arguments: Any, **how: Any) -> Any:
            loss = usual(*arguments, **how)
            return (loss if factor else loss.nan_to_num()) * factor

        with replaced(self, compute_loss=weighted):
            return super().training_step(model, inputs, *others, **options)

    def compute_loss(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        if PAIRS in marks_of(inputs) and self.compute_loss_func is None:
            raise ValueError(PAIRS_REFUSED)
        return super().compute_loss(model, inputs, *others, **options)


def _unscored(batch: Any) -> Any:
    """A batch of repeats alone, whose labels must not count among the step's."""
    labels = batch.get(LABELS) if isinstance(batch, Mapping) else None
    if not torch.is_tensor(labels) or labels.is_floating_point():
        return batch
    return {**batch, LABELS: torch.full_like(labels, IGNORED)} if labels.dim() > 1 else batch
