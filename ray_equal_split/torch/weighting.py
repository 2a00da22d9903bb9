"""Counts what a step's loss is over, and weights each batch so that the step has the true mean.

Batches have different numbers of targets, so the mean of their mean losses is not the mean over the
step's targets. `Steps`, `validation_loss`, `optimizer_steps`, `data_loader` and the trainers all
count with `targets_in`, and take their weights from `weights_of`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch

from .._common.checks import true_or_false, whole_number
from .._common.names import IGNORED, LABELS, NUM_ITEMS, SHIFT_LABELS
from ._compat import pytree
from .labels import AVERAGES, OWN_TERM, PAIRS, UNKNOWN_LOSS, UNSHIFTED, marked, marks_of
from .ranks import ranks_in, summed

_OWN_LOSS = "pass own_loss=True, and divide your sum over the tokens by num_items_in_batch"


class Weight(NamedTuple):
    """How a batch's loss becomes its part of the step's.

    Attributes:
        num_items: What the model divides its summed loss by. It is no tensor, since FSDP's mixed
            precision would round that.
        factor: What the model's result is then multiplied by.
    """

    num_items: float
    factor: float


def weights_of(own: Sequence[int], total: int, averaged: int, is_mean: bool) -> list[Weight]:
    """The weight of each of a rank's batches in a step.

    >>> weights_of([1, 3], total=8, averaged=2, is_mean=True)
    [Weight(num_items=1, factor=0.25), Weight(num_items=3, factor=0.75)]

    Args:
        own: The targets in each of those batches.
        total: The targets in the step, on all ranks.
        averaged: What the training stack divides the summed gradients by. Under DDP or FSDP that
            is the number of ranks. Lightning and Accelerate multiply it by the accumulation.
        is_mean: Whether the model's loss holds a mean over the batch that `num_items_in_batch` does
            not change. BERT's loss is such a mean, and so is a router's load-balancing term.
    """
    share = max(1, total) / averaged  # A step with no target has the loss 0 / 1, and not 0 / 0.
    if is_mean:
        return [Weight(max(1, count), count / share) for count in own]
    return [Weight(share, 1.0)] * len(own)


def scaled(loss: torch.Tensor, factor: float) -> torch.Tensor:
    """The mean over no target is NaN, and must become 0."""
    return (loss if factor else loss.nan_to_num()) * factor


def loss_in(output: Any) -> torch.Tensor | None:
    """The loss in a model's output: its `loss`, or the output itself if that is one number."""
    if isinstance(output, Mapping):
        return output.get("loss")
    values = output if isinstance(output, tuple) else [getattr(output, "loss", output)]
    return next((each for each in values if torch.is_tensor(each) and not each.dim()), None)


def with_loss(output: Any, loss: torch.Tensor) -> Any:
    """The output with another loss in the place where `loss_in` finds it."""
    if isinstance(output, tuple | torch.Tensor):
        old = loss_in(output)
        return pytree("tree_map")(lambda each: loss if each is old else each, output)
    if isinstance(output, dict):
        output["loss"] = loss
    else:
        output.loss = loss
    return output


def targets_in(batch: Any, shifts: bool = True) -> int | None:
    """The labels that a batch's loss is over, or None if it has no class or token labels.

    A causal model `shifts` its labels, so that the first of each row is no target.
    """
    labels = batch.get(SHIFT_LABELS, batch.get(LABELS)) if isinstance(batch, Mapping) else None
    if not torch.is_tensor(labels) or labels.is_floating_point() or not labels.dim():
        return None
    is_aligned = SHIFT_LABELS in batch or UNSHIFTED in marks_of(batch) or labels.dim() == 1
    targets = labels[..., 1:] if shifts and not is_aligned else labels
    return int((targets != IGNORED).sum())


def without_targets(batch: Any) -> Any:
    """A batch of padding rows alone, with none of its tokens in the loss."""
    labels = batch.get(LABELS) if isinstance(batch, Mapping) else None
    if not torch.is_tensor(labels) or labels.is_floating_point() or labels.dim() < 2:
        return batch
    return as_dict(batch) | {LABELS: torch.full_like(labels, IGNORED)}


def without_marks(batch: Mapping[str, Any], own_loss: bool) -> dict[str, Any]:
    """The batch, without the marks on its labels that its weight has dealt with."""
    kept = frozenset() if own_loss else marks_of(batch) & {PAIRS}
    return as_dict(batch) | ({LABELS: marked(batch[LABELS], kept)} if LABELS in batch else {})


def as_dict(batch: Any) -> dict[str, Any]:
    if not isinstance(batch, Mapping):
        raise TypeError(
            f"the collate_fn returns a {type(batch).__name__}, but a step adds num_items_in_batch "
            "to each batch; return a dict"
        )
    return batch if isinstance(batch, dict) else dict(batch)


def check_scored(steps: int, targets: int) -> None:
    if steps > 1 and not targets:  # One alone may be a resumed epoch's last, of padding rows.
        raise ValueError(
            f"none of these {steps:,} steps had a token in the loss, so the model has learned "
            "nothing; look at the labels and masks of the data"
        )


def optimizer_steps(
    batches: Iterable[Mapping[str, Any]],
    grad_accum: int = 1,
    group: Any = None,
    *,
    own_loss: bool = False,
) -> Iterator[list[dict[str, Any]]]:
    """Yield the batches of each optimizer step, each with `num_items_in_batch` added.

    Call `model(**batch).loss.backward()` on each. Under DDP or FSDP, which average the ranks'
    gradients, the step then has the gradient of the mean loss over all ranks' targets. No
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
    grad_accum = whole_number("grad_accum", grad_accum)
    return weighted_steps(batches, grad_accum, group, true_or_false("own_loss", own_loss))


def weighted_steps(
    batches: Iterable[Mapping[str, Any]],
    grad_accum: int,
    group: Any = None,
    own_loss: bool = False,
    divisor: int = 1,
) -> Iterator[list[dict[str, Any]]]:
    """`optimizer_steps` for a stack that itself divides each batch's loss by `divisor`."""
    unread, ranks = iter(batches), ranks_in(group)
    steps = scored = 0
    while step := list(islice(unread, grad_accum)):
        if not own_loss:
            _check_loss(marks_of(step[0]), accumulates=grad_accum > 1, is_shared=ranks > 1)
        own = list(map(_token_targets, step))
        device = step[0].get(SHIFT_LABELS, step[0].get(LABELS)).device
        total = int(summed([sum(own)], group, device)[0])
        steps, scored = steps + 1, scored + total
        weights = weights_of(own, total, ranks * divisor, is_mean=False)
        yield [
            without_marks(batch, own_loss) | {NUM_ITEMS: weight.num_items}
            for batch, weight in zip(step, weights, strict=True)
        ]
    check_scored(steps, scored)


def _token_targets(batch: Any) -> int:
    if (count := targets_in(batch)) is None:
        raise ValueError(
            "a step is weighted by the tokens in each batch's 'labels', which must be a tensor "
            "of rows x width; pass collate_fn=PackedCollator.for_model(model) to the loader"
        )
    return count


def _check_loss(marks: frozenset[str], accumulates: bool, is_shared: bool) -> None:
    """Without the model at hand, no factor can be applied to its loss. So refuse what needs one."""
    if UNKNOWN_LOSS in marks:
        raise ValueError(
            f"for_model could not establish how this model's loss is weighted; {_OWN_LOSS}"
        )
    if AVERAGES in marks and (accumulates or is_shared):
        raise ValueError(
            "this model ignores num_items_in_batch, so its loss would depend on the accumulation "
            "and the number of ranks. Use Steps or SplitTrainer, which correct that. With "
            f"optimizer_steps, you can also {_OWN_LOSS}"
        )
    if OWN_TERM in marks and accumulates:
        raise ValueError(
            "this model adds a term of its own to each batch's loss, such as a router's, which a "
            "step of several batches would count several times. Use Steps or SplitTrainer, which "
            f"correct that. With optimizer_steps, you can also {_OWN_LOSS}, and that term by the "
            "number of batches"
        )
