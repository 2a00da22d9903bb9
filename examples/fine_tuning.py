"""What the fine-tuning examples share: a tiny model, the loop, and a check of every step's loss."""

import json
import sys
import tempfile
from collections.abc import Callable, Iterator
from itertools import accumulate, pairwise, repeat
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
    """Each sequence as a batch of its own, with the prefix that it shares. Repeats are left out."""
    for pack in (pack for pack in packs.to_pylist() if not pack.get("repeat")):
        edges, ids = pairwise(accumulate(pack["seq_lengths"], initial=0)), []
        for (start, stop), shared in zip(edges, pack.get("seq_shared", repeat(0)), strict=False):
            ids = ids[:shared] + pack["input_ids"][start:stop]
            labels = [-100] * shared + pack["labels"][start:stop]
            yield {"input_ids": torch.tensor([ids]), "labels": torch.tensor([labels])}


def train(module: torch.nn.Module, packed: Loss, one_by_one: Loss) -> list[list[float]]:
    """One epoch on each worker. Returns each step's summed loss and count, packed and alone."""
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
        losses.append(totals.tolist())
    return losses


def run(
    loop: Callable[[], Any], packs_from: Callable[[Path], Any], sample: list[Any], **options: Any
) -> None:
    """Train on the packs of a JSON file that holds the `sample` rows, split with `options`."""
    args = cluster_arguments()
    with (
        tempfile.TemporaryDirectory(dir=args.storage) as folder,
        local_ray(args.address, log_to_driver=False),
    ):
        (data := Path(folder, "data.json")).write_text(json.dumps(sample))
        config = EqualSplitConfig(multiple_of=BATCH_SIZE, **options)
        datasets = {"train": packs_from(data)}
        totals = fit(loop, 2, storage=folder, gpus=False, datasets=datasets, dataset_config=config)
    losses = [(packed / count, alone / alone_count) for packed, count, alone, alone_count in totals]
    print(f"the losses are means over {sum(step[1] for step in totals):.0f} items")
    for step, (packed, alone) in enumerate(losses):
        print(f"step {step}: loss {packed:.5f}, and one by one {alone:.5f}")
    if max(abs(packed - alone) for packed, alone in losses) > 1e-3:
        sys.exit("packing changed the loss")
