"""Pretraining on three weighted sources. A worker is killed late in the epoch, and the job comes
back on fewer workers and with other weights, without reading again what it has trained on.
"""

import json
import os
import pydoc_data.topics
import random
import sys
import tempfile
import time
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import ray.train
import torch
import torch.distributed as dist
import train_packed
from corpus import stdlib_functions
from launch import cluster_arguments, fit
from local_ray import local_ray

from ray_equal_split import EqualSplitConfig, pack, read_corpus
from ray_equal_split.torch import PackedCollator, Steps

ray.cloudpickle.register_pickle_by_value(train_packed)  # Other machines do not have this folder.

MAX_LENGTH, GLOBAL_BATCH, EPOCH_TOKENS = 128, 12, 120_000
SAVE_AT = 60  # Of about 78 steps.
BEFORE = {"code": 0.6, "prose": 0.3, "sums": 0.1}
AFTER = {"code": 0.2, "prose": 0.2, "sums": 0.6}


def write_sources(folder: Path) -> dict[str, Path]:
    """Bytes stand in for tokens. Two sources are Parquet, and one is JSON Lines."""
    rng = random.Random(0)
    pairs = ((rng.randrange(10**6), rng.randrange(10**6)) for _ in range(3000))
    texts = {
        "code.parquet": islice(stdlib_functions(), 1500),
        "prose.parquet": "".join(pydoc_data.topics.topics.values()).split("\n\n"),
        "sums.jsonl": (f"{a} + {b} = {a + b}" for a, b in pairs),
    }
    for name, source in texts.items():
        rows = [{"input_ids": list(text.encode()[:MAX_LENGTH])} for text in source if text]
        if name.endswith(".jsonl"):
            (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
        else:
            pq.write_table(pa.Table.from_pylist(rows), folder / name, row_group_size=4)
    return {name.partition(".")[0]: folder / name for name in texts}


def train(config: dict[str, Any]) -> dict[str, Any]:
    split, collate = ray.train.get_dataset_shard("train"), PackedCollator(plain_scalars=True)
    model, optimizer = train_packed.make_model(256, MAX_LENGTH)
    steps = Steps(split, model, 4, collate_fn=lambda p: collate(p) | {"packs": p}, remix=True)
    earlier, began = [], time.perf_counter()
    if checkpoint := ray.train.get_checkpoint():
        with checkpoint.as_directory() as folder:
            saved = torch.load(Path(folder, "state.pt"))
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        steps.load_state_dict(saved["data"])
        earlier = saved["rows"]

    rows, waited = [], None
    for step in steps:
        waited = waited or time.perf_counter() - began
        for batch in step:
            train_packed.loss_of(model, batch).backward()
            rows += gather_rows(batch["packs"])
        optimizer.step()
        optimizer.zero_grad()
        if step.number + 1 == SAVE_AT and not checkpoint:
            state = {"model": model, "optimizer": optimizer, "data": steps}
            save({name: part.state_dict() for name, part in state.items()} | {"rows": rows})
        if step.number == SAVE_AT + 2 and not checkpoint and dist.get_rank() == 1:
            os._exit(1)
    return {"before": earlier, "after": rows, "waited": waited}


def gather_rows(packs: pa.Table) -> list[tuple[str, int, int]]:
    """The source, row and length of each sequence that any rank trained on in this batch."""
    own = packs.filter(pc.invert(packs["repeat"]))
    columns = (pc.list_flatten(own[n]) for n in ("source", "source_row", "seq_lengths"))
    ranks: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(ranks, list(zip(*(c.to_pylist() for c in columns), strict=True)))
    return [row for rank in ranks for row in rank]


def save(state: dict[str, Any]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        torch.save(state, Path(folder, "state.pt"))
        checkpoint = ray.train.Checkpoint.from_directory(folder)
        ray.train.report({}, checkpoint if dist.get_rank() == 0 else None)
    ray.train.get_all_reported_checkpoints()  # Waits until a restart would find it.


def run(sources: dict[str, Path], weights: dict[str, float], workers: int, storage: str) -> Any:
    corpus = read_corpus(
        sources, weights=weights, tokens=EPOCH_TOKENS, chunk_bytes=50_000, provenance=True
    )
    return fit(
        train,
        workers,
        storage=storage,
        name="pretrain",
        train_loop_config={},
        datasets={"train": pack(corpus, MAX_LENGTH)},
        dataset_config=EqualSplitConfig(global_batch=GLOBAL_BATCH),
    )


def describe(rows: list[tuple[str, int, int]]) -> str:
    tokens: Counter[str] = Counter()
    for source, _, length in rows:
        tokens[source] += length
    shares = ", ".join(f"{name} {tokens[name] / tokens.total():.0%}" for name in BEFORE)
    return f"{tokens.total():,} tokens: {shares}"


def main() -> None:
    args = cluster_arguments()
    with (
        tempfile.TemporaryDirectory(dir=args.storage) as folder,
        local_ray(args.address, log_to_driver=False),
    ):
        sources = write_sources(Path(folder))
        try:
            run(sources, BEFORE, 3, folder)
        except ray.train.TrainingFailedError:
            print(f"a worker of 3 died after step {SAVE_AT}; going on with 2, and other weights")
        result = run(sources, AFTER, 2, folder)

    print("before the checkpoint:", describe(result["before"]))
    print(f"after it, with the first batch in {result['waited']:.1f} s:", describe(result["after"]))
    rows = [row[:2] for row in result["before"] + result["after"]]
    if repeats := len(rows) - len(set(rows)):
        sys.exit(f"{repeats} rows were repeated")
    print(f"{len(rows):,} rows, none repeated")


if __name__ == "__main__":
    main()
