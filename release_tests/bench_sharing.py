"""Shared prefixes: a training step and the packer, each with and without them. And `plan_step`.

Set PAIRS to a file of real preference pairs, in any form that `tokenize` reads. Without one, pairs
of generated lengths stand in.
"""

import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
from transformers import LlamaConfig, LlamaForCausalLM

from ray_equal_split import Packer, plan_step, read_corpus
from ray_equal_split.packing.planning.balance import cost
from ray_equal_split.text.stage import tokenize
from ray_equal_split.torch import PackedCollator
from release_tests import lengths as length_sets
from release_tests.report import Table, show

TOKENIZER, VOCABULARY = "HuggingFaceTB/SmolLM2-135M-Instruct", 1024
STEP_TOKENS, PACKER_TOKENS = 30_000, 30_000_000


def generated(groups: int, prompt: int, answers: int, answer: int) -> pa.Table:
    """Groups with log-normal lengths around these medians."""
    random, rows = np.random.default_rng(0), []
    for _ in range(groups):
        start, *ends = (
            random.integers(3, VOCABULARY, 1 + int(random.lognormal(np.log(median), 0.3))).tolist()
            for median in (prompt, *[answer] * answers)
        )
        rows.append(
            {
                "input_ids": [token for end in ends for token in start + end],
                "labels": [label for end in ends for label in [-100] * len(start) + end],
                "part_lengths": [len(start + end) for end in ends],
            }
        )
    return pa.Table.from_pylist(rows)


def real_pairs(path: str) -> pa.Table:
    rows = read_corpus(path, shuffle=False)
    return pa.concat_tables(
        tokenize(rows, TOKENIZER, invalid="drop").iter_batches(batch_format="pyarrow")
    )


def medians(*jobs: Callable[[], object], runs: int = 3) -> list[float]:
    """Each job's median time. They take turns, and the first round is not counted."""
    seconds = [[] for _ in jobs]
    for _ in range(runs + 1):
        for job, found in zip(jobs, seconds, strict=True):
            began = time.perf_counter()
            job()
            found.append(time.perf_counter() - began)
    return [statistics.median(found[1:]) for found in seconds]


def train(model: LlamaForCausalLM, collator: PackedCollator, packs: pa.Table) -> None:
    for row in range(len(packs)):
        batch = collator(packs[row : row + 1])
        batch["input_ids"] %= VOCABULARY
        batch["labels"] = batch["labels"].where(batch["labels"] < 0, batch["input_ids"])
        model(**batch).loss.backward()


def sharing(name: str, groups: pa.Table, max_length: int) -> list[str]:
    sizes = {"hidden_size": 256, "intermediate_size": 704, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=VOCABULARY, num_hidden_layers=2, **sizes))
    apart, shared = (Packer(max_length, share_prefix=share) for share in (False, True))
    is_short = apart.lengths(groups) <= max_length
    groups = groups.filter(is_short)
    tokens = apart.lengths(groups).cumsum()
    step = groups[: int(tokens.searchsorted(STEP_TOKENS)) + 1]
    saved = 1 - shared.lengths(step).sum() / apart.lengths(step).sum()
    collator = PackedCollator.for_model(model)
    before, after = medians(*(partial(train, model, collator, p(step)) for p in (apart, shared)))
    many = pa.concat_tables([groups] * (PACKER_TOKENS // int(tokens[-1]))).combine_chunks()
    plain_s, shared_s = medians(*(partial(p, many) for p in (apart, shared)), runs=7)
    times = f"{before:.1f} s", f"{after:.1f} s", f"{1 - after / before:.0%}"
    return [name, f"{max_length:,}", f"{saved:.0%}", *times, f"{shared_s / plain_s:.2f} x"]


def steps(lengths: Path | None) -> Table:
    header = [
        "lengths",
        "max_tokens",
        "busiest of 16 ranks, for 512 samples",
        "10,000 samples take",
    ]
    table = Table("plan-step", header, [])
    for name, most in (("gsm8k", 1024), ("alpaca-cleaned", 2048), ("openchat", 8192)):
        every, worst = length_sets.load(name, lengths, 10_240), 0.0
        for own in every.reshape(20, 512):
            loads = [sum(cost(own[m]).sum() for m in rank) for rank in plan_step(own, 16, most)]
            worst = max(worst, max(loads) / np.mean(loads) - 1)
        (seconds,) = medians(partial(plan_step, every[:10_000], 16, most), runs=7)
        label = length_sets.label(name, lengths)
        table.rows.append([label, f"{most:,}", f"+{worst:.2%}", f"{1000 * seconds:.0f} ms"])
    return table


def run(lengths: Path | None = None) -> list[Table]:
    path = os.environ.get("PAIRS")
    pairs = real_pairs(path) if path else generated(300, 150, 2, 200)
    header = ["groups", "max_length", "tokens saved", "step apart", "step shared", "time saved"]
    rows = [
        sharing("real pairs" if path else "generated pairs", pairs, 2048),
        sharing("8 rollouts of a long prompt", generated(40, 400, 8, 50), 4096),
    ]
    return [Table("sharing", [*header, "packing takes"], rows), steps(lengths)]


if __name__ == "__main__":
    show(run())
