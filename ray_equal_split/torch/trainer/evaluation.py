"""Evaluation on splits: every row counts once, however the rows were padded and batched."""

import warnings
from collections.abc import Generator, Iterator
from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply
from transformers import Trainer

from ..._common.names import IGNORED, LABELS
from ..._ray import slice_rows
from ...split import SplitIterator
from .._compat import private_attribute, replaced
from ..loader import SplitLoader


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


class SplitEvaluation(Trainer):
    """The Trainer's own loop, with losses weighted by what they are over, and no repeats."""

    _evaluation: Evaluation | None = None

    def predict(self, test_dataset: Any, *others: Any, **options: Any) -> Any:
        split = test_dataset.options if isinstance(test_dataset, SplitIterator) else None
        if split and (split.layout.shards > 1 or not split.deterministic):
            warnings.warn(
                "predictions come step by step and rank by rank, not in the dataset's order; to "
                "match them to rows, use label_ids, or have the model return an id of each row",
                stacklevel=2,
            )
        return super().predict(test_dataset, *others, **options)

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        how = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(*how)
        evaluation, metrics = Evaluation(dataloader, self.accelerator), self.compute_metrics
        if metrics and self.args.batch_eval_metrics:  # Only Accelerate's loaders say when they end.
            metrics = partial(_with_last_step, metrics, dataloader)
        during = {"gather_function": evaluation.gather, "compute_metrics": metrics}
        with (
            replaced(self, _evaluation=evaluation, **during),
            replaced(self.args, average_tokens_across_devices=False),
        ):
            output: Any = super().evaluation_loop(*how)
        totals = evaluation.totals()
        self._weigh_own_metrics(totals[:, 1])
        loss, weight, rows = totals.sum(0)
        if (name := f"{metric_key_prefix}_loss") in output.metrics:
            output.metrics[name] = float(loss / weight)
        if (summary := dataloader.dataset.split.summary()) and summary.total_dropped:
            warnings.warn(
                f"{description.lower()} left out {summary.total_dropped:,} rows, which do not "
                'divide among the ranks; split this dataset with remainder="pad"',
                stacklevel=2,
            )
        return output._replace(num_samples=round(float(rows)))

    def _weigh_own_metrics(self, weights: torch.Tensor) -> None:
        """For a trainer that keeps a mean for each step, over so many tokens."""

    def prediction_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        if not (evaluation := self._evaluation):
            return super().prediction_step(model, inputs, *others, **options)
        weight: torch.Tensor | int = evaluation.loader.rows
        labels = inputs.get(LABELS)
        if torch.is_tensor(labels) and labels.dim() > 1 and not labels.is_floating_point():
            if private_attribute(self, "_loss_shifts_labels", "transformers"):
                labels = labels[..., 1:]
            weight = (inputs.get("shift_labels", labels) != IGNORED).sum()
        elif torch.is_tensor(labels) and labels.dim():
            weight = len(labels) if labels.is_floating_point() else (labels != IGNORED).sum()
        outputs = super().prediction_step(model, inputs, *others, **options)
        evaluation.add(outputs[0], weight)
        return outputs

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        count = super()._get_num_items_in_batch(batch_samples, device)
        if count is None:
            return None
        # In evaluation it is this rank's own, and tensor parallel ranks each score all of them.
        count = torch.as_tensor(count * self.get_tp_size() if self._evaluation else count)
        return torch.where(count > 0, count, 1)  # Or a step of repeats alone has a loss of 0 / 0.


def _with_last_step(compute: Any, loader: EvaluationLoader, outputs: Any, **_: Any) -> Any:
    return compute(outputs, compute_result=loader.is_last)
