"""A job that loses and gains nodes has the losses of one unbroken rank. It draws their plot."""

import json
import os
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import matplotlib.figure
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.train.torch
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from local_ray import local_ray, no_cloud_probe
from ray.cluster_utils import Cluster
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard

from ray_equal_split import EqualSplitConfig, pack, read_corpus, streaming_split
from ray_equal_split.torch import PackedCollator, Steps, optimizer_steps
from tests.helpers import eventually
from tests.torch import models

pytestmark = pytest.mark.timeout(1200)

GLOBAL_BATCH, EPOCHS, STORE = 8, 2, {"object_store_memory": 100 * 2**20}
WORLD_SIZES = [3, 2, 3]  # Three does not divide the batch.
PLOT = Path(__file__).parents[1] / "docs/elastic.svg"
CURVES = {}

ray.cloudpickle.register_pickle_by_value(models)


@pytest.fixture(scope="module")
def cluster():
    # Ray Train may first try to start on a node that has gone.
    patience = mock.patch.dict(os.environ, RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S="30")
    with no_cloud_probe(), patience:
        quick = {"health_check_period_ms": 300, "health_check_initial_delay_ms": 0}
        head = {"num_cpus": 2, "include_dashboard": False, "_system_config": quick, **STORE}
        cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            with local_ray(cluster.address):
                yield cluster
        finally:
            cluster.shutdown()


@pytest.fixture(scope="module")
def packs(cluster, tmp_path_factory):
    rng, path = random.Random(0), tmp_path_factory.mktemp("data") / "tokens.parquet"
    starts = (rng.randrange(40) for _ in range(240))
    rows = [list(range(3 + start, 3 + start + rng.randint(2, 20))) for start in starts]
    pq.write_table(pa.table({"input_ids": rows}), path, row_group_size=10)
    return pack(read_corpus(path), 32)


@pytest.fixture(scope="module")
def unbroken(packs):
    model = models.tiny("llama")
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    (split,) = streaming_split(packs, 1, global_batch=GLOBAL_BATCH)
    for step in Steps(split, model, GLOBAL_BATCH, epochs=EPOCHS):
        for batch in step:
            step.track(model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(step.loss)
    return losses


def loop_for(is_sharded, folder, changes):
    def loop():
        model = models.tiny("llama")
        if is_sharded:
            for part in (*model.model.layers, model):
                fully_shard(part, mesh=dist.init_device_mesh("cpu", (dist.get_world_size(),)))
        else:
            model = ray.train.torch.prepare_model(model)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        steps = Steps(ray.train.get_dataset_shard("train"), model, 2, epochs=EPOCHS)

        def state():
            weights, moments = get_state_dict(model, optimizer)
            return {"model": weights, "optimizer": moments, "steps": steps}

        if checkpoint := ray.train.get_checkpoint():
            dcp.load(saved := state(), checkpoint_id=checkpoint.path)
            loaded = {"model_state_dict": saved["model"], "optim_state_dict": saved["optimizer"]}
            set_state_dict(model, optimizer, **loaded)
        for step in steps:
            if changes.get(step.number, dist.get_world_size()) != dist.get_world_size():
                ray.train.get_all_reported_checkpoints()
                (folder / f"reached {step.number}").touch()
                time.sleep(600)  # Until Ray Train starts the workers anew.
            for batch in step:
                step.track(model(**batch).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                (folder / f"{step.number}.json").write_text(
                    json.dumps([step.loss, dist.get_world_size()])
                )
            if step.number + 2 in changes:  # So that each restart does one step again.
                with tempfile.TemporaryDirectory() as own:
                    dcp.async_save(state(), checkpoint_id=own).result()
                    ray.train.report({}, Checkpoint.from_directory(own))

    return loop


@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2"])
def test_every_loss_is_that_of_one_unbroken_rank(cluster, packs, unbroken, tmp_path, wrapper):
    rng, half = random.Random(wrapper), len(unbroken) // 2
    at = rng.randrange(3, half - 1), rng.randrange(half + 2, len(unbroken) - 2)
    changes = dict(zip(at, WORLD_SIZES[1:], strict=True))

    def add_node():
        return cluster.add_node(num_cpus=1, resources={"trains": 1}, **STORE)

    nodes = [add_node() for _ in range(WORLD_SIZES[0])]
    trainer = ray.train.torch.TorchTrainer(
        loop_for(wrapper == "FSDP2", tmp_path, changes),
        datasets={"train": packs},
        dataset_config=EqualSplitConfig(global_batch=GLOBAL_BATCH),
        scaling_config=ScalingConfig(
            num_workers=(2, 3),
            resources_per_worker={"trains": 1},
            elastic_resize_monitor_interval_s=1,
        ),
        run_config=RunConfig(storage_path=str(tmp_path), failure_config=FailureConfig(5)),
    )

    pool = ThreadPoolExecutor(1)
    job = pool.submit(trainer.fit)  # Only the main thread can start a node.
    for number, size in changes.items():
        reached = tmp_path / f"reached {number}"
        eventually(lambda reached=reached: reached.exists() or job.done(), 400)
        if size < len(nodes):
            cluster.remove_node(nodes.pop(rng.randrange(len(nodes))))
        else:
            nodes.append(add_node())
    job.result()
    for node in nodes:
        cluster.remove_node(node)
    steps = [json.loads((tmp_path / f"{n}.json").read_text()) for n in range(len(unbroken))]
    losses, sizes = CURVES[wrapper] = tuple(zip(*steps, strict=True))
    assert [sizes[0], *(sizes[number] for number in at)] == WORLD_SIZES
    assert losses == pytest.approx(unbroken, abs=1e-5)
    print(
        f"{wrapper}: at most {max(abs(a - b) for a, b in zip(losses, unbroken, strict=True)):.1e}"
    )


def test_whole_blocks_give_other_losses(packs, unbroken):
    """Two ranks' batches, which one process adds up."""
    model = models.tiny("llama")
    optimizer, collator = (
        torch.optim.AdamW(model.parameters(), lr=3e-3),
        PackedCollator.for_model(model),
    )
    splits = streaming_split(packs, 2, deterministic=True, remainder="pad", multiple_of=4)
    losses = []
    for _ in range(EPOCHS):
        loops = (split.iter_torch_batches(batch_size=4, collate_fn=collator) for split in splits)
        for step in optimizer_steps((b for both in zip(*loops, strict=True) for b in both), 2):
            (loss := sum(model(**batch).loss for batch in step)).backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    assert max(abs(a - b) for a, b in zip(losses, unbroken, strict=True)) > 1e-2
    if len(CURVES) == 2:
        draw(unbroken, losses)


def draw(unbroken, control):
    figure = matplotlib.figure.Figure(figsize=(7, 4), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[4, 1])
    top.plot(unbroken, color="black", label="one rank, unbroken")
    top.plot(control, ":", color="gray", label="two ranks, without global_batch")
    for (name, (losses, sizes)), marker in zip(CURVES.items(), "x+", strict=True):
        top.plot(losses, marker, label=f"{name}, elastic")
        bottom.step(range(len(sizes)), sizes, where="mid")
    top.set(ylabel="loss")
    top.legend()
    bottom.set(xlabel="step", ylabel="ranks", yticks=sorted(set(WORLD_SIZES)))
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(PLOT, metadata={"Date": None, "Creator": None})
