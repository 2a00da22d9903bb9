"""The whole job: padded batches on Ray's splitter, against packed batches on ours.

Both jobs train the demo's model, with the demo's loop, through `TorchTrainer` on 2 workers. The
data are 400 functions of Python's standard library as bytes, cut into pieces of at most 512 and
shuffled once. A batch has 4 rows in both, so it needs the same memory at most. The padded job pads
each batch only to its longest row, and uses the plain causal attention kernel. The packed job packs
again in every epoch, and pays for an attention mask.

Tokens are those that the loss scores, over both ranks, and the time is the slower rank's. The wait
is the time that a rank spent outside its training steps, as a mean over the ranks. The first epoch
starts Ray Data's processes, so it is shown apart. The other figures are medians of 3 more epochs.
"""

import itertools
import random
import time
from pathlib import Path
from statistics import median
from typing import Any

import pyarrow as pa
import ray
import torch
import train_packed
from corpus import stdlib_functions
from launch import fit
from local_ray import local_ray
from ray.data.collate_fn import ArrowBatchCollateFn
from ray.train import DataConfig
from torch.nn.utils.rnn import pad_sequence
from train_packed import loss_of, make_model

from ray_equal_split import EqualSplitConfig, pack
from ray_equal_split.torch import PackedCollator, optimizer_steps
from release_tests.report import Table, show

WORKERS, EPOCHS, BATCH_SIZE, MAX_LENGTH, DOCUMENTS = 2, 4, 4, 512, 400


def measure(
    ds: ray.data.Dataset, config: DataConfig, collator: ArrowBatchCollateFn
) -> dict[str, float]:
    def train() -> list[dict[str, float]]:
        model, optimizer = make_model(256, MAX_LENGTH)
        split, epochs = ray.train.get_dataset_shard("train"), []
        for _ in range(EPOCHS):
            steps, tokens, began = 0, 0.0, time.perf_counter()
            batches = split.iter_torch_batches(batch_size=BATCH_SIZE, collate_fn=collator)
            waits: list[float] = []
            for (batch,) in optimizer_steps(timed(batches, waits)):
                loss_of(model, batch).backward()
                optimizer.step()
                optimizer.zero_grad()
                steps, tokens = steps + 1, tokens + WORKERS * batch["num_items_in_batch"]
            seconds = time.perf_counter() - began
            epochs.append(
                {"steps": steps, "tokens": tokens, "seconds": seconds, "waited": sum(waits)}
            )
        return epochs

    def timed(batches: Any, waits: list[float]) -> Any:
        asked = time.perf_counter()
        for batch in batches:
            waits.append(time.perf_counter() - asked)
            yield batch
            asked = time.perf_counter()

    first, *later = fit(train, WORKERS, datasets={"train": ds}, dataset_config=config)
    medians = {name: median(epoch[name] for epoch in later) for name in first}
    speed = median(epoch["tokens"] / epoch["seconds"] for epoch in later)
    return medians | {"speed": speed, "first wait": first["waited"]}


def run(lengths: Path | None) -> list[Table]:
    class PaddingCollator(ArrowBatchCollateFn):  # Local, so that it reaches the workers by value.
        def __call__(self, batch: pa.Table) -> dict[str, torch.Tensor]:  # type: ignore[override]
            rows = [torch.tensor(row) for row in batch["input_ids"].to_numpy()]
            labels = pad_sequence(rows, batch_first=True, padding_value=-100)
            tokens = labels.clamp(min=0)
            labels[:, 0] = -100  # Nothing predicts it, so it must not count as scored.
            return {"input_ids": tokens, "labels": labels}

    ray.cloudpickle.register_pickle_by_value(train_packed)
    pieces = [
        list(text[start : start + MAX_LENGTH])
        for text in map(str.encode, itertools.islice(stdlib_functions(), DOCUMENTS))
        for start in range(0, len(text), MAX_LENGTH)
    ]
    random.Random(0).shuffle(pieces)
    with local_ray(log_to_driver=False):
        ds = ray.data.from_arrow(pa.table({"input_ids": pieces}))
        padded = measure(ds, DataConfig(), PaddingCollator())
        packed = measure(pack(ds, MAX_LENGTH), EqualSplitConfig(), PackedCollator())

    rows = [
        [
            name,
            *(f"{job[figure]:,.0f}" for figure in ("speed", "tokens", "steps")),
            *(f"{job[figure]:.2f} s" for figure in ("seconds", "waited", "first wait")),
        ]
        for name, job in {"padded, Ray's splitter": padded, "packed, ours": packed}.items()
    ]
    header = ["job", "tokens/s", "tokens", "steps", "epoch", "wait", "wait in the first epoch"]
    return [Table("training", header, rows)]


if __name__ == "__main__":
    show(run(None))
