"""Tokenizing conversations beside TRL's own preparation, and planning under an image budget.

Everything runs on one core. Both tokenizers get the same conversations in Arrow form, with
SmolLM2's tokenizer, and give labels for the assistant's turns. TRL uses its patched template.
"""

import os
import pydoc_data.topics
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ray_equal_split import plan_packs
from ray_equal_split.packing import PackOptions
from ray_equal_split.packing.planning import lay_out
from release_tests import lengths as length_sets
from release_tests.report import Table, show

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def median_time(work: Callable[[], Any]) -> tuple[float, Any]:
    result, times = work(), []
    for _ in range(3):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times), result


def tokenizing() -> Table:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import datasets
    from transformers import AutoTokenizer, LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    from ray_equal_split.text import ExampleTokenizer

    datasets.disable_progress_bars()
    tokenizer, rng = AutoTokenizer.from_pretrained(MODEL), random.Random(0)
    paragraphs = [p for p in "".join(pydoc_data.topics.topics.values()).split("\n\n") if p.strip()]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
    table = Table("tokenizing", ["conversations", "tokens each", "ours", "TRL", "speed-up"], [])
    for count, turns, length in ((4000, 2, 1), (1000, 8, 4)):
        texts = [
            ["\n\n".join(rng.sample(paragraphs, length)) for _ in range(turns)]
            for _ in range(count)
        ]
        chats = [
            [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(c)]
            for c in texts
        ]
        data = datasets.Dataset.from_dict({"messages": chats})
        with tempfile.TemporaryDirectory() as folder:
            args = SFTConfig(
                folder, assistant_only_loss=True, max_length=None, use_cpu=True, bf16=False
            )
            trainer = SFTTrainer(
                model, args, train_dataset=data.select([0]), processing_class=tokenizer
            )
            prepare = partial(trainer._prepare_dataset, data, tokenizer, args, False, None, "train")
            theirs, expected = median_time(prepare)
        ours, found = median_time(partial(ExampleTokenizer(tokenizer), data.data.table))
        assert found["input_ids"].to_pylist() == list(expected["input_ids"])
        tokens = sum(map(len, expected["input_ids"])) / count
        cells = [
            f"{count:,} of {turns} turns",
            f"{tokens:,.0f}",
            f"{ours:.2f} s",
            f"{theirs:.2f} s",
        ]
        table.rows.append([*cells, f"{theirs / ours:.1f} x"])
    return table


def budgets(folder: Path | None) -> Table:
    lengths, rng = length_sets.load("alpaca-cleaned", folder, 1_000_000), np.random.default_rng(0)
    header = [
        "images",
        "budget",
        "`ffd` over the bound",
        "`tight` over the bound",
        "time of `tight`",
    ]
    table = Table("budgets", header, [])
    for name, images in {
        "0 to 2 in each row": rng.integers(0, 3, len(lengths)),
        "0 to 2, in rows under 50 tokens": rng.integers(0, 3, len(lengths)) * (lengths < 50),
    }.items():
        most = round(images.sum() * 2048 / lengths.sum())  # So that both bind.
        bound = max(lengths.sum() / 2048, images.sum() / most)
        plan = partial(plan_packs, lengths, 2048, budgets=[(images, most)])
        seconds, tight = median_time(partial(plan, algorithm="tight"))
        excess = (f"{found.num_packs / bound - 1:.2%}" for found in (plan(), tight))
        table.rows.append([name, str(most), *excess, f"{seconds:.2f} s"])
    return table


def buckets(folder: Path | None) -> Table:
    lengths = length_sets.load("alpaca-cleaned", folder)[:10_000]
    table = Table("buckets", ["`max_length`", "padding", "rows", "rows under `ffd`"], [])
    for most in (2048, 8192, 32_768):
        plan = lay_out(lengths, PackOptions(most, algorithm="bucket")).plan
        area = np.maximum.reduceat(lengths[plan.order], plan.offsets[:-1]) @ np.diff(plan.offsets)
        rows = plan.num_packs, plan_packs(lengths, most).num_packs
        table.rows.append([f"{most:,}", f"{1 - lengths.sum() / area:.1%}", *map(str, rows)])
    return table


def run(lengths: Path | None = None) -> list[Table]:
    return [tokenizing(), budgets(lengths), buckets(lengths)]


if __name__ == "__main__":
    show(run(length_sets.folder_from_environment()))
