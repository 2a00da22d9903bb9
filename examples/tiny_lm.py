"""A causal transformer small enough to train on a CPU."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from ray_equal_split.torch import sdpa_mask


class TinyLM(nn.Module):
    def __init__(self, vocab_size: int, max_length: int, width: int = 64, layers: int = 2) -> None:
        super().__init__()
        self.tokens = nn.Embedding(vocab_size, width)
        self.positions = nn.Embedding(max_length, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, vocab_size))
        nn.init.normal_(self.positions.weight, std=0.1)

    def forward(self, input_ids: Tensor, position_ids: Tensor | None = None) -> Tensor:
        """Logits. With `position_ids` a row is a pack, whose sequences cannot see each other."""
        if position_ids is None:
            mask, position_ids = None, torch.arange(input_ids.shape[1], device=input_ids.device)
        else:
            mask = sdpa_mask(position_ids)
        hidden = self.tokens(input_ids) + self.positions(position_ids)
        for block in self.blocks:
            hidden = block(hidden, mask)
        return self.head(hidden)


class Block(nn.Module):
    def __init__(self, width: int, head_width: int = 32) -> None:
        super().__init__()
        self.head_width = head_width
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.mix = nn.Linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, hidden: Tensor, mask: Tensor | None) -> Tensor:
        heads = self.qkv(hidden).unflatten(-1, (3, -1, self.head_width))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        seen = scaled_dot_product_attention(query, key, value, mask, is_causal=mask is None)
        hidden = hidden + self.mix(seen.transpose(1, 2).flatten(2))
        return hidden + self.mlp(hidden)
