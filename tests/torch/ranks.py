"""What test_distributed.py runs under `torchrun`. Each rank writes what it found to a file."""

import json
import os
import sys
import time
from pathlib import Path

import psutil
import pyarrow as pa
import ray
import torch
import torch.distributed as dist

from ray_equal_split import pack
from ray_equal_split.torch import PackedCollator, distributed_split

SEQUENCES = [list(range(3, 3 + length)) for length in (9, 2, 7, 5, 3, 10, 8)]


def rank_0_leaves_first(folder):
    found = {}
    try:
        distributed_split(ray.data.range(1) if RANK == 0 else None, remainder="keep")
    except ValueError as error:
        found["error"] = str(error)
    rows = ray.data.from_items([{"id": row} for row in range(40)], override_num_blocks=4)
    split = distributed_split(rows.map(lambda row: row) if RANK == 0 else None)
    pids = [os.getpid()]
    dist.broadcast_object_list(pids)
    while RANK and psutil.pid_exists(pids[0]):
        time.sleep(0.1)
    # Rank 1's second epoch begins its pipeline when rank 0 is gone.
    return found | {"rows": [[row["id"] for row in split.iter_rows()] for _ in range(1 + RANK)]}


def evaluate(folder):
    from transformers import TrainingArguments

    from ray_equal_split.torch.huggingface import SplitTrainer
    from tests.torch.models import tiny

    model, table = tiny("llama"), pa.table({"input_ids": SEQUENCES})
    alone = [torch.tensor([ids]) for ids in SEQUENCES]
    total = sum(model(ids, labels=ids, num_items_in_batch=1).loss.item() for ids in alone)
    split = distributed_split(pack(ray.data.from_arrow(table), 10), remainder="pad")  # 5 packs.
    found = {"expected": total / sum(len(ids) - 1 for ids in SEQUENCES), "losses": []}
    for size in (1, 2):
        args = TrainingArguments(folder, use_cpu=True, per_device_eval_batch_size=size)
        found["losses"].append(SplitTrainer(model, args).evaluate(split)["eval_loss"])
    labels = SplitTrainer(model, args, PackedCollator(unpack=True)).predict(split).label_ids
    return found | {"predicted": sorted((labels != -100).sum(1).tolist())}


if __name__ == "__main__":
    case, address, folder = sys.argv[1:]
    dist.init_process_group("gloo")
    RANK = dist.get_rank()
    ray.init(address, log_to_driver=False)
    Path(folder, f"{RANK}.json").write_text(json.dumps(globals()[case](folder)))
