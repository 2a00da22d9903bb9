"""Groups batches into optimizer steps whose loss is the mean over all of their scored tokens."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

import torch
import torch.distributed as dist

from .._common.checks import true_or_false, whole_number
from .._common.names import IGNORED, LABELS, SHIFT_LABELS
from .labels import AVERAGES, OWN_TERM, PAIRS, UNSHIFTED, marked, marks_of

_OWN_LOSS = "pass own_loss=True, and divide your sum over the tokens by num_items_in_batch"


def optimizer_steps(
    batches: Iterable[Mapping[str, Any]],
    grad_accum: int = 1,
    group: Any = None,
    *,
    own_loss: bool = False,
) -> Iterator[list[dict[str, Any]]]:
    """Yield the batches of each optimizer step, each with `num_items_in_batch` added.

    Call `model(**batch).loss.backward()` on each. Under DDP or FSDP, which average the ranks'
    gradients, the step then has the gradient of the mean loss over all ranks' scored tokens. No
    batch is read ahead, so a state that is taken after a step is right.

    >>> batches = [{"labels": torch.tensor([[-100, 6, 7]])}, {"labels": torch.tensor([[-100, 8]])}]
    >>> (step,) = optimizer_steps(batches, 2)
    >>> [batch["num_items_in_batch"] for batch in step]
    [3.0, 3.0]

    Args:
        batches: Collated batches. Every rank must have the same number.
        grad_accum: The batches in a step. The last step may have fewer.
        group: The ranks whose gradients are averaged. By default all, if there is a process group.
        own_loss: You weight the loss yourself. Otherwise a model is refused whose own loss would
            depend on how a step is cut into batches.
    """
    options = whole_number("grad_accum", grad_accum), group, true_or_false("own_loss", own_loss)
    return _steps(batches, *options)


def _steps(
    batches: Iterable[Mapping[str, Any]], grad_accum: int, group: Any, own_loss: bool
) -> Iterator[list[dict[str, Any]]]:
    is_distributed = dist.is_available() and dist.is_initialized()
    unread, ranks = iter(batches), dist.get_world_size(group) if is_distributed else 1
    steps = scored = 0
    while step := list(islice(unread, grad_accum)):
        count = sum(map(_targets, step))
        if not own_loss:
            _check_loss(marks_of(step[0]), grad_accum, ranks)
        count = _summed(count, group) if is_distributed else count
        steps, scored = steps + 1, scored + count
        # A step that scores nothing has the loss 0 / 1, and not 0 / 0. The count is no tensor,
        # since FSDP's mixed precision would round that.
        yield [_counted(batch, max(1, count) / ranks, own_loss) for batch in step]
    if steps > 1 and not scored:  # One alone may be a resumed epoch's last, of repeats.
        raise ValueError(
            f"none of these {steps:,} steps scored a token, so the model has learned nothing; look "
            "at the labels and masks of the data"
        )


def _check_loss(marks: frozenset[str], grad_accum: int, ranks: int) -> None:
    if AVERAGES in marks and grad_accum * ranks > 1:
        raise ValueError(
            "this model ignores num_items_in_batch, so its loss would depend on the accumulation "
            f"and the number of ranks. Use SplitTrainer, which corrects that, or {_OWN_LOSS}"
        )
    if OWN_TERM in marks and grad_accum > 1:
        raise ValueError(
            "this model adds a term of its own to each batch's loss, such as a router's, which "
            f"grad_accum={grad_accum} would count {grad_accum} times. Use SplitTrainer, which "
            f"corrects that, or {_OWN_LOSS}, and that term by the number of batches"
        )


def _counted(batch: Mapping[str, Any], count: float, own_loss: bool) -> dict[str, Any]:
    kept = frozenset() if own_loss else marks_of(batch) & {PAIRS}
    labels = {LABELS: marked(batch[LABELS], kept)} if LABELS in batch else {}
    return {**batch, **labels, "num_items_in_batch": count}


def _summed(count: int, group: Any) -> int:
    """Over the ranks, on the CPU if their backend can, or else on its own kind of device."""
    devices = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]
    total = torch.tensor(count, device="cpu" if "cpu" in devices else devices[0])
    dist.all_reduce(total, group=group)
    return int(total)


def _targets(batch: Mapping[str, Any]) -> int:
    if SHIFT_LABELS in batch:
        return int((batch[SHIFT_LABELS] != IGNORED).sum())
    labels = batch.get(LABELS) if isinstance(batch, Mapping) else None
    if not (torch.is_tensor(labels) and labels.dim() == 2):
        raise ValueError(
            "optimizer_steps counts the tokens in each batch's 'labels', which must be a tensor "
            "of rows x width; pass collate_fn=PackedCollator.for_model(model) to the loader"
        )
    targets = labels if UNSHIFTED in marks_of(batch) else labels[:, 1:]
    return int((targets != IGNORED).sum())
