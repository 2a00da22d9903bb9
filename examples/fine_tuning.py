"""What the fine-tuning examples share: a tiny model, the loop, and a check of every step's loss."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import pyarrow as pa
import ray.train.torch
import torch
import torch.distributed as dist
from launch import cluster_arguments, fit
from local_ray import local_ray
from transformers import LlamaConfig

from ray_equal_split import EqualSplitConfig

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Other machines lack this folder.

BATCH_SIZE = 2

# A batch's summed loss, and the count that it is a mean over.
Loss = Callable[[torch.nn.Module, pa.Table], tuple[torch.Tensor, int]]


def tiny_llama() -> LlamaConfig:
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    return LlamaConfig(vocab_size=260, num_hidden_layers=1, initializer_range=0.2, **sizes)


def sequences_in(packs: pa.Table) -> Iterator[dict[str, torch.Tensor]]:
    """Each sequence as a batch of its own."""
    for pack in packs.select(["input_ids", "labels", "seq_lengths"]).to_pylist():
        for start, stop in pairwise(accumulate(pack["seq_lengths"], initial=0)):
            yield {name: torch.tensor([pack[name][start:stop]]) for name in ("input_ids", "labels")}


def train(module: torch.nn.Module, packed: Loss, one_by_one: Loss) -> list[list[float]]:
    """One epoch on each worker. Returns each step's loss, packed and with its examples alone."""
    model, losses = ray.train.torch.prepare_model(module, move_to_device=False), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    split = ray.train.get_dataset_shard("train")
    for packs in split.iter_batches(batch_size=BATCH_SIZE, batch_format="pyarrow"):
        loss, count = packed(model, packs)
        with torch.no_grad():
            totals = torch.tensor([loss, count, *one_by_one(module, packs)], dtype=torch.float64)
        dist.all_reduce(totals)
        (loss * dist.get_world_size() / totals[1]).backward()  # DDP divides by the world size.
        optimizer.step()
        optimizer.zero_grad()
        losses.append((totals[::2] / totals[1::2]).tolist())
    return losses


def run(loop: Callable[[], Any], packs_from: Callable[[Path], Any], sample: list[Any]) -> None:
    """Train on the packs of a JSON file that holds the `sample` rows."""
    args = cluster_arguments()
    with (
        tempfile.TemporaryDirectory(dir=args.storage) as folder,
        local_ray(args.address, log_to_driver=False),
    ):
        (data := Path(folder, "data.json")).write_text(json.dumps(sample))
        config = EqualSplitConfig(multiple_of=BATCH_SIZE)
        datasets = {"train": packs_from(data)}
        losses = fit(loop, 2, storage=folder, gpus=False, datasets=datasets, dataset_config=config)
    for step, (packed, alone) in enumerate(losses):
        print(f"step {step}: loss {packed:.5f}, and one by one {alone:.5f}")
    if max(abs(packed - alone) for packed, alone in losses) > 1e-3:
        sys.exit("packing changed the loss")
