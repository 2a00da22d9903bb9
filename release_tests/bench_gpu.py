"""Tokens a second on one GPU, packed against padded. Without a GPU it measures nothing.

A Llama of about 100M parameters takes steps of at most 8,192 positions in bfloat16, on the same
sequences. Padded rows are as long as their batch's longest, and need no mask.
"""

import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from ray_equal_split import Packer
from ray_equal_split.torch import PackedCollator, scored_tokens
from release_tests.report import Table, show

LENGTH, ROWS = 2048, 4


def speed(model: Any, batches: list[dict[str, Any]]) -> float:
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in ("warm-up", "measured"):
        began = time.perf_counter()
        for batch in batches:
            moved = {n: v.to(model.device) if torch.is_tensor(v) else v for n, v in batch.items()}
            (loss := model(**moved).loss).backward()
            optimizer.step()
            optimizer.zero_grad()
        assert loss.isfinite()  # It also waits for the device.
    return int(sum(map(scored_tokens, batches))) / (time.perf_counter() - began)


def compare(device: str, sequences: int, width: int, layers: int) -> Table:
    rng = np.random.default_rng(0)
    lengths = rng.lognormal(5.5, 1, sequences).clip(2, LENGTH).astype(int)
    rows = pa.table({"input_ids": [rng.integers(0, 8000, n) for n in lengths]})
    sizes = {"hidden_size": width, "intermediate_size": 4 * width, "num_hidden_layers": layers}
    model: Any = LlamaForCausalLM(LlamaConfig(vocab_size=8000, num_attention_heads=8, **sizes))
    model.to(device, torch.bfloat16)

    def batches(packs: pa.Table, collator: PackedCollator) -> list[dict[str, Any]]:
        return [collator(packs[row : row + ROWS]) for row in range(0, len(packs), ROWS)]

    singles = rows.append_column("seq_lengths", [lengths[:, None].tolist()])
    padded = batches(singles, PackedCollator(unpack=True))
    before = speed(model, [{n: batch[n] for n in ("input_ids", "labels")} for batch in padded])
    after = speed(model, batches(Packer(LENGTH)(rows), PackedCollator(plain_scalars=True)))
    header = ["padded, tokens/s", "packed, tokens/s", "speed-up"]
    return Table("gpu", header, [[f"{before:,.0f}", f"{after:,.0f}", f"{after / before:.1f} x"]])


def run(lengths: Path | None = None) -> list[Table]:
    return [compare("cuda", 2000, 1024, 6)] if torch.cuda.is_available() else []


if __name__ == "__main__":
    show(run())
