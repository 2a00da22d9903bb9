"""`ExampleTokenizer` on one core, beside Transformers and beside TRL's own preparation.

Every round has new texts, so that no encoder gains from having seen them. The first is a warm-up.
"""

import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pyarrow as pa

from release_tests import texts
from release_tests.report import Table, show

ROUNDS = 5
DOCUMENTS, MESSAGES = texts.pieces(2000), texts.pieces(200, seed=1)


def race(rounds: list[Any], ours: Callable, theirs: Callable, same: Callable) -> list[float]:
    """Both sides' median times. Each round is what we get and what they get."""
    times = []
    for given in rounds:
        results, seconds = [], []
        for work, data in zip((ours, theirs), given, strict=True):
            began = time.perf_counter()
            results.append(work(data))
            seconds.append(time.perf_counter() - began)
        assert results[0]["input_ids"].to_pylist() == same(results[1]["input_ids"])
        times.append(seconds)
    return [statistics.median(side) for side in zip(*times[1:], strict=True)]


def row(work: str, peer: str, ours: float, theirs: float) -> list[str]:
    return [work, peer, f"{theirs:.2f} s", f"{ours:.3f} s", f"{theirs / ours:.1f} x"]


def documents(tokenizer: Any, examples: Any) -> list[str]:
    batches = [texts.take_bytes(DOCUMENTS, 8_000_000) for _ in range(1 + ROUNDS)]
    end = tokenizer.eos_token_id
    times = race(
        [(pa.table({"text": batch}), batch) for batch in batches],
        examples,
        lambda batch: tokenizer(batch, return_attention_mask=False, verbose=False),
        lambda rows: [ids + [end] * (ids[-1] != end) for ids in rows],
    )
    return row("8 MB of documents", "one call of the tokenizer", *times)


def chats(tokenizer: Any, examples: Any, count: int, turns: int, ascii: bool) -> list[str]:
    batches = [texts.take_chats(MESSAGES, count, turns, ascii) for _ in range(1 + ROUNDS)]
    rounds = [(pa.table({"messages": batch}), batch) for batch in batches]
    times = race(rounds, examples, tokenizer.apply_chat_template, list)
    work = f"{count:,} chats of {turns} turns{'' if ascii else ', not ASCII'}"
    return row(work, "one call of `apply_chat_template`, with no labels", *times)


def beside_trl(tokenizer: Any, examples: Any, count: int, turns: int) -> list[str]:
    import datasets
    from transformers import LlamaConfig, LlamaForCausalLM
    from trl import SFTConfig, SFTTrainer

    datasets.disable_progress_bars()
    sets = [
        datasets.Dataset.from_dict({"messages": texts.take_chats(MESSAGES, count, turns, True)})
        for _ in range(1 + ROUNDS)
    ]
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes))
    with tempfile.TemporaryDirectory() as folder:
        args = SFTConfig(
            folder, assistant_only_loss=True, max_length=None, use_cpu=True, bf16=False
        )
        first = sets[0].select([0])
        trainer = SFTTrainer(model, args, train_dataset=first, processing_class=tokenizer)
        times = race(
            [(data.data.table, data) for data in sets],
            examples,
            lambda data: trainer._prepare_dataset(data, tokenizer, args, False, None, "train"),
            list,
        )
    return row(f"{count:,} chats of {turns} turns", "TRL, with `assistant_only_loss`", *times)


def run(lengths: Path | None = None) -> list[Table]:
    os.environ |= {"TOKENIZERS_PARALLELISM": "false", "RAYON_NUM_THREADS": "1"}
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    from transformers import AutoTokenizer

    from ray_equal_split.text import ExampleTokenizer

    tokenizer = AutoTokenizer.from_pretrained(texts.MODEL)
    both, sizes = (tokenizer, ExampleTokenizer(tokenizer)), ((4000, 2), (1000, 8))
    rows = [documents(*both)]
    rows += (chats(*both, *size, ascii) for size in sizes for ascii in (True, False))
    rows += (beside_trl(*both, *size) for size in sizes)
    return [Table("tokenizing", ["work", "peer", "peer's time", "ours", "speed-up"], rows)]


if __name__ == "__main__":
    show(run())
