"""Keeps the sequences of a pack apart in models that do their own attention.

Everything here is computed from the batch's `position_ids`, on the device that they are on.
"""

import torch
from torch.nn.attention.flex_attention import BlockMask, create_block_mask
from torch.nn.functional import pad


def segment_ids(position_ids: torch.Tensor) -> torch.Tensor:
    """Numbers the sequences of each row from 0. A row's padding is one more segment.

    >>> segment_ids(torch.tensor([[0, 1, 2, 0, 1, 0]])).tolist()
    [[0, 0, 0, 1, 1, 2]]
    """
    if position_ids.dim() == 3:  # From `mrope`. The first axis counts tokens.
        position_ids = position_ids[0]
    return (position_ids == 0).cumsum(-1) - 1


def sdpa_mask(position_ids: torch.Tensor, *, causal: bool = True) -> torch.Tensor:
    """A boolean `attn_mask` for `scaled_dot_product_attention`, true where a token may look.

    Its shape is `(rows, 1, length, length)`. Every token sees itself, so no softmax is empty.

    >>> sdpa_mask(torch.tensor([[0, 1, 0]]))[0, 0].int().tolist()
    [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    """
    segments = segment_ids(position_ids)
    mask = segments[:, None, :, None] == segments[:, None, None, :]
    return mask.tril() if causal else mask


def encoder_mask(position_ids: torch.Tensor, real: torch.Tensor) -> torch.Tensor:
    """A mask to add to the scores, which eager attention and SDPA both take. It hides padding."""
    real = real.bool()
    alike = real[:, None, :, None] == real[:, None, None, :]
    visible = sdpa_mask(position_ids, causal=False) & alike
    return torch.where(visible, 0.0, torch.finfo(torch.float32).min)


def flex_block_mask(position_ids: torch.Tensor, *, causal: bool = True) -> BlockMask:
    """A `block_mask` for `flex_attention`, which then skips the blocks between sequences."""
    rows, length = position_ids.shape[-2:]
    # torch 2.5 asks about whole blocks of 128.
    segments = pad(segment_ids(position_ids), (0, -length % 128), value=-1)

    def visible(
        row: torch.Tensor, head: torch.Tensor, query: torch.Tensor, key: torch.Tensor
    ) -> torch.Tensor:
        same = segments[row, query] == segments[row, key]
        return same & (key <= query) if causal else same

    return create_block_mask(visible, rows, None, length, length, device=str(segments.device))
