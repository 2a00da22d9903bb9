"""One optimizer step: its batches, and the loss that all ranks have had on them."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from .._common.names import NUM_ITEMS
from .batching import Counted
from .breakdown import logits_in
from .mean_loss import NOT_KNOWN, MeanLoss
from .ranks import CPU
from .tensors import moved
from .weighting import Weight, loss_in, scaled, with_loss
from .wrappers import accumulating, device_of, has_collectives

NO_COLUMN = 'to break the figures down, pass a column to Steps, such as by="source"'


@dataclass(eq=False, repr=False)
class Step:
    """One optimizer step. Iterate over it for its batches.

    Attributes:
        number: The steps before it, over all epochs and resumes.
        epoch: From 0.
        tokens: Its tokens in the loss, on all ranks.
        input_tokens: Its real tokens on all ranks, with prompts and without padding. A prefix that
            several sequences share counts once.
        sequences: Its real sequences, on all ranks. Rows that are no packs count as one each.
    """

    number: int
    epoch: int
    tokens: int
    input_tokens: int
    sequences: int
    _tokens_by: dict[Any, int] | None
    _batches: Sequence[Counted]
    _weights: Sequence[Weight]
    _is_mean: bool  # Whether the model's loss must be scaled by each weight's factor.
    _model: torch.nn.Module
    _loss: MeanLoss
    _current: int | None = field(default=None, init=False)  # The batch that the loop is at.
    _has_looped: bool = field(default=False, init=False)

    def __iter__(self) -> Iterator[dict[str, Any]]:
        if not self._has_looped:
            self._loss.begin()
        last, is_done, device = len(self) - 1, False, device_of(self._model)
        try:
            for number, counted in enumerate(self._batches):
                self._current, weight = number, self._weights[number]
                batch = counted.batch | {NUM_ITEMS: weight.num_items}
                with ExitStack() as contexts:
                    contexts.enter_context(accumulating(self._model, number == last))
                    if self._is_mean:
                        hook = partial(_scale_loss, weight.factor)
                        handle = self._model.register_forward_hook(hook, with_kwargs=True)
                        contexts.enter_context(handle)
                    yield batch if device == CPU else moved(batch, device)
            is_done = True
        finally:
            self._current, self._has_looped = None, True
            # If this rank has failed before a backward pass, its peers are inside that pass's
            # all-reduce. Ours would be paired with theirs, and its crash would hide the cause.
            if is_done or last in self._loss.tracked or not has_collectives(self._model):
                self._loss.send()

    def __len__(self) -> int:
        """Its batches on each rank."""
        return len(self._batches)

    def track(self, loss: Any) -> torch.Tensor:
        """Note the loss of the batch that the loop is at, and return it.

        Pass the loss, or the model's whole output, whose logits `loss_by` needs. For a batch that
        holds only padding rows, the result is 0.
        """
        if self._current is None:
            raise RuntimeError("step.track(loss) belongs inside the loop `for batch in step`")
        output = loss
        if (loss := output if torch.is_tensor(output) else loss_in(output)) is None:
            raise TypeError(f"step.track takes a loss, or an output with one, not {output!r:.80}")
        counted = self._batches[self._current]
        loss = loss if counted.real.rows else scaled(loss, 0)
        self._loss.add(self._current, counted, loss, logits_in(output))
        return loss

    @property
    def loss(self) -> float:
        """The mean over all ranks' tokens in the loss, once the loop over its batches has ended."""
        return self._finished_loss().mean()

    @property
    def tokens_by(self) -> dict[Any, int]:
        """Like `tokens`, for each value that the column `by` has in this step."""
        if self._tokens_by is None:
            raise RuntimeError(NO_COLUMN)
        return self._tokens_by

    @property
    def loss_by(self) -> dict[Any, float]:
        """The mean cross-entropy of each value of `by` that has a token in this step's loss."""
        if self._tokens_by is None:
            raise RuntimeError(NO_COLUMN)
        return self._finished_loss().means_by()

    def _finished_loss(self) -> MeanLoss:
        if not self._has_looped:
            raise RuntimeError(NOT_KNOWN)
        return self._loss


def _scale_loss(factor: float, model: Any, inputs: Any, keywords: Any, output: Any) -> Any:
    """A hook, so that the loss is weighted whether or not the user passes it through `track`."""
    if (loss := loss_in(output)) is None:
        return None
    if NUM_ITEMS not in keywords:  # The user may be weighting it by hand, or not at all.
        raise ValueError(
            "Steps weights this model's loss, which needs the call model(**batch) with the whole "
            "batch. To weight the loss yourself, pass own_loss=True to Steps"
        )
    return with_loss(output, scaled(loss, factor))
