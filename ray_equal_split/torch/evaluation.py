"""Evaluation on splits: every row counts once, however the rows were padded and batched."""

from collections.abc import Generator, Iterator
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply

from .._ray import slice_rows
from .loader import SplitLoader


class EvaluationLoader(SplitLoader):
    """Leaves out the repeats that fill up a split.

    A batch of nothing else keeps one row, since every rank must run the model at every step.
    """

    rows = 0  # The current batch's own.
    is_last = False

    def __iter__(self) -> Generator[Any, None, None]:  # type: ignore[override]
        self._own_rows: list[int] = []
        batches = super().__iter__()
        ahead = next(batches, None)
        while (batch := ahead) is not None:
            ahead = next(batches, None)
            self.rows, self.is_last = self._own_rows.pop(0), ahead is None
            yield batch

    def _prepare(self, blocks: Iterator[Any]) -> Iterator[tuple[Any, int]]:
        return super()._prepare(self._without_repeats(blocks))

    def _without_repeats(self, blocks: Iterator[Any]) -> Iterator[Any]:
        done = 0
        for block in blocks:
            own = min(len(block), self.dataset.split.real_rows - done)
            self._own_rows.append(own)
            done += own
            yield slice_rows(block, 0, max(1, own))


class Evaluation:
    """One pass of a Trainer over an `EvaluationLoader`."""

    def __init__(self, loader: EvaluationLoader, accelerator: Accelerator) -> None:
        self.loader, self._accelerator = loader, accelerator
        self._replicas = loader.dataset.split.options.replicas
        self._steps: list[torch.Tensor] = []  # Each one's summed loss, weight and rows.
        self._loss_is_next = False

    def add(self, loss: torch.Tensor | None, weight: torch.Tensor | int) -> None:
        """Count a batch's mean loss, which is over `weight` tokens or rows."""
        step = torch.zeros(3, device=self._accelerator.device)
        step[2] = self.loader.rows
        if loss is not None and self.loader.rows:
            step[1] = weight
            step[0] = torch.where(step[1] > 0, loss.detach().float().mean() * step[1], 0)
        self._steps.append(step)
        self._loss_is_next = loss is not None

    def gather(self, outputs: Any) -> Any:
        """All ranks' outputs for this step, without those of repeats and of replicas."""
        if self._loss_is_next:  # The Trainer repeats it, to have one for each row of a full batch.
            self._loss_is_next, outputs = False, outputs[: max(1, self.loader.rows)]
        return recursively_apply(self._gather_tensor, outputs)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, tensor = self._accelerator, torch.atleast_1d(tensor)
        own = torch.tensor([len(tensor) if self.loader.rows else 0], device=tensor.device)
        sizes = accelerator.gather(own).tolist()
        padded = accelerator.gather(accelerator.pad_across_processes(tensor, dim=0))
        ranks = [part[:size] for part, size in zip(padded.chunk(len(sizes)), sizes, strict=True)]
        return torch.cat(ranks[:: self._replicas])

    def totals(self) -> torch.Tensor:
        """For each step, over all shards: the summed loss, its weight, and the rows."""
        if not self._steps:
            return torch.zeros(0, 3, dtype=torch.float64)
        ranks = self._accelerator.gather(torch.stack(self._steps)[None])
        return ranks.cpu().double().sum(0) / self._replicas
