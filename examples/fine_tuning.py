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
from ray_equal_split.torch import PackedCollator, Steps

ray.cloudpickle.register_pickle_by_value(sys.modules[__name__])  # Other machines lack this folder.

GLOBAL_BATCH = 4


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


def train(
    module: torch.nn.Module, loss_of: Callable[..., Any], one_by_one: Callable[..., Any]
) -> Any:
    """One epoch on each worker. Returns each step's loss, and its sum and count one by one."""
    model, losses = ray.train.torch.prepare_model(module, move_to_device=False), []
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)
    split, collator = ray.train.get_dataset_shard("train"), PackedCollator.for_model(model)
    for step in Steps(split, model, 2, collate_fn=lambda packs: collator(packs) | {"packs": packs}):
        alone = torch.zeros(2, dtype=torch.float64)
        for batch in step:
            with torch.no_grad():
                alone += torch.tensor(one_by_one(module, batch.pop("packs")))
            step.track(loss_of(model, batch, step)).backward()
        optimizer.step()
        optimizer.zero_grad()
        dist.all_reduce(alone)
        losses.append([step.loss, *alone.tolist()])
    return losses


def run(loop: Callable[[], Any], packs_from: Callable[[Path], Any], sample: list[Any]) -> None:
    """Train on the packs of a JSON file that holds the `sample` rows."""
    args = cluster_arguments()
    with (
        tempfile.TemporaryDirectory(dir=args.storage) as folder,
        local_ray(args.address, log_to_driver=False),
    ):
        (data := Path(folder, "data.json")).write_text(json.dumps(sample))
        config = EqualSplitConfig(global_batch=GLOBAL_BATCH)
        datasets = {"train": packs_from(data)}
        totals = fit(loop, 2, storage=folder, gpus=False, datasets=datasets, dataset_config=config)
    losses = [(packed, alone / count) for packed, alone, count in totals]
    print(f"the losses are means over {sum(step[2] for step in totals):.0f} items")
    for step, (packed, alone) in enumerate(losses):
        print(f"step {step}: loss {packed:.5f}, and one by one {alone:.5f}")
    if max(abs(packed - alone) for packed, alone in losses) > 1e-3:
        sys.exit("packing changed the loss")
