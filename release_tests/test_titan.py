"""The example's loader under torchtitan's own classes.

torchtitan needs a newer torch than the other tests, so this makes an environment of its own. That
takes a package index, and several gigabytes.
"""

import subprocess
import sys

import pytest
import ray
from local_ray import local_ray

from tests.corpus.files import write_source
from tests.manual import ROOT
from tests.torch.test_distributed import torchrun

PACKAGES = ("torch==2.15.0", "torchtitan==0.4.0", f"ray=={ray.__version__}")
RANK = """
import sys
from itertools import islice
import ray, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from titan_loader import SplitDataLoader

address, folder = sys.argv[1:]
dist.init_process_group("gloo")
ray.init(address, log_to_driver=False)
config = SplitDataLoader.Config(dataset_path=f"{folder}/tokens", tokens_per_step=8 * 48)

def build(dp):
    job = {"tokenizer": None, "max_context_length": 48, "num_tokens_per_microbatch": 2 * 48}
    return config.build(dp_world_size=dp, dp_rank=dist.get_rank() % dp, **job)

def step(batches, dp):
    total = torch.tensor(0)
    for batch in islice(batches, 4 // dp):
        is_target, inputs = batch.labels != -100, batch.to_input_dict("cpu")
        assert {value.shape for value in inputs.values()} == {(96,)} and batch.positions.max() < 48
        assert torch.equal(batch.labels[is_target], batch.input.roll(-1)[is_target])
        assert batch.loss_token_counts == is_target.sum()
        assert not is_target[batch.padding_mask].any()
        total += batch.labels[is_target].sum()
    dist.all_reduce(total)
    return int(total) * dp // 2

batches = iter(loader := build(2))
step(batches, 2), step(batches, 2)
dcp.save({"dataloader": loader}, checkpoint_id=f"{folder}/checkpoint")
whole = [step(batches, 2) for _ in range(12)]  # Several epochs.
dcp.load({"dataloader": (loader := build(1))}, checkpoint_id=f"{folder}/checkpoint")
batches = iter(loader)
assert [step(batches, 1) for _ in whole] == whole and min(whole) > 0
"""


@pytest.fixture
def python(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "-q", ROOT, *PACKAGES], check=True)
    return tmp_path / "venv/bin/python"


@pytest.mark.timeout(3600)
def test_it_shifts_its_labels_has_no_end_and_resumes_on_another_mesh(python, tmp_path):
    write_source(tmp_path / "tokens", 1, 1, 60)
    (tmp_path / "rank.py").write_text(RANK)
    with local_ray():
        address = ray.get_runtime_context().gcs_address
        torchrun(tmp_path / "rank.py", address, tmp_path, path=[ROOT / "examples"], python=python)
