"""Counts the targets of a collated batch, and sums the log-probability of each sequence."""

from collections.abc import Mapping

import numpy as np
import torch
from torch.nn.functional import cross_entropy, pad

from .._common.names import ATTENTION_MASK, IGNORED, LABELS, POSITION_IDS, SHIFT_LABELS
from .masks import counting


def scored_tokens(batch: Mapping[str, torch.Tensor], per_sequence: bool = False) -> torch.Tensor:
    """How many tokens the loss of a collated batch is over.

    >>> scored_tokens({"labels": torch.tensor([[-100, 6, 7, -100, 9]])})
    tensor(3)

    Args:
        per_sequence: Give one count for each entry of `sequence_logprobs`. A padding row has 0.
    """
    is_scored = batch[LABELS] != IGNORED
    return _by_sequence(is_scored.long(), batch) if per_sequence else is_scored.sum()


def sequence_logprobs(logits: torch.Tensor, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """The summed log-probability of each sequence's targets, in order, with gradients.

    For packed pairs, `.view(-1, 2)` has a row of chosen and rejected for each.

    >>> batch = {
    ...     "input_ids": torch.tensor([[1, 2, 3, 1, 2, 0, 0]]),
    ...     "position_ids": torch.tensor([[0, 1, 2, 0, 1, 0, 1]]),
    ...     "labels": torch.tensor([[-100, 2, 3, -100, 2, -100, -100]]),
    ...     "seq_starts": torch.tensor([0, 3]),
    ... }
    >>> sequence_logprobs(torch.zeros(1, 7, 4), batch).exp()
    tensor([0.0625, 0.2500])
    """
    labels = batch[LABELS].to(logits.device)
    if logits.shape[:-1] != labels.shape:
        raise ValueError(
            f"logits of shape {tuple(logits.shape)} do not fit labels of {tuple(labels.shape)}; "
            "pass them for every position, not shifted"
        )
    precise = torch.promote_types(logits.dtype, torch.float32)
    # Row by row, since half-precision logits are copied at twice their size.
    losses = torch.stack(
        [
            cross_entropy(row[:-1].to(precise), wanted[1:], reduction="none")
            for row, wanted in zip(logits, labels, strict=True)
        ]
    )
    return _by_sequence(-pad(losses, (1, 0)), batch)


def _by_sequence(values: torch.Tensor, batch: Mapping[str, torch.Tensor]) -> torch.Tensor:
    """Each sequence's sum of `values`, which have the batch's shape and are 0 where not scored."""
    if SHIFT_LABELS in batch:
        raise ValueError("a batch from shard_batch holds only parts of its sequences")
    device, positions = values.device, batch.get(POSITION_IDS)
    if positions is not None and positions.dim() == 3:  # From `mrope`: packs have a fourth axis.
        positions = positions[0] if len(positions) == 4 else None
    is_padded = torch.is_tensor(mask := batch.get(ATTENTION_MASK)) and mask.dim() == 2
    if positions is None or is_padded:  # One sequence a row.
        return values.sum(-1)
    is_first = positions.to(device).flatten() == 0
    if "seq_starts" in batch:  # One that shares a prefix does not start at position 0.
        is_first[batch["seq_starts"].to(device)] = True
    segments = is_first.cumsum(0) - 1
    sums = values.new_zeros(int(is_first.sum())).index_add(0, segments, values.flatten())
    if "seq_starts" in batch:
        return sums[segments[batch["seq_starts"].to(device)]]
    return sums[~_is_padding(batch["input_ids"].to(device), batch[LABELS].to(device), segments)]


def shows_its_sequences(batch: Mapping[str, torch.Tensor], is_real: np.ndarray) -> bool:
    """Whether a batch can do without `seq_starts`. `is_real` says which segments are sequences."""
    segments = counting(batch[POSITION_IDS]).flatten().eq(0).cumsum(0) - 1
    is_padding = _is_padding(batch["input_ids"], batch[LABELS], segments)
    return np.array_equal(is_padding.numpy(), ~is_real)


def _is_padding(tokens: torch.Tensor, labels: torch.Tensor, segments: torch.Tensor) -> torch.Tensor:
    """For each segment: whether it ends its row, scores nothing, and is one token repeated.

    The collator adds `seq_starts` to any batch in which that is not exactly its padding.
    """
    by_row = segments.view(tokens.shape)
    is_last = by_row == by_row[:, -1:]
    is_real = (is_last & ((labels != IGNORED) | (tokens != tokens[:, -1:]))).any(-1)
    padding = torch.zeros(int(segments[-1]) + 1, dtype=torch.bool, device=tokens.device)
    padding[by_row[:, -1]] = ~is_real & ~is_last[:, 0]
    return padding
