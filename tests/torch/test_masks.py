import pyarrow as pa
import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from ray_equal_split.torch import PackedCollator, flex_block_mask, sdpa_mask, segment_ids

PACKS = pa.table({"input_ids": [[1] * 200, [1] * 5], "seq_lengths": [[150, 1, 49], [1, 4]]})
SPANS = [(0, 0, 150), (0, 150, 151), (0, 151, 200), (1, 0, 1), (1, 1, 5)]
POSITION_IDS = PackedCollator()(PACKS)["position_ids"]


def with_sdpa(q, k, v, causal):
    return sdpa(q, k, v, attn_mask=sdpa_mask(POSITION_IDS, causal=causal))


def with_flex(q, k, v, causal):
    return flex_attention(q, k, v, block_mask=flex_block_mask(POSITION_IDS, causal=causal))


def test_padding_is_one_segment():
    assert segment_ids(POSITION_IDS)[1].tolist() == [0] + [1] * 4 + [2] * 195


@pytest.mark.filterwarnings("ignore:flex_attention called without torch.compile")
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("attend", [with_sdpa, with_flex])
def test_masked_attention_equals_that_of_each_sequence_alone(attend, causal):
    qkv = torch.randn(3, 2, 2, 200, 16, generator=torch.Generator().manual_seed(0))
    together = attend(*qkv, causal)
    assert together.isfinite().all()
    for row, start, stop in SPANS:
        alone = sdpa(*qkv[:, row, :, start:stop], is_causal=causal)
        torch.testing.assert_close(together[row, :, start:stop], alone)


@pytest.mark.slow
def test_a_block_mask_needs_no_memory_for_each_pair_of_tokens():
    position_ids = torch.arange(2**18)[None] % 1024  # Its pairs would take 69 GB.
    mask = flex_block_mask(position_ids)
    assert (mask.kv_num_blocks == 1).all() and mask.full_kv_num_blocks.sum() == 28 * 2**8
