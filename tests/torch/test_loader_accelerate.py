"""Accelerate's own checkpoints of a `data_loader`. tests/examples runs it on two processes."""

import ray
from accelerate import Accelerator

from ray_equal_split import streaming_split
from ray_equal_split.torch import data_loader


def test_a_registered_loader_resumes(cluster, tmp_path):
    accelerator = Accelerator(cpu=True)
    (split,) = streaming_split(ray.data.range(6), 1, deterministic=True)
    loader = accelerator.prepare(data_loader(split, 2))
    accelerator.register_for_checkpointing(loader)
    for step, _ in enumerate(loader):
        accelerator.save_state(tmp_path / str(step))
    accelerator.load_state(tmp_path / "0")
    assert [batch["id"].tolist() for batch in loader] == [[2, 3], [4, 5]]


def test_a_loader_without_a_state_does_not_stop_a_checkpoint(cluster, tmp_path):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(data_loader(streaming_split(ray.data.range(6), 1)[0], 2))
    rows = []
    for batch in loader:
        accelerator.save_state(tmp_path)
        rows += batch["id"].tolist()
    assert sorted(rows) == list(range(6))
