"""Padded validation gives the metric of a single process."""

import numpy as np
import pytest
import ray
import torch
import torch.distributed as dist
from launch import fit

from ray_equal_split import EqualSplitConfig
from ray_equal_split.torch import data_loader


@pytest.mark.job
def test_the_metric_on_three_workers_equals_the_single_process_one(cluster):
    errors = np.random.default_rng(0).exponential(size=100)

    def validate():
        totals = torch.zeros(4, dtype=torch.float64)
        for batch in data_loader(ray.train.get_dataset_shard("val"), 8):
            every, real = batch["data"], batch["data"][~batch["repeat"]]
            step = torch.tensor([real.sum(), len(real), every.sum(), len(every)])
            dist.all_reduce(step)  # This would hang if the ranks took different numbers of steps.
            totals += step
        return totals.tolist()

    config = EqualSplitConfig(per_dataset={"val": {"remainder": "pad", "padding_column": "repeat"}})
    ds = ray.data.from_numpy(np.split(errors, [1, 60, 67]))
    totals = fit(validate, 3, datasets={"val": ds}, dataset_config=config)
    total, rows, total_with_repeats, rows_with_repeats = totals
    assert (rows, rows_with_repeats) == (100, 102)
    assert total / rows == pytest.approx(errors.mean(), rel=1e-12)
    assert total_with_repeats / rows_with_repeats != pytest.approx(errors.mean())
