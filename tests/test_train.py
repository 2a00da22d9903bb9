"""`EqualSplitConfig` under a real `TorchTrainer`."""

import json

import pytest
import ray
from ray.data import ExecutionOptions
from ray.train import RunConfig, ScalingConfig
from ray.train.torch import TorchTrainer

from ray_equal_split import EqualSplitConfig, SplitIterator, pack
from tests.helpers import blocks_of, eventually, live_actors

pytestmark = pytest.mark.usefixtures("cluster")


def fit(loop, datasets, config, folder):
    TorchTrainer(
        loop,
        datasets=datasets,
        dataset_config=config,
        scaling_config=ScalingConfig(num_workers=2),
        run_config=RunConfig(storage_path=str(folder)),
    ).fit()


@pytest.mark.job
def test_ranks_take_equal_steps_over_an_unpredictable_stream(tmp_path):
    def sequences(batch):
        import numpy as np

        random = np.random.default_rng()
        kept = batch["id"][random.random(len(batch["id"])) < random.uniform(0.2, 0.9)]
        return {"input_ids": [[row] * random.integers(1, 30) for row in kept]}

    def loop():
        import torch

        from ray_equal_split.torch import PackedCollator

        train, val, whole = map(ray.train.get_dataset_shard, ("train", "val", "whole"))
        steps = [0, 0, 0]
        for epoch in range(3):
            for batch in train.iter_torch_batches(batch_size=4, collate_fn=PackedCollator()):
                sizes = torch.tensor([len(batch["input_ids"])])
                torch.distributed.all_reduce(sizes)
                assert sizes.item() == 8
                steps[epoch] += 1
        seen = {
            "steps": steps,
            "val": len(list(val.iter_rows())),
            "whole": len(list(whole.iter_rows())),
            "ours": [isinstance(shard, SplitIterator) for shard in (train, val, whole)],
        }
        (tmp_path / f"{ray.train.get_context().get_world_rank()}.json").write_text(json.dumps(seen))

    before = live_actors("Coordinator")
    train = ray.data.range(1000, override_num_blocks=10).map_batches(sequences, batch_size=None)
    config = EqualSplitConfig(
        ["train", "val"], multiple_of=4, per_dataset={"val": {"remainder": "pad"}}
    )
    datasets = {"train": pack(train, 64), "val": blocks_of([9]), "whole": blocks_of([9])}
    fit(loop, datasets, config, tmp_path)

    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert min(first["steps"]) > 3
    assert (first["val"], first["whole"], first["ours"]) == (8, 9, [True, True, False])
    eventually(lambda: live_actors("Coordinator") <= before)


@pytest.mark.job
def test_a_misspelt_dataset_name_fails_the_job(tmp_path):
    config = EqualSplitConfig(per_dataset={"valid": {"remainder": "pad"}})
    with pytest.raises(Exception, match=r"per_dataset names \['valid'\].*\['val'\]"):
        fit(lambda: ray.train.get_dataset_shard("val"), {"val": blocks_of([9])}, config, tmp_path)


def test_execution_options_apply_by_name_and_leave_the_dataset_alone():
    ds = blocks_of([4])
    config = EqualSplitConfig(execution_options={"a": ExecutionOptions(preserve_order=True)})
    (shards,) = config.configure({"a": ds, "b": ds}, 1, None, None)
    ordered = [shard.get_context().execution_options.preserve_order for shard in shards.values()]
    assert ordered == [True, False]
    assert not ds.context.execution_options.preserve_order
    assert ds.name is None
