"""Evaluation on splits: every row counts once, however the rows were padded and batched."""

from functools import partial
from typing import Any

import torch
from accelerate import Accelerator
from accelerate.utils import recursively_apply

from .._compat import replaced
from .loaders import EvaluationLoader
from .loss import SplitLoss


class Evaluation:
    """One pass of a Trainer over an `EvaluationLoader`."""

    def __init__(self, loader: EvaluationLoader, accelerator: Accelerator) -> None:
        self.loader, self._accelerator = loader, accelerator
        self._replicas = loader.split.options.copies
        self._steps: list[torch.Tensor] = []  # Each one's summed loss, weight and rows.
        self._loss_is_next = False

    def add(self, loss: torch.Tensor | None, weight: int) -> None:
        """Count a batch's mean loss, which is over `weight` tokens or rows."""
        step = torch.zeros(3, device=self._accelerator.device)
        step[2] = self.loader.real.rows
        if loss is not None and self.loader.real.rows:
            step[1] = weight
            step[0] = torch.where(step[1] > 0, loss.detach().float().mean() * step[1], 0)
        self._steps.append(step)
        self._loss_is_next = loss is not None

    def gather(self, outputs: Any) -> Any:
        """All ranks' outputs for this step, without those of repeats and of replicas."""
        if self._loss_is_next:  # The Trainer repeats it, to have one for each row of a full batch.
            self._loss_is_next = False
            outputs = outputs[: max(1, self.loader.real.rows)]
        return recursively_apply(self._gather_tensor, outputs)

    def _gather_tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        accelerator, tensor = self._accelerator, torch.atleast_1d(tensor)
        own = torch.tensor([len(tensor) if self.loader.real.rows else 0], device=tensor.device)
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


class SplitEvaluation(SplitLoss):
    """The Trainer's own loop, with losses weighted by what they are over, and no repeats."""

    _evaluation: Evaluation | None = None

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
        evaluation = Evaluation(dataloader, self.accelerator)
        metrics = self.compute_metrics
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
            if not weight:
                raise ValueError(
                    f"{description.lower()} had no token in the loss; look at the labels and masks"
                )
            output.metrics[name] = float(loss / weight)
        return output._replace(num_samples=round(float(rows)))

    def _weigh_own_metrics(self, weights: torch.Tensor) -> None:
        """For a trainer that keeps a mean for each step, over so many tokens."""

    def prediction_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        if not (evaluation := self._evaluation):
            return super().prediction_step(model, inputs, *others, **options)
        weight = self._items_in(inputs, evaluation.loader.real.rows)
        outputs = super().prediction_step(model, inputs, *others, **options)
        evaluation.add(outputs[0], weight)
        return outputs

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        count = super()._get_num_items_in_batch(batch_samples, device)
        if count is None:
            return None
        # In evaluation it is this rank's own, and tensor parallel ranks each score all of them.
        count = torch.as_tensor(count * self.get_tp_size() if self._evaluation else count)
        count = torch.where(count > 0, count, 1)  # Or a step of repeats alone has a loss of 0 / 0.
        return count if count.dim() else count.item()  # FSDP's mixed precision rounds a tensor.


def _with_last_step(compute: Any, loader: EvaluationLoader, outputs: Any, **_: Any) -> Any:
    return compute(outputs, compute_result=loader.is_last)
