"""Cuts the rows of a batch among the ranks of context parallelism."""

from collections.abc import Mapping
from typing import Any

import torch
from torch.nn.functional import pad

from .._common.checks import one_of, whole_number
from .._common.names import ATTENTION_MASK, IGNORED, LABELS, NUM_ITEMS, POSITION_IDS, SHIFT_LABELS

_BOUNDS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k")


def shard_batch(
    batch: Mapping[str, Any], rank: int, size: int, layout: str = "contiguous"
) -> dict[str, Any]:
    """One rank's tokens of a collated batch, for attention that several ranks compute together.

    The labels are shifted before the cut, so no target is lost at an edge. The result has them as
    `shift_labels`, and again as `labels`, without which Transformers computes no loss.

    >>> import pyarrow as pa
    >>> from ray_equal_split.torch import PackedCollator
    >>> batch = PackedCollator()(pa.table({"input_ids": [[5, 6, 7, 8]], "seq_lengths": [[4]]}))
    >>> shard = shard_batch(batch, 0, 2, "zigzag")
    >>> shard["input_ids"].tolist(), shard["shift_labels"].tolist()
    ([[5, 8]], [[6, -100]])

    Args:
        batch: From `PackedCollator`. All `size` ranks must have the same one.
        rank: This rank's number among them.
        size: How many they are.
        layout: `"contiguous"` gives a rank one stretch of each row, as Ulysses takes it, with the
            bounds of the whole batch. `"zigzag"` is for ring attention: of each sequence's
            `2 * size` slices a rank gets number `rank` and its mirror, with the bounds of its own
            tokens. That needs `pack(align=2 * size)`.
    """
    size = whole_number("size", size)
    rank = whole_number("rank", rank, least=0, most=size - 1)
    one_of("layout", layout, ("contiguous", "zigzag"))
    if ATTENTION_MASK in batch or _BOUNDS[0] not in batch or SHIFT_LABELS in batch:
        raise ValueError(
            "shard_batch takes a whole batch whose sequences are kept apart by their bounds, which "
            "rules out unpack=True, causal=False, share_prefix=True and a batch that is cut already"
        )
    if NUM_ITEMS in batch:
        raise ValueError(
            "the batch's num_items_in_batch counts tokens that other ranks will score; call "
            "shard_batch first, and give its results to optimizer_steps"
        )
    shape = batch["input_ids"].shape
    choose = _contiguous if layout == "contiguous" else _zigzag
    is_own = choose(batch[_BOUNDS[0]].to(batch["input_ids"].device), shape, rank, size)

    def own(values: torch.Tensor) -> torch.Tensor:
        return values[is_own].unflatten(0, (shape[0], -1))

    shard = {name: value for name, value in batch.items() if name != "seq_starts"}
    shard[LABELS] = shard[SHIFT_LABELS] = pad(batch[LABELS][:, 1:], (0, 1), value=IGNORED)
    for name, value in shard.items():
        if name == POSITION_IDS and value.dim() == 3:  # From `mrope`, with its axes first.
            shard[name] = own(value.movedim(0, -1)).movedim(-1, 0)
        elif torch.is_tensor(value) and value.shape[:2] == shape:
            shard[name] = own(value)
        elif name in _BOUNDS and layout == "zigzag":
            shard[name] = value // size
    return shard


def _contiguous(bounds: torch.Tensor, shape: torch.Size, rank: int, size: int) -> torch.Tensor:
    if shape[1] % size:
        raise ValueError(
            f"a row of {shape[1]:,} tokens does not divide among {size} ranks; pass "
            f"pad_to_multiple_of={size} to the collator"
        )
    return (torch.arange(shape[1], device=bounds.device) // (shape[1] // size) == rank).expand(
        shape
    )


def _zigzag(bounds: torch.Tensor, shape: torch.Size, rank: int, size: int) -> torch.Tensor:
    lengths = bounds.diff().long()
    if (lengths % (2 * size)).any():
        raise ValueError(
            f'layout="zigzag" cuts each sequence, and each row\'s padding, into {2 * size} equal '
            f"slices; pack with align={2 * size}, and pad rows only to a multiple of that"
        )
    slices = (lengths // (2 * size)).repeat_interleave(2 * size)
    numbers = torch.arange(2 * size, device=bounds.device).repeat(len(lengths))
    return (
        ((numbers == rank) | (numbers == 2 * size - 1 - rank)).repeat_interleave(slices).view(shape)
    )
