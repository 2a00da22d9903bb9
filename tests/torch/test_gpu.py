"""What only a GPU can show. `make test-gpu` runs these."""

import importlib.util

import pyarrow as pa
import pytest
import ray
import torch
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.functional import scaled_dot_product_attention as sdpa

from ray_equal_split import Packer, streaming_split
from ray_equal_split.torch import (
    PackedCollator,
    check_isolation,
    data_loader,
    flex_block_mask,
    shard_batch,
)
from tests.torch.models import tiny
from tests.torch.sharing import check_like_alone, groups, in_order, table_of

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]

DEVICE = torch.device("cuda")
SEQUENCES = [[(7 * n + i * i) % 60 for i in range(n)] for n in (150, 90, 61, 33, 9, 2)]
PACKS = Packer(200)(pa.table({"input_ids": SEQUENCES}))
SCALARS = {"use_cache", "max_length_q", "max_length_k"}


def collated(**options):
    return moved(PackedCollator(plain_scalars=True, **options)(PACKS))


@pytest.mark.parametrize("plain", [False, True])
@pytest.mark.parametrize("reader", ["data_loader", "iter_torch_batches"])
def test_batches_are_pinned_and_moved_but_their_scalars_stay(cluster, reader, plain):
    (split,) = streaming_split(ray.data.from_arrow(PACKS), 1)
    how = {"collate_fn": PackedCollator(plain_scalars=plain), "pin_memory": True, "batch_size": 8}

    def read(device):
        if reader == "data_loader":
            return data_loader(split, device=device, **how)
        return split.iter_torch_batches(device=device, **how)

    ((pinned,), (moved,)) = read("cpu"), read(DEVICE)
    assert {name for name in moved if not getattr(moved[name], "is_cuda", False)} == SCALARS
    for name in set(moved) - SCALARS:
        assert pinned[name].is_pinned() and torch.equal(moved[name].cpu(), pinned[name])


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize("attention", ["sdpa", "flex_attention", "flash_attention_2"])
def test_packs_have_the_loss_of_their_sequences_alone(attention, flatten):
    if attention.startswith("flash") and not importlib.util.find_spec("flash_attn"):
        pytest.skip("flash-attn is not installed")
    model = tiny("llama", attn_implementation=attention, dtype=torch.float16).to(DEVICE)
    reference = tiny("llama").to(DEVICE)
    reference.load_state_dict(model.state_dict())
    alone = (torch.tensor([ids], device=DEVICE) for ids in SEQUENCES)
    expected = sum(reference(ids, labels=ids, num_items_in_batch=1).loss for ids in alone)
    found = model(**collated(flatten=flatten), num_items_in_batch=1).loss
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    check_isolation(model, PackedCollator(flatten=flatten))


@pytest.mark.parametrize("kernel", ["flex", "variable-length"])
def test_a_kernel_attends_within_each_sequence(kernel):
    batch = collated(flatten=True)
    bounds, longest = batch["cu_seq_lens_q"], batch["max_length_q"]
    qkv = torch.randn(3, 1, 2, int(bounds[-1]), 64, device=DEVICE, dtype=torch.float16)
    if kernel == "flex":
        mask = flex_block_mask(batch["position_ids"])
        found = torch.compile(flex_attention)(*qkv, block_mask=mask)
    else:
        attend = pytest.importorskip("torch.nn.attention.varlen").varlen_attn
        tokens_first = qkv[:, 0].transpose(1, 2).contiguous()
        found = attend(*tokens_first, bounds, bounds, longest, longest, window_size=(-1, 0))
        found = found.transpose(0, 1)[None]
    parts = qkv.split(bounds.diff().tolist(), dim=3)
    expected = torch.cat([sdpa(*part, is_causal=True) for part in parts], dim=2)
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-2)


def moved(batch):
    return {name: value if name in SCALARS else value.to(DEVICE) for name, value in batch.items()}


@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("attention", ["eager", "sdpa", "flex_attention"])
def test_shared_prefixes_have_the_results_of_their_parts_alone(family, attention):
    given = groups(longest=200)
    packs = Packer(800, share_prefix=True)(table_of(given))
    model = tiny(family, 100, attn_implementation=attention).to(DEVICE)
    batch, reference = moved(PackedCollator.for_model(model)(packs)), tiny(family, 100).to(DEVICE)
    check_like_alone(model, batch, in_order(given, packs), reference, tolerance=1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("family", ["llama", "olmo", "modernbert", "bamba"])
def test_the_choice_for_a_model_passes_the_check(family, dtype):
    model = tiny(family, 16).to(DEVICE, dtype)
    check_isolation(model, PackedCollator.for_model(model))


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_a_batch_is_sharded_where_it_lies(layout):
    batch = PackedCollator(plain_scalars=True)(
        Packer(200, align=8)(pa.table({"input_ids": SEQUENCES}))
    )
    torch.testing.assert_close(
        shard_batch(moved(batch), 1, 4, layout), moved(shard_batch(batch, 1, 4, layout))
    )
