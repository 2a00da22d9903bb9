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

from ray_equal_split import SplitError, pack, streaming_split
from ray_equal_split.torch import distributed_split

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
    split = distributed_split(pack(ray.data.from_arrow(table), 10))  # It drops one of 5 packs.
    found = {"expected": total / sum(len(ids) - 1 for ids in SEQUENCES), "losses": []}
    for size in (1, 2):
        args = TrainingArguments(folder, use_cpu=True, per_device_eval_batch_size=size)
        found["losses"].append(SplitTrainer(model, args).evaluate(split)["eval_loss"])
    rows = distributed_split(ray.data.from_items([{"input_ids": ids} for ids in SEQUENCES]))
    labels = SplitTrainer(model, args, padded).predict(rows).label_ids
    return found | {"predicted": (labels != -100).sum(1).tolist()}


def padded(rows):
    ids = [torch.tensor(row["input_ids"]) for row in rows]
    pad = torch.nn.utils.rnn.pad_sequence
    return {"input_ids": pad(ids, True), "labels": pad(ids, True, -100)}


def trained(folder, split):
    """The weights after an epoch, and after the same for BERT."""
    from transformers import TrainingArguments

    from ray_equal_split.torch.huggingface import SplitTrainer
    from tests.torch.models import tiny

    found = []
    for family in ("llama", "bert"):
        model = tiny(family)
        for module in model.modules():
            if isinstance(module, torch.nn.Dropout):
                module.p = 0.0
        args = TrainingArguments(
            folder,
            use_cpu=torch.cuda.device_count() < 2,
            per_device_train_batch_size=1,
            num_train_epochs=1,
            optim="sgd",
            learning_rate=0.1,
            save_strategy="no",
        )
        SplitTrainer(model, args, train_dataset=split).train()
        found += model.get_input_embeddings().weight.flatten().tolist()
    return found


def labelled_packs():
    return pack(ray.data.from_arrow(pa.table({"input_ids": SEQUENCES, "labels": SEQUENCES})), 10)


STEPS_OF_THREE = {"global_batch": 3}


def train(folder):
    return trained(folder, distributed_split(labelled_packs(), **STEPS_OF_THREE))


def split_on_each_rank(folder):
    try:
        return list(streaming_split(ray.data.range(10), 2)[RANK].iter_rows())
    except SplitError as error:
        return str(error)


def trainers(folder):
    cases = (evaluate, train, split_on_each_rank)
    return {case.__name__: case(folder) for case in cases}


def pipeline_mesh(folder):
    """Two stages with two data-parallel ranks each. The stages are the outer dimension."""
    import torch.distributed.checkpoint as dcp

    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("pp", "dp"))
    first, second = (
        distributed_split(ray.data.range(10), mesh=mesh["dp"], global_batch=3) for _ in "ab"
    )
    rows = []
    for batch in first.iter_batches():
        rows.append(batch["id"][~batch["repeat"]].tolist())
        if len(rows) == 2:
            dcp.save({"data": first}, checkpoint_id=f"{folder}/checkpoint")
    dcp.load({"data": second}, checkpoint_id=f"{folder}/checkpoint")
    return {"rows": rows, "resumed": [row["id"] for row in second.iter_rows() if not row["repeat"]]}


if __name__ == "__main__":
    case, address, folder = sys.argv[1:]
    dist.init_process_group()
    RANK = dist.get_rank()
    ray.init(address, log_to_driver=False)
    Path(folder, f"{RANK}.json").write_text(json.dumps(globals()[case](folder)))
