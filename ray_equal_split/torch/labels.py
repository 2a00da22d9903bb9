"""Labels that carry facts about their loss, such as "these are preference pairs".

The whole batch is passed to the model, so we cannot add a key to it. The facts are therefore
attached to its labels tensor as *marks*, and are read wherever the loss is weighted.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.nn.functional import cross_entropy, nll_loss

from .._common.names import LABELS

PAIRS = "pairs"  # They score rejected answers too.
UNSHIFTED = "unshifted"  # Each belongs to its own position, as an encoder's do.
AVERAGES = "averages"  # The model's loss is the batch's own mean, whatever num_items_in_batch says.
OWN_TERM = "own term"  # The model adds to its loss a term of the whole batch, such as a router's.
UNKNOWN_LOSS = "unknown loss"  # The check could not tell how the model's loss is weighted.

PAIRS_REFUSED = (
    "the batch holds preference pairs, so a language-model loss would teach their rejected answers "
    'too. To fine-tune on the chosen ones, pass train_on="chosen" to tokenize. For a loss of your '
    "own, use sequence_logprobs, or take the mark off with labels.as_subclass(torch.Tensor)"
)


class MarkedLabels(torch.Tensor):
    """Labels with `marks`, which they keep when they are moved, shifted or cut.

    The summed cross-entropy of pairs can be computed, since a model that is given labels does that
    even if only its logits are wanted. It raises when its gradient is asked for.
    """

    marks = frozenset[str]()

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = super().__torch_function__(func, types, args, kwargs)
        given = [*args, *(kwargs or {}).values()]
        given += (each for arg in args if isinstance(arg, list | tuple) for each in arg)
        if not isinstance(result, cls) or any(result is each for each in given):
            return result
        marks = frozenset().union(*(each.marks for each in given if isinstance(each, cls)))
        if result.dtype == torch.int64 and result.dim():
            result.marks = marks
            return result
        result = _plain(result)
        is_loss = func in (cross_entropy, nll_loss) and not result.dim()
        if is_loss and PAIRS in marks and result.requires_grad:
            result.register_hook(_refuse_pairs)
        return result


def _refuse_pairs(_: torch.Tensor) -> None:
    raise ValueError(PAIRS_REFUSED)


def _plain(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.as_subclass(torch.Tensor)


def marked(labels: torch.Tensor, marks: frozenset[str]) -> torch.Tensor:
    if not marks:
        return _plain(labels) if isinstance(labels, MarkedLabels) else labels
    result = labels.as_subclass(MarkedLabels)
    result.marks = marks
    return result


def marks_of(batch: Any) -> frozenset[str]:
    labels = batch.get(LABELS) if isinstance(batch, Mapping) else None
    return labels.marks if isinstance(labels, MarkedLabels) else frozenset()
