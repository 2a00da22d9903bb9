"""A steered job that loses a node has each source's losses of one unbroken rank. It draws them."""

import json
import random
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import matplotlib.figure
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray.train.torch
import torch
import torch.distributed as dist
from ray.train import Checkpoint, FailureConfig, RunConfig, ScalingConfig

from ray_equal_split import EqualSplitConfig, pack, read_corpus, streaming_split
from ray_equal_split.torch import Steps
from release_tests.test_elastic import STORE, cluster  # noqa: F401
from tests.helpers import eventually
from tests.torch import models

pytestmark = pytest.mark.timeout(1200)

STEPS, FIRST_BATCH, CHANGE_AT, SAVE_AT, LOSS_AT = 60, 4, 24, 33, 36
PLANNED = {6: {"global_batch": 8}, 12: {"global_batch": 16}, 48: {"max_length": 64}}
PLOT = Path(__file__).parents[1] / "docs/phases.svg"


def write_corpus(folder):
    rng, sources = random.Random(0), {}
    documents = {
        "counting": lambda n: list(range(start := rng.randrange(3, 20), start + n)),
        "echoes": lambda n: [rng.randrange(3, 60)] * n,
        "noise": lambda n: [rng.randrange(50, 58) for _ in range(n)],
    }
    for name, document in documents.items():
        rows = [document(rng.randint(2, 40)) for _ in range(900)]
        pq.write_table(pa.table({"input_ids": rows}), folder / f"{name}.parquet", 30)
        sources[name] = folder / f"{name}.parquet"
    return read_corpus(sources, weights=dict.fromkeys(sources, 1), provenance="source")


def loop_for(folder):
    def loop():
        llama = models.tiny("llama")
        model = ray.train.torch.prepare_model(llama)
        optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
        split = ray.train.get_dataset_shard("train")
        steps = Steps(split, model, 2, max_steps=STEPS, phases=PLANNED, by="source")
        parts = {"model": llama, "optimizer": optimizer, "steps": steps}
        if checkpoint := ray.train.get_checkpoint():
            for name, state in torch.load(Path(checkpoint.path, "state.pt")).items():
                parts[name].load_state_dict(state)
        for step in steps:
            if step.number == LOSS_AT and not checkpoint:
                ray.train.get_all_reported_checkpoints()
                (folder / "reached").touch()
                time.sleep(600)  # Until Ray Train starts the workers anew.
            for batch in step:
                step.track(model(**batch)).backward()
            optimizer.step()
            optimizer.zero_grad()
            if dist.get_rank() == 0:
                found = [step.loss_by, dist.get_world_size()]
                (folder / f"{step.number}.json").write_text(json.dumps(found))
            if step.number + 1 == CHANGE_AT:
                steps.change(weights={name: 1 / loss**2 for name, loss in step.loss_by.items()})
            if step.number + 1 == SAVE_AT:
                with tempfile.TemporaryDirectory() as own:
                    torch.save({n: p.state_dict() for n, p in parts.items()}, f"{own}/state.pt")
                    saved = Checkpoint.from_directory(own)
                    ray.train.report({}, saved if dist.get_rank() == 0 else None)
        return {"phases": steps.phases, "tokens": steps.tokens_seen_by}

    return loop


def test_each_source_has_the_losses_of_one_unbroken_rank(cluster, tmp_path):  # noqa: F811
    packs = pack(write_corpus(tmp_path), 32, algorithm="concat")
    nodes = [cluster.add_node(num_cpus=1, resources={"trains": 1}, **STORE) for _ in range(3)]
    trainer = ray.train.torch.TorchTrainer(
        loop_for(tmp_path),
        datasets={"train": packs},
        dataset_config=EqualSplitConfig(global_batch=FIRST_BATCH),
        scaling_config=ScalingConfig(
            num_workers=(2, 3),
            resources_per_worker={"trains": 1},
            elastic_resize_monitor_interval_s=1,
        ),
        run_config=RunConfig(storage_path=str(tmp_path), failure_config=FailureConfig(3)),
    )
    job = ThreadPoolExecutor(1).submit(trainer.fit)
    eventually(lambda: (tmp_path / "reached").exists() or job.done(), 400)
    cluster.remove_node(nodes.pop())
    result = job.result().return_value
    found = (json.loads((tmp_path / f"{n}.json").read_text()) for n in range(STEPS))
    elastic, sizes = zip(*found, strict=True)
    assert sizes == (3,) * SAVE_AT + (2,) * (STEPS - SAVE_AT)
    assert list(map(int, result["phases"])) == sorted([*PLANNED, CHANGE_AT])

    model = models.tiny("llama")
    optimizer, unbroken = torch.optim.AdamW(model.parameters(), lr=3e-3), []
    (split,) = streaming_split(packs, 1, global_batch=FIRST_BATCH)
    steps = Steps(split, model, 16, max_steps=STEPS, phases=result["phases"], by="source")
    for step in steps:
        for batch in step:
            step.track(model(**batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        unbroken.append(step.loss_by)
    assert list(elastic) == [pytest.approx(losses, abs=1e-4) for losses in unbroken]
    assert steps.tokens_seen_by == result["tokens"]
    draw(unbroken, elastic)


def draw(unbroken, elastic):
    figure = matplotlib.figure.Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name in sorted(unbroken[-1]):
        curves = [[losses.get(name) for losses in run] for run in (unbroken, elastic)]
        (line,) = axes.plot(curves[0], label=name)
        axes.plot(curves[1], "x", color=line.get_color(), markersize=4)
    events = {step: "{}={}".format(*next(iter(phase.items()))) for step, phase in PLANNED.items()}
    events |= {CHANGE_AT: "new weights, live", SAVE_AT: "from 3 ranks to 2"}
    for step, text in events.items():
        axes.axvline(step - 0.5, color="gray", linestyle=":")
        height, side = (0.02, "bottom") if step < CHANGE_AT else (0.98, "top")
        axes.text(step, height, text, rotation=90, va=side, transform=axes.get_xaxis_transform())
    axes.set(xlabel="step", ylabel="loss", ylim=(0, 7))
    axes.set_title("Lines: one unbroken rank. Crosses: the job that lost a node.", size="medium")
    axes.legend(loc="lower right", ncols=3)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure.savefig(PLOT, metadata={"Date": None, "Creator": None})
