"""What test_parallel.py runs on two ranks: their weights after a few steps are one process's.

They take a GPU each if there are two, and else run on CPUs over gloo.
"""

import pyarrow as pa
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from ray_equal_split import Packer
from ray_equal_split.torch import PackedCollator, check_isolation, optimizer_steps
from tests.torch.models import tiny

RANKS, STEPS, GRAD_ACCUM = 2, 3, 2
DEVICE = "cuda" if torch.cuda.device_count() >= RANKS else "cpu"
SEQUENCES = [[3 + (n + i * i) % 50 for i in range(2 + n * 5 % 11)] for n in range(24)]
PACKS = Packer(24, max_sequences=2, shuffle=False)(pa.table({"input_ids": SEQUENCES}))
FAMILY = "olmo"  # It is in no list, so `for_model` runs it.


def train(model, collator, packs, grad_accum):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    batches = (collator(packs[n : n + 1]) for n in range(len(packs)))
    for step in optimizer_steps(batches, grad_accum):
        for batch in step:
            moved = {k: v.to(DEVICE) if hasattr(v, "to") else v for k, v in batch.items()}
            model(**moved).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def weights(model):
    whole = (p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters())
    return [weight.detach().clone() for weight in whole]


def sharded(model, dtype=None):
    mesh = dist.init_device_mesh(DEVICE, (RANKS,))
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh, mp_policy=MixedPrecisionPolicy(dtype, torch.float32))
    return model


def run(rank, store):
    torch.set_num_threads(1)
    if DEVICE == "cuda":
        torch.cuda.set_device(rank)
    assert len(PACKS) == RANKS * STEPS * GRAD_ACCUM
    one = tiny(FAMILY).to(DEVICE)
    before = weights(one)
    train(one, PackedCollator.for_model(one), PACKS, RANKS * GRAD_ACCUM)

    dist.init_process_group(init_method=f"file://{store}", rank=rank, world_size=RANKS)
    wrappers = {
        torch.nn.parallel.DistributedDataParallel: 1e-4,
        sharded: 1e-4,
        lambda model: sharded(model, torch.bfloat16): 0.1,
    }
    for wrap, tolerance in wrappers.items():
        model = wrap(tiny(FAMILY).to(DEVICE))
        check_isolation(model, collator := PackedCollator.for_model(model))
        assert not collator.unpack
        train(model, collator, PACKS.take(list(range(rank, len(PACKS), RANKS))), GRAD_ACCUM)
        for start, expected, found in zip(before, weights(one), weights(model), strict=True):
            assert (found - expected).norm() < tolerance * (expected - start).norm()
    dist.destroy_process_group()
