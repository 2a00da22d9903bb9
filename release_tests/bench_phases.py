"""The pause at a change in mid-run, and what `Steps(by=)` adds to a step."""

import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import ray
import torch
from local_ray import local_ray
from transformers import LlamaConfig, LlamaForCausalLM

from ray_equal_split import pack, read_corpus, streaming_split
from ray_equal_split.corpus.chunk.making import make_chunk
from ray_equal_split.corpus.stage import corpus_in
from ray_equal_split.text import tokenize
from ray_equal_split.torch import PackedCollator, Steps
from release_tests import texts
from release_tests.report import Table, show

TOKENIZER, TEXT_BYTES, CHUNK_BYTES = "HuggingFaceTB/SmolLM2-135M-Instruct", 2**26, 2**26
STEP_S, GLOBAL_BATCH, WIDTH, CHANGES_AT = 0.1, 32, 2048, (50, 100, 150)
SMALL_LLAMA = {"hidden_size": 512, "intermediate_size": 1536, "num_hidden_layers": 8}


def pauses(folder: Path) -> Table:
    for seed, name in enumerate("ab"):
        documents = texts.take_bytes(texts.pieces(2000, seed), TEXT_BYTES)
        pq.write_table(pa.table({"text": documents}), folder / f"{name}.parquet", 1000)
    sources = {name: folder / f"{name}.parquet" for name in "ab"}
    corpus = read_corpus(sources, weights={"a": 1, "b": 1}, tokens=10**9, chunk_bytes=CHUNK_BYTES)
    packs = pack(tokenize(corpus, TOKENIZER), WIDTH, algorithm="concat")

    def chunk_s() -> float:
        stream, began = corpus_in(packs), time.perf_counter()
        list(make_chunk(stream.recipe, next(stream.chunks(0, 0))))
        return time.perf_counter() - began

    def pause_s(is_planned: bool) -> float:
        changes = {step: {"weights": {"a": 100 + step, "b": 200}} for step in CHANGES_AT}
        (split,) = streaming_split(packs, 1, global_batch=GLOBAL_BATCH)
        how = {"collate_fn": PackedCollator(), "phases": changes if is_planned else {}}
        steps = Steps(split, torch.nn.Identity(), 8, max_steps=CHANGES_AT[-1] + 1, **how)
        waits, ended = [], time.perf_counter()
        for step in steps:
            waits.append(time.perf_counter() - ended)
            time.sleep(STEP_S)
            ended = time.perf_counter()
            if not is_planned and step.number + 1 in changes:
                steps.change(**changes[step.number + 1])
        split.close()
        return statistics.median(waits[step] for step in CHANGES_AT)

    chunk = min(chunk_s(), chunk_s())
    found = {"`steps.change`": pause_s(False), "a planned phase": pause_s(True)}
    rows = [[name, f"{s:.2f} s", f"{s / chunk:.2f}"] for name, s in found.items()]
    return Table(
        "phases-pause", ["new weights by", "the pause", f"in chunks of {chunk:.2f} s"], rows
    )


def breakdown() -> Table:
    draw = np.random.default_rng(0)
    rows = [draw.integers(0, 32_000, draw.integers(20, 200)) for _ in range(500)]
    table = pa.table({"input_ids": rows, "source": draw.choice(list("abcd"), len(rows))})
    packs = pack(ray.data.from_arrow(table), 512).materialize()
    model = LlamaForCausalLM(LlamaConfig(num_attention_heads=8, **SMALL_LLAMA))
    optimizer = torch.optim.AdamW(model.parameters())

    def step_s(steps: Any) -> float:
        began = time.perf_counter()
        step = next(steps)
        for batch in step:
            step.track(model(**batch)).backward()
        optimizer.step()
        optimizer.zero_grad()
        assert step.loss_by if steps is both[1] else step.loss
        return time.perf_counter() - began

    splits = (streaming_split(packs, 1, global_batch=2)[0] for _ in range(2))
    both = [Steps(split, model, by=by) for split, by in zip(splits, (None, "source"), strict=True)]
    times = np.array([list(map(step_s, both)) for _ in range(16)][1:])
    plain, added = np.median(times[:, 0]), np.median(times[:, 1] / times[:, 0]) - 1
    return Table("phases-by", ["a step", "`by=` adds"], [[f"{plain:.2f} s", f"{added:.1%}"]])


def run(lengths: Path | None = None) -> list[Table]:
    with (
        local_ray(num_cpus=os.cpu_count(), log_to_driver=False),
        tempfile.TemporaryDirectory() as folder,
    ):
        return [breakdown(), pauses(Path(folder))]


if __name__ == "__main__":
    show(run())
