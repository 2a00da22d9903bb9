"""`Steps` on a real DeepSpeed engine, on two CPU ranks. It needs a package index.

DeepSpeed gets a folder of its own, because Accelerate imports it wherever it is installed, which
would slow every other test.
"""

import subprocess
import sys

import pytest
import ray
import torch
from local_ray import local_ray

from tests.torch import stacks
from tests.torch.test_distributed import torchrun

PACKAGES = ("deepspeed==0.20.4", "einops==0.8.2", "hjson==3.1.0", "py-cpuinfo==9.0.0")
# The ZeRO stage, the configured accumulation, and whether `engine.step()` follows every batch.
CASES = [(0, 1, False), (1, 2, True), (1, 1, False), (2, 4, False), (2, 1, True), (3, 4, True)]
CASES += [(3, 1, False)]
RANK = """
import os, sys, tempfile
import deepspeed, ray, torch, torch.distributed as dist
from deepspeed.comm import torch as backend
from deepspeed.utils import safe_get_full_fp32_param
from ray_equal_split.torch import PackedCollator, Steps, validation_loss
from release_tests.test_deepspeed import CASES
from tests.manual import ROOT, blocks
from tests.torch.stacks import EPOCHS, RATE, model_of, split_of

address, folder = sys.argv[1:]
torch.set_num_threads(1)
backend.build_shm_op = lambda: None  # It would compile a faster all-reduce than gloo's.
deepspeed.init_distributed("gloo")
ray.init(address, log_to_driver=False)
found = []
for stage, accumulation, steps_each_batch in CASES:
    model = model_of("llama")
    config = {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 0,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 9999},
        "zero_allow_untested_optimizer": True,
    }
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)
    failure = model.model.norm.register_forward_hook(lambda *_: 1 / 0)
    assert PackedCollator.for_model(engine).unpack  # A check that raises must do no damage.
    failure.remove()
    for step in Steps(split_of(), engine, epochs=EPOCHS):
        for batch in step:
            engine.backward(step.track(engine(**batch).loss))
            if steps_each_batch:
                engine.step()
        if not steps_each_batch:
            engine.step()
        if step.number == 1:
            assert 3 < validation_loss(split_of(), engine) < 6
    assert engine.gradient_accumulation_steps() == accumulation
    whole = map(safe_get_full_fp32_param, model.parameters()) if stage == 3 else model.parameters()
    found.append(torch.cat([weights.detach().flatten() for weights in whole]))
torch.save(found, f"{folder}/{dist.get_rank()}.pt")

# The manual's loop, with this rank's split in place of Ray Train's.
guide = blocks(ROOT / "docs/how-to/large-models.md", "python")
os.chdir(tempfile.mkdtemp(dir=folder))
exec(guide[0] + next(block for block in guide if "deepspeed" in block))
ray.train.get_dataset_shard = lambda name: split_of()
CONFIG = model.config
assert 0 < with_deepspeed() < 4
"""


@pytest.mark.quick
@pytest.mark.timeout(900)
def test_every_zero_stage_has_the_weights_of_one_process(tmp_path, monkeypatch):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    target = ["--no-deps", "--target", tmp_path / "packages"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *target, *PACKAGES], check=True)
    (tmp_path / "rank.py").write_text(RANK)
    with local_ray():
        address = ray.get_runtime_context().gcs_address
        torchrun(tmp_path / "rank.py", address, tmp_path, path=[stacks.EXAMPLES, target[-1]])
        expected = stacks.by_hand("llama")
    most = 1e-3 * (expected - stacks.weights_of(stacks.model_of("llama"))).norm()
    for case, weights in zip(CASES, torch.load(tmp_path / "0.pt"), strict=True):
        assert (weights - expected).norm() < most, case
