"""Steers a mixture while it trains: the sources with a higher validation loss get more weight."""

import json
import tempfile
from pathlib import Path
from typing import Any

import ray.train.torch
import torch
from fine_tuning import tiny_llama
from launch import cluster_arguments, fit
from local_ray import local_ray
from pretrain_mixture import write_sources
from transformers import LlamaForCausalLM

from ray_equal_split import EqualSplitConfig, pack, read_corpus
from ray_equal_split.torch import Steps, validation_loss


def train(config: dict[str, Any]) -> dict[str, Any]:
    torch.manual_seed(0)
    model = ray.train.torch.prepare_model(LlamaForCausalLM(config["model"]))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    split, holdout = map(ray.train.get_dataset_shard, ("train", "holdout"))
    steps = Steps(split, model, batch_size=4, max_steps=45, by="source")
    for step in steps:
        for batch in step:
            step.track(model(**batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step.number in (14, 29):
            # Every rank gets the same losses, so every rank makes the same change.
            losses = validation_loss(holdout, model, batch_size=8, by="source")
            steps.change(weights={source: loss**4 for source, loss in losses.items()})
    return {"phases": steps.phases, "tokens": steps.tokens_seen_by}


def main() -> None:
    args = cluster_arguments()
    with (
        tempfile.TemporaryDirectory(dir=args.storage) as folder,
        local_ray(args.address, log_to_driver=False),
    ):
        sources = write_sources(Path(folder))
        options = {"weights": dict.fromkeys(sources, 1), "holdout": 0.02, "provenance": "source"}
        parts = ("train", "holdout")
        result = fit(
            train,
            2,
            storage=folder,
            train_loop_config={"model": tiny_llama()},
            datasets={p: pack(read_corpus(sources, part=p, **options), 128) for p in parts},
            dataset_config=EqualSplitConfig(global_batch=8),
        )
    print("tokens of each source:", json.dumps(result["tokens"]))
    print("to repeat this run, pass these phases:", json.dumps(result["phases"]))


if __name__ == "__main__":
    main()
