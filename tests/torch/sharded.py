"""What test_parallel.py runs on two ranks: their weights after a few steps are one process's.

They take a GPU each if there are two, and else run on CPUs over gloo.
"""

import pyarrow as pa
import torch
import torch.distributed as dist
from tiny_lm import TinyLM
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from ray_equal_split import Packer
from ray_equal_split.torch import PackedCollator, check_isolation, optimizer_steps
from tests.torch.models import tiny

RANKS, STEPS, GRAD_ACCUM = 2, 3, 2
DEVICE = "cuda" if torch.cuda.device_count() >= RANKS else "cpu"
SEQUENCES = [[3 + (n + i * i) % 50 for i in range(2 + n * 5 % 11)] for n in range(24)]
PACKS = Packer(24, max_sequences=2, shuffle=False)(pa.table({"input_ids": SEQUENCES}))
FAMILY = "olmo"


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
    check_a_model_that_raises()
    check_a_model_on_the_meta_device()
    dist.destroy_process_group()


def check_a_model_that_raises():
    """This one takes no labels, and fails in its last block on the check's first batch."""
    torch.manual_seed(0)
    model, failures = TinyLM(64, 32).to(DEVICE), [KeyError]

    def fail_once(*_):
        if failures:
            raise failures.pop()

    model.blocks[-1].mix.register_forward_hook(fail_once)
    for part in (*model.blocks, model):
        fully_shard(part, mesh=dist.init_device_mesh(DEVICE, (RANKS,)))
    assert PackedCollator.for_model(model).unpack
    optimizer, before = torch.optim.SGD(model.parameters(), lr=0.1), weights(model)
    model(torch.tensor([[3, 4, 5]], device=DEVICE)).square().sum().backward()
    optimizer.step()
    assert not any(map(torch.equal, before, weights(model)))


def check_a_model_on_the_meta_device():
    with torch.device("meta"):
        model = tiny(FAMILY)
    collator = PackedCollator.for_model(sharded(model))
    model.to_empty(device=DEVICE)
    for tensor in (*model.parameters(), *model.buffers()):
        torch.nn.init.uniform_(tensor, -0.1, 0.1)
    before = weights(model)
    train(model, collator, PACKS, GRAD_ACCUM)
    assert not any(map(torch.equal, before, weights(model)))
