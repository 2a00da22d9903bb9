"""Groups batches into optimizer steps whose loss is the mean over all of their scored tokens."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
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
    unread, steps, scored = iter(batches), 0, 0
    while step := list(islice(unread, grad_accum)):
        if not own_loss:
            check_loss(marks_of(step[0]), accumulates=grad_accum > 1, is_shared=ranks_in(group) > 1)
        (count,) = map(int, summed([sum(map(targets_in, step))], group))
        steps, scored = steps + 1, scored + count
        yield [for_weighting(batch, own_loss) | weight_of(count, group) for batch in step]
    check_scored(steps, scored)


def check_scored(steps: int, scored: int) -> None:
    if steps > 1 and not scored:  # One alone may be a resumed epoch's last, of repeats.
        raise ValueError(
            f"none of these {steps:,} steps scored a token, so the model has learned nothing; look "
            "at the labels and masks of the data"
        )


def check_loss(marks: frozenset[str], accumulates: bool, is_shared: bool) -> None:
    """Refuse a model whose loss would depend on how a step is cut into batches and ranks."""
    if AVERAGES in marks and (accumulates or is_shared):
        raise ValueError(
            "this model ignores num_items_in_batch, so its loss would depend on the accumulation "
            f"and the number of ranks. Use SplitTrainer, which corrects that, or {_OWN_LOSS}"
        )
    if OWN_TERM in marks and accumulates:
        raise ValueError(
            "this model adds a term of its own to each batch's loss, such as a router's, which a "
            "step of several batches would count several times. Use SplitTrainer, which corrects "
            f"that, or {_OWN_LOSS}, and that term by the number of batches"
        )


def for_weighting(batch: Mapping[str, Any], own_loss: bool) -> dict[str, Any]:
    """The batch, without the marks that `check_loss` has dealt with."""
    kept = frozenset() if own_loss else marks_of(batch) & {PAIRS}
    return {**batch, LABELS: marked(batch[LABELS], kept)} if LABELS in batch else dict(batch)


def weight_of(tokens: int, group: Any) -> dict[str, float]:
    """For each batch of a step in which the ranks of `group` score so many `tokens`.

    A step that scores nothing has the loss 0 / 1, and not 0 / 0. The count is no tensor, since
    FSDP's mixed precision would round that.
    """
    return {"num_items_in_batch": max(1, tokens) / ranks_in(group)}


def ranks_in(group: Any) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def summed(numbers: Sequence[float], group: Any) -> list[float]:
    """Over the ranks, on the CPU if their backend can, or else on its own kind of device."""
    if ranks_in(group) == 1:
        return list(numbers)
    devices = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]
    device = "cpu" if "cpu" in devices else devices[0]
    totals = torch.tensor(numbers, dtype=torch.float64, device=device)
    dist.all_reduce(totals, group=group)
    return totals.tolist()


def targets_in(batch: Mapping[str, Any]) -> int:
    if SHIFT_LABELS in batch:
        return int((batch[SHIFT_LABELS] != IGNORED).sum())
    labels = batch.get(LABELS) if isinstance(batch, Mapping) else None
    if not (torch.is_tensor(labels) and labels.dim() == 2):
        raise ValueError(
            "a step is weighted by the tokens in each batch's 'labels', which must be a tensor "
            "of rows x width; pass collate_fn=PackedCollator.for_model(model) to the loader"
        )
    targets = labels if UNSHIFTED in marks_of(batch) else labels[:, 1:]
    return int((targets != IGNORED).sum())
