"""Groups batches into optimizer steps whose loss is the mean over all of their scored tokens."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist

from .._common.checks import whole_number
from .._common.names import IGNORED, LABELS, SHIFT_LABELS


def optimizer_steps(
    batches: Iterable[Mapping[str, Any]], grad_accum: int = 1, group: Any = None
) -> Iterator[list[dict[str, Any]]]:
    """Yield the batches of each optimizer step, each with `num_items_in_batch` added.

    Call `model(**batch).loss.backward()` on each. Under DDP or FSDP, which average the ranks'
    gradients, the step then has the gradient of the mean loss over all ranks' scored tokens. No
    batch is read ahead, so a state that is taken after a step is right.

    >>> batches = [{"labels": torch.tensor([[-100, 6, 7]])}, {"labels": torch.tensor([[-100, 8]])}]
    >>> (step,) = optimizer_steps(batches, 2)
    >>> [batch["num_items_in_batch"].item() for batch in step]
    [3.0, 3.0]

    Args:
        batches: Collated batches for a causal model. Every rank must have the same number.
        grad_accum: The batches in a step. The last step may have fewer.
        group: The ranks whose gradients are averaged. By default all, if there is a process group.
    """
    return _steps(batches, whole_number("grad_accum", grad_accum), group)


def _steps(
    batches: Iterable[Mapping[str, Any]], grad_accum: int, group: Any
) -> Iterator[list[dict[str, Any]]]:
    unread = iter(batches)
    while step := list(islice(unread, grad_accum)):
        count, ranks = torch.stack(list(map(_targets, step))).sum(), 1
        if dist.is_available() and dist.is_initialized():
            total = count.cuda() if dist.get_backend(group) == "nccl" else count
            dist.all_reduce(total, group=group)
            count, ranks = total.to(count.device), dist.get_world_size(group)
        # A step that scores nothing has the loss 0 / 1, and not 0 / 0.
        per_rank = count.clamp(min=1) / ranks
        yield [{**batch, "num_items_in_batch": per_rank} for batch in step]


def _targets(batch: Mapping[str, Any]) -> torch.Tensor:
    if SHIFT_LABELS in batch:
        return (batch[SHIFT_LABELS] != IGNORED).sum()
    labels = batch.get(LABELS) if isinstance(batch, Mapping) else None
    if not (torch.is_tensor(labels) and labels.dim() == 2):
        raise ValueError(
            "optimizer_steps counts the tokens in each batch's 'labels', which must be a tensor "
            "of rows x width; pass collate_fn=PackedCollator.for_model(model) to the loader"
        )
    return (labels[:, 1:] != IGNORED).sum()
