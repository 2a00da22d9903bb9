"""Keeps the sequences of a pack apart in models that do their own attention.

The public functions compute everything from the batch's `position_ids`, on their device.
"""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import pad

_BLOCK = 128


def segment_ids(position_ids: torch.Tensor) -> torch.Tensor:
    """Numbers the sequences of each row from 0. A row's padding is one more segment.

    A sequence begins wherever the positions do not count on, also after a shared prefix.

    >>> segment_ids(torch.tensor([[0, 1, 2, 0, 1, 0]])).tolist()
    [[0, 0, 0, 1, 1, 2]]
    """
    return pad(counting(position_ids).diff() != 1, (1, 0)).cumsum(-1)


def counting(position_ids: torch.Tensor) -> torch.Tensor:
    """The positions that count tokens. Under `mrope` they are the first of several axes."""
    return position_ids[0] if position_ids.dim() == 3 else position_ids


def _unshared_segments(position_ids: torch.Tensor) -> torch.Tensor:
    segments = segment_ids(position_ids)
    if torch.compiler.is_compiling():
        return segments
    if (segments.diff().bool() & (counting(position_ids)[..., 1:] != 0)).any():
        raise ValueError(
            "some sequences do not start at position 0, as after share_prefix=True, so their "
            "positions do not say which tokens they may attend to; use the batch's own "
            "attention_mask"
        )
    return segments


def sdpa_mask(position_ids: torch.Tensor, *, causal: bool = True) -> torch.Tensor:
    """A boolean `attn_mask` for `scaled_dot_product_attention`, true where a token may look.

    Its shape is `(rows, 1, length, length)`. Every token sees itself, so no softmax is empty.

    >>> sdpa_mask(torch.tensor([[0, 1, 0]]))[0, 0].int().tolist()
    [[1, 0, 0], [1, 1, 0], [0, 0, 1]]
    """
    segments = _unshared_segments(position_ids)
    mask = segments[:, None, :, None] == segments[:, None, None, :]
    return mask.tril() if causal else mask


def flex_block_mask(position_ids: torch.Tensor, *, causal: bool = True) -> BlockMask:
    """A `block_mask` for `flex_attention`, which then skips the blocks between sequences.

    Its memory follows the number of blocks of 128 x 128 tokens, and not the number of tokens.
    """
    return Visibility.within_segments(position_ids, causal).blocks()


class Visibility(NamedTuple):
    """Who sees whom: the token `k` of a row is seen by the tokens `since[k] <= q < until[k]`.

    Each field has the shape rows x width. A *reach* also limits how far apart their `positions`
    may be. If there is `real`, tokens for which it is 0 and the others do not see each other.
    """

    since: torch.Tensor
    until: torch.Tensor
    positions: torch.Tensor
    real: torch.Tensor | None = None

    @classmethod
    def within_segments(
        cls, position_ids: torch.Tensor, causal: bool, real: torch.Tensor | None = None
    ) -> "Visibility":
        segments = _unshared_segments(position_ids).contiguous()
        places = torch.arange(segments.shape[1], device=segments.device).expand_as(segments)
        since = places.contiguous() if causal else torch.searchsorted(segments, segments)
        until = torch.searchsorted(segments, segments, right=True)
        return cls(since, until, places.contiguous(), real)

    def map(self, function: Callable[[torch.Tensor], torch.Tensor]) -> "Visibility":
        since, until, positions = map(function, self[:3])
        return Visibility(
            since, until, positions, None if self.real is None else function(self.real)
        )

    def dense(self, reach: int | None = None) -> torch.Tensor:
        """A boolean mask of the shape rows x 1 x width x width."""
        rows, width = self.since.shape
        row, place = (torch.arange(size, device=self.since.device) for size in (rows, width))
        return _sees(self, reach, row[:, None, None, None], None, place[:, None], place)

    def blocks(self, reach: int | None = None) -> BlockMask:
        """A mask for FlexAttention. Each block is judged by the extremes of its tokens' values."""
        width = self.since.shape[1]
        # Some versions of torch ask about whole blocks. Nothing sees the added tokens.
        padded = self.map(lambda values: pad(values, (0, -width % _BLOCK)))

        def extremes(values: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
            repeating_the_last = torch.cat([values, values[:, -1:].expand(-1, -width % _BLOCK)], 1)
            least, most = repeating_the_last.unflatten(1, (-1, _BLOCK)).aminmax(dim=-1)
            return least[:, None, None, :], most[:, None, None, :]  # Along the axis of the keys.

        (first_since, last_since), (first_until, last_until) = map(extremes, self[:2])
        starts = torch.arange(0, width, _BLOCK, device=self.since.device)[:, None]
        some = (first_since < starts + _BLOCK) & (starts < last_until)
        every = (last_since <= starts) & (starts + _BLOCK <= first_until)
        every &= width >= starts.T + _BLOCK
        if reach is not None:
            low, high = extremes(self.positions)
            some &= torch.maximum(low.mT - high, low - high.mT) <= reach
            every &= torch.maximum(high.mT - low, high - low.mT) <= reach
        if self.real is not None:
            all_real, _ = extremes(self.real)
            every &= all_real.bool() & all_real.mT.bool()
        # torch 2.5 has no `seq_lengths`.
        takes_lengths = "seq_lengths" in inspect.signature(BlockMask.from_kv_blocks).parameters
        lengths: dict[str, Any] = {"seq_lengths": (width, width)} if takes_lengths else {}
        mask: Any = MovableBlockMask.from_kv_blocks(
            *_listed(some & ~every),
            *_listed(every),
            BLOCK_SIZE=_BLOCK,
            mask_mod=_mask_mod(padded, reach),
            **lengths,
        )
        mask.made_from = self, reach
        return mask


class MovableBlockMask(BlockMask):
    """A `BlockMask` that can be pickled and moved. torch's leaves its function's tensors behind."""

    made_from: tuple[Visibility, int | None]

    def to(self, device: Any, **how: Any) -> BlockMask:
        visible, reach = self.made_from
        return visible.map(lambda values: values.to(device, **how)).blocks(reach)

    def __reduce__(self) -> tuple[Any, ...]:
        return Visibility.blocks, self.made_from


def _sees(
    visible: Visibility, reach: int | None, row: Any, head: Any, query: Any, key: Any
) -> torch.Tensor:
    sees = (visible.since[row, key] <= query) & (query < visible.until[row, key])
    if reach is not None:
        at, other = visible.positions[row, query], visible.positions[row, key]
        sees = sees & (at - reach <= other) & (other <= at + reach)
    if visible.real is not None:
        sees = sees & (visible.real[row, query] == visible.real[row, key])
    return sees


def _mask_mod(visible: Visibility, reach: int | None) -> Any:
    def mask_mod(row: Any, head: Any, query: Any, key: Any) -> torch.Tensor:
        return _sees(visible, reach, row, head, query, key)

    return mask_mod


def _listed(chosen: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """For each block of queries, how many blocks of keys are chosen, and those first among all."""
    chosen = chosen.to(torch.int32)
    order = chosen.argsort(dim=-1, descending=True, stable=True)
    return chosen.sum(-1).to(torch.int32), order.to(torch.int32)
