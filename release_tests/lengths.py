"""Sequence lengths for the benchmarks and release tests, and tables of tokens that have them.

A lengths folder holds a histogram for each set, as `NAME.csv` with the header `length,count`.
Without a folder, log-normal lengths of about the same size and shape stand in.
"""

import os
from pathlib import Path

import numpy as np
import pyarrow as pa

# Sequences, median length, spread of the logarithm, longest.
STAND_INS = {
    "wikipedia-512": (16_279_552, 200, 1.0, 512),
    "openchat": (6_144, 2_100, 0.9, 2_048),
    "alpaca-cleaned": (50_921, 58, 0.75, 1_481),
    "mooncake-conversation": (12_031, 7_255, 1.05, 126_527),
    "squad-384": (88_641, 160, 0.35, 384),
    "gsm8k": (7_473, 142, 0.35, 434),
}


def folder_from_environment() -> Path | None:
    return Path(os.environ["LENGTHS"]) if os.environ.get("LENGTHS") else None


def label(name: str, folder: Path | None) -> str:
    return name if folder else f"generated like {name}"


def load(name: str, folder: Path | None, count: int | None = None) -> np.ndarray:
    """The whole set in random order, or `count` lengths drawn from it."""
    rng = np.random.default_rng(0)
    if folder is None:
        size, median, spread, longest = STAND_INS[name]
        lengths = rng.lognormal(np.log(median), spread, count or size)
        return lengths.astype(np.int64).clip(1, longest)
    sizes, counts = np.loadtxt(folder / f"{name}.csv", np.int64, delimiter=",", skiprows=1).T
    if count is None:
        return rng.permutation(np.repeat(sizes, counts))
    return rng.choice(sizes, count, p=counts / counts.sum())


def token_table(lengths: np.ndarray, dtype: type = np.int32) -> pa.Table:
    offsets = np.r_[0, lengths.cumsum()]
    tokens = np.arange(offsets[-1], dtype=np.uint32).astype(dtype)
    return pa.table({"input_ids": pa.ListArray.from_arrays(offsets, tokens)})
