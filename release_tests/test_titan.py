"""The example's loader under torchtitan's own base class. It needs a package index."""

import subprocess
import sys

import ray
from local_ray import local_ray

from tests.corpus.files import write_source
from tests.manual import ROOT
from tests.torch.test_distributed import torchrun

# Without their dependencies, which would replace torch.
PACKAGES = (
    "torchtitan==0.3.0",
    "torchdata",
    "tyro",
    "spmd_types==0.2.3",
    "docstring_parser",
    "typeguard",
)
RANK = """
import sys
from itertools import islice
import ray, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from titan_loader import SplitDataLoader

address, folder = sys.argv[1:]
dist.init_process_group("gloo")
ray.init(address, log_to_driver=False)
config = SplitDataLoader.Config(dataset_path=f"{folder}/tokens", global_batch=4)

def build(dp):
    job = {"tokenizer": None, "seq_len": 48, "local_batch_size": 4 // dp}
    return config.build(dp_world_size=dp, dp_rank=dist.get_rank() % dp, **job)

def scored(batch, dp):
    inputs, labels = batch
    is_scored = labels != -100
    assert inputs["positions"].shape == labels.shape == (4 // dp, 48)
    assert torch.equal(labels[:, :-1][is_scored[:, :-1]], inputs["input"][:, 1:][is_scored[:, :-1]])
    dist.all_reduce(total := labels[is_scored].sum())
    return int(total) * dp // 2

steps = iter(loader := build(2))
next(steps), next(steps)
dcp.save({"dataloader": loader}, checkpoint_id=f"{folder}/checkpoint")
whole = [scored(batch, 2) for batch in islice(steps, 20)]  # Several epochs.
dcp.load({"dataloader": (loader := build(1))}, checkpoint_id=f"{folder}/checkpoint")
assert [scored(batch, 1) for batch in islice(loader, 20)] == whole and min(whole) > 0
"""


def test_it_shifts_its_labels_has_no_end_and_resumes_on_another_mesh(tmp_path):
    target = ["--no-deps", "--target", tmp_path / "titan"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *target, *PACKAGES], check=True)
    write_source(tmp_path / "tokens", 1, 1, 60)
    (tmp_path / "rank.py").write_text(RANK)
    with local_ray():
        address, path = ray.get_runtime_context().gcs_address, [ROOT / "examples", target[-1]]
        torchrun(tmp_path / "rank.py", address, tmp_path, path=path)
