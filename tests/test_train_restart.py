"""Real `TorchTrainer` jobs that lose a worker and go on from their checkpoint."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pytest
import ray
import ray.train.torch
import torch
import torch.distributed as dist
from ray.data import RandomSeedConfig
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig, TrainingFailedError

from ray_equal_split import EqualSplitConfig
from ray_equal_split.torch import data_loader

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.job]

ROWS, EPOCHS = 101, 3


def fit(storage, workers, *, die_at=None, max_failures=0):
    """A job that saves on each epoch's fourth step. Its last rank dies at `die_at`, once."""

    def features(batch):
        return {**batch, "x": np.stack([np.sin(batch["id"] * k) for k in (1, 2)], 1).astype("f4")}

    def train():
        torch.manual_seed(0)
        model = ray.train.torch.prepare_model(torch.nn.Linear(2, 1))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
        loader = data_loader(ray.train.get_dataset_shard("train"), 4)
        parts = {"model": model, "optimizer": optimizer, "loader": loader}
        seen, resumed_at = torch.zeros(EPOCHS, ROWS), None
        if checkpoint := ray.train.get_checkpoint():
            saved = torch.load(Path(checkpoint.path, "state.pt"))
            for name, part in parts.items():
                part.load_state_dict(saved[name])
            seen, resumed_at = saved["seen"], (saved["loader"]["epoch"], saved["loader"]["rows"])

        def save():
            with tempfile.TemporaryDirectory() as folder:
                state = {name: part.state_dict() for name, part in parts.items()}
                torch.save(state | {"seen": seen}, Path(folder, "state.pt"))
                first = dist.get_rank() == 0
                ray.train.report({}, Checkpoint.from_directory(folder) if first else None)
            ray.train.get_all_reported_checkpoints()  # Waits until a restart would find it.

        for epoch in range(resumed_at[0] if resumed_at else 0, EPOCHS):
            for step, batch in enumerate(loader):
                if (epoch, step) == die_at and not checkpoint and dist.get_rank() == workers - 1:
                    os._exit(1)
                (model(batch["x"])[:, 0] - batch["id"] / ROWS).square().mean().backward()
                optimizer.step()
                optimizer.zero_grad()
                counts = torch.bincount(batch["id"][~batch["repeat"]], minlength=ROWS)
                dist.all_reduce(counts)
                seen[epoch] += counts
                if step == 3:
                    save()
        weights = torch.nn.utils.parameters_to_vector(model.parameters())
        return {"weights": weights.tolist(), "seen": seen.tolist(), "resumed_at": resumed_at}

    ds = ray.data.range(ROWS, override_num_blocks=7).map_batches(features)
    shuffled = ds.randomize_block_order(seed=RandomSeedConfig(1, reseed_after_execution=True))
    trainer = ray.train.torch.TorchTrainer(
        train,
        datasets={"train": shuffled},
        dataset_config=EqualSplitConfig(
            deterministic=True, remainder="pad", padding_column="repeat"
        ),
        scaling_config=ScalingConfig(num_workers=workers),
        run_config=RunConfig(
            "job", storage_path=str(storage), failure_config=FailureConfig(max_failures)
        ),
    )
    return trainer.fit().return_value


def test_a_job_that_loses_a_worker_ends_with_the_same_weights(tmp_path):
    unbroken = fit(tmp_path / "unbroken", 2)
    broken = fit(tmp_path / "broken", 2, die_at=(1, 6), max_failures=1)
    assert (unbroken["resumed_at"], broken["resumed_at"]) == (None, (1, 16))
    assert broken["weights"] == unbroken["weights"]
    assert broken["seen"] == [[1] * ROWS] * EPOCHS


def test_a_job_that_restarts_on_fewer_workers_trains_on_every_row_once(tmp_path):
    with pytest.raises(TrainingFailedError):
        fit(tmp_path, 3, die_at=(1, 6))
    result = fit(tmp_path, 2)
    assert result["resumed_at"] == (1, 16)
    assert result["seen"] == [[1] * ROWS] * EPOCHS
