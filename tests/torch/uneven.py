"""A corpus whose first epochs have different numbers of packs."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import torch

from ray_equal_split import pack, read_corpus


def uneven_packs(folder):
    """Sixty sequences, each of its own token."""
    sequences = [[row] * (1 + row * 7 % 16) for row in range(60)]
    pq.write_table(pa.table({"input_ids": sequences}), folder / "uneven.parquet")
    return pack(read_corpus(folder / "uneven.parquet", seed=1), 16, window=4)


def first_tokens(packs):
    return {"id": torch.tensor(pc.unique(pc.list_flatten(packs["input_ids"])).to_pylist())}
