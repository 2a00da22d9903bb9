"""What a model is told, so that each token attends only to its own sequence."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from ..._common.names import ATTENTION_MASK
from ..masks import Visibility
from .layout import Grid


class LayerMasks(dict[str, Any]):
    """A mask for each type of layer, as Transformers takes them. It moves as a tensor does."""

    def to(self, *where: Any, **how: Any) -> "LayerMasks":
        return LayerMasks({layer: mask.to(*where, **how) for layer, mask in self.items()})


@dataclass(frozen=True)
class MaskForm:
    """The kind of `attention_mask` that a model takes, for batches that need one.

    Such a mask replaces the model's own, so it has to hold the model's windows too.

    Attributes:
        dtype: Of a dense mask, which is added to the scores. None gives FlexAttention's blocks.
        reaches: For each type of layer, how many positions away it still sees a token, or None.
    """

    dtype: torch.dtype | None = torch.float32
    reaches: dict[str, int | None] = field(default_factory=lambda: {"full_attention": None})

    def mask(self, visible: Visibility) -> Any:
        masks = {reach: self._one(visible, reach) for reach in set(self.reaches.values())}
        if len(masks) == 1:
            return masks.popitem()[1]
        return LayerMasks({layer: masks[reach] for layer, reach in self.reaches.items()})

    def _one(self, visible: Visibility, reach: int | None) -> Any:
        if self.dtype is None:
            return visible.blocks(reach)
        # Eager attention would add a boolean mask to its scores, and SDPA takes either kind.
        hidden = torch.tensor(torch.finfo(self.dtype).min, dtype=self.dtype)
        return torch.where(visible.dense(reach), torch.zeros_like(hidden), hidden)


def bounds_of(grid: Grid, plain_scalars: bool) -> dict[str, Any]:
    """What keeps causal sequences apart with no mask, beside their `position_ids`."""
    cumulative = torch.from_numpy(grid.edges.astype(np.int32))
    longest = int(np.diff(grid.edges).max(initial=0))
    scalar: Any = (lambda value: value) if plain_scalars else torch.tensor
    return {
        # Transformers finds the sequences in `position_ids` only while it keeps no cache,
        "use_cache": scalar(False),
        # and under FlashAttention only in a single row, unless it is given their bounds.
        "cu_seq_lens_q": cumulative,
        "cu_seq_lens_k": cumulative,
        "max_length_q": scalar(longest),
        "max_length_k": scalar(longest),
    }


def for_shared_prefixes(grid: Grid, form: MaskForm, plain_scalars: bool) -> dict[str, Any]:
    """The mask by which a sequence sees the prefix that it shares. No bounds can describe that."""
    rows, width = grid.shape
    until = _seen_until(grid).reshape(grid.shape) - width * np.arange(rows)[:, None]
    since = torch.arange(width).expand(rows, width).contiguous()
    visible = Visibility(since, torch.from_numpy(until), grid.position_ids())
    use_cache = False if plain_scalars else torch.tensor(False)
    return {"use_cache": use_cache, ATTENTION_MASK: form.mask(visible)}


def _seen_until(grid: Grid) -> np.ndarray:
    """For each token, where the first later segment starts that does not share it."""
    edges = grid.edges.tolist()
    until = np.full(edges[-1], edges[-1])
    runs: list[tuple[int, int, int]] = []  # Still shared: each one's start, stop, first position.
    for start, stop, shared in zip(edges, edges[1:], grid.first_positions.tolist(), strict=False):
        while runs and runs[-1][2] >= shared:
            low, high, _ = runs.pop()
            until[low:high] = start
        if runs:  # The prefix may end within this run.
            low, high, position = runs.pop()
            cut = min(high, low + shared - position)
            until[cut:high] = start
            runs.append((low, cut, position))
        runs.append((start, stop, shared))
    return until
