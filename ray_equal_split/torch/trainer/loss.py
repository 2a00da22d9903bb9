"""Weights each batch's loss in a Trainer, so that accumulation and padding rows change no step."""

import copy
from collections.abc import Iterator, Mapping
from typing import Any

import torch
from transformers import Trainer

from ..._common.names import ATTENTION_MASK
from .._compat import private_attribute, replaced
from ..batching import Real
from ..labels import AVERAGES, OWN_TERM, PAIRS, PAIRS_REFUSED, marks_of
from ..weighting import scaled, targets_in, weights_of, without_targets
from .loaders import NO_ROWS, TrainerLoader


class SplitLoss(Trainer):
    """Gives each batch of a step a factor for its loss.

    Attributes:
        _real: Of the batch that is being trained on.
    """

    _split_loader: TrainerLoader | None = None
    _real: Real | None = None
    _step: Mapping[int, tuple[Real, float]] = {}  # With its factor, by the id of each batch.

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, *others: Any, **options: Any
    ) -> Any:
        if (loader := self._split_loader) is None:
            return super().get_batch_samples(epoch_iterator, num_batches, *others, **options)
        reals: list[Real] = []

        def noted() -> Iterator[Any]:
            for batch in iter(lambda: next(epoch_iterator, None), None):
                reals.append(loader.real)
                yield batch if loader.real.rows else without_targets(batch)
            # Without a length, an older Trainer would carry a short last step into the next epoch.
            while reals and loader.split.options.global_batch:
                reals.append(NO_ROWS)
                yield copy.copy(without_targets(batch))

        count: Any
        batches, count = super().get_batch_samples(noted(), num_batches, *others, **options)
        if not batches:  # Without a length, the Trainer would go on asking until max_steps.
            self.control.should_epoch_stop = True
            return batches, count
        factors = [float(real.rows > 0) for real in reals]
        marks = self._loss_marks(batches[0])
        if marks & {AVERAGES, OWN_TERM} or (count is None and loader.split.options.layout.pads):
            count, factors = None, self._factors(batches, reals)
        self._step = dict(zip(map(id, batches), zip(reals, factors, strict=True), strict=True))
        return batches, count

    def _loss_marks(self, batch: Any) -> frozenset[str]:
        """What is known of the loss that `compute_loss` returns."""
        raise NotImplementedError

    @property
    def _has_stock_loss(self) -> bool:
        is_own = type(self).compute_loss is not SplitLoss.compute_loss
        return not is_own and self.compute_loss_func is None

    def _factors(self, batches: list[Any], reals: list[Real]) -> list[float]:
        """Given no count, the Trainer averages the batches' mean losses over batches and ranks."""
        own = [self._items_in(batch, real.rows) for batch, real in zip(batches, reals, strict=True)]
        totals = self.accelerator.gather(torch.tensor([sum(own)], device=self.args.device))
        weights = weights_of(own, int(totals.sum()), len(own) * len(totals), is_mean=True)
        return [weight.factor for weight in weights]

    def _items_in(self, batch: Any, rows: int) -> int:
        """How many tokens or rows a batch's mean loss is over."""
        targets = targets_in(batch, private_attribute(self, "_loss_shifts_labels", "transformers"))
        return targets if rows and targets is not None else rows

    def _track_num_input_tokens(self, inputs: Any) -> None:
        """The Trainer finds padding by a mask or by its token id, and packs show it by neither."""
        tokens = self._real.tokens if self._real else None
        if tokens is not None and self.args.include_num_input_tokens_seen == "non_padding":
            inputs = {**inputs, ATTENTION_MASK: torch.tensor(tokens)}
        super()._track_num_input_tokens(inputs)

    def training_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        self._real, factor = self._step.get(id(inputs), (None, 1.0))
        if factor == 1:
            return super().training_step(model, inputs, *others, **options)
        usual = self.compute_loss

        def weighted(*arguments: Any, **how: Any) -> Any:
            return scaled(usual(*arguments, **how), factor)

        with replaced(self, compute_loss=weighted):
            return super().training_step(model, inputs, *others, **options)

    def compute_loss(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        if PAIRS in marks_of(inputs) and self.compute_loss_func is None:
            raise ValueError(PAIRS_REFUSED)
        return super().compute_loss(model, inputs, *others, **options)
