"""What commit 8c7610c released. Never regenerate the JSON: it stands for what users have."""

import hashlib
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

from ray_equal_split import Packer, pack, streaming_split
from tests.helpers import blocks_of

RELEASE = json.loads(Path(__file__).with_name("8c7610c.json").read_text())

LENGTHS = [1 + i * i % 61 for i in range(900)]
TABLE = pa.table({"input_ids": [[i] * n for i, n in enumerate(LENGTHS)], "id": range(900)})


def digest(packs):
    text = json.dumps([str(packs.schema), packs.to_pylist()])
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def dataset(kind, folder):
    if kind == "rows":
        return blocks_of([1, 0, 30, 3, 17, 2, 14])
    if kind == "packs":
        return pack(ray.data.from_arrow([TABLE[:130], TABLE[130:]]), 512, window=200)
    for part in range(3):
        pq.write_table(TABLE.slice(300 * part, 300), folder / f"{part}.parquet")
    return pack(ray.data.read_parquet(folder), 512, window=200)


def rest_of_epoch(splits):
    loops = (split.iter_batches(batch_size=4, batch_format="pyarrow") for split in splits)
    return [[batch["id"].to_pylist() for batch in loop] for loop in loops]


@pytest.mark.parametrize("case", RELEASE["packs"], ids=lambda case: str(case["options"]))
def test_the_packs_are_the_same(case):
    assert digest(Packer(**case["options"])(TABLE)) == case["digest"]


@pytest.mark.parametrize("case", RELEASE["states"], ids=lambda case: case["data"])
def test_a_version_1_state_gives_the_same_batches(case, cluster, tmp_path):
    splits = streaming_split(dataset(case["data"], tmp_path), deterministic=True, **case["options"])
    for split in splits:
        split.load_state_dict(case["state"])
    assert rest_of_epoch(splits) == case["batches"]
