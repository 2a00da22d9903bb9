"""Every Arrow type survives packing, interleaving, a local shuffle and a state."""

import datetime
import decimal

import pyarrow as pa
import pyarrow.compute as pc
import pytest
import ray
from ray._private import arrow_serialization

from ray_equal_split import Packer, pack, streaming_split
from ray_equal_split.split.resume.migrations import content_of
from tests.helpers import flat

ROWS = range(12)
WORDS = [None if row == 5 else f"a string too long to be inlined, {row // 2}" for row in ROWS]
VIEWS = pa.array(WORDS, pa.string_view())
COLUMNS = {
    "string_view": VIEWS,
    "binary_view": pa.array(WORDS, pa.binary_view()),
    "run_end": pc.run_end_encode(pa.array(WORDS)),
    "struct_of_views": pa.StructArray.from_arrays([VIEWS], ["text"]),
    "list_of_views": pa.ListArray.from_arrays(range(13), VIEWS),
    "list_of_runs": pa.ListArray.from_arrays(range(13), pc.run_end_encode(pa.array(ROWS))),
    "list_view": pa.array([[row] for row in ROWS], pa.list_view(pa.int8())),
    "dictionary": pa.array(WORDS).dictionary_encode(),
    "map": pa.array([[("key", row)] for row in ROWS], pa.map_(pa.string(), pa.int8())),
    "union": pa.UnionArray.from_sparse(pa.array([0, 1] * 6, pa.int8()), [pa.array(ROWS), VIEWS]),
    "decimal": pa.array([decimal.Decimal(row) for row in ROWS]),
    "date": pa.array([datetime.date(2000, 1, 1 + row) for row in ROWS]),
    "interval": pa.array([(row, 1, 1) for row in ROWS], pa.month_day_nano_interval()),
    "half": pa.array(ROWS, pa.float32()).cast(pa.float16()),
    "uuid": pa.array([bytes([row]) * 16 for row in ROWS], pa.uuid()),
    "null": pa.nulls(12),
}


def table_with(*names):
    return pa.table({"input_ids": [[row] for row in ROWS], **{n: COLUMNS[n] for n in names}})


@pytest.mark.parametrize("name", COLUMNS)
def test_the_packer_keeps_the_values(name):
    table = table_with(name)
    packs = Packer(5, shuffle=False)(pa.concat_tables([table[:5], table[5:]]))
    values = table[name].to_pylist()
    assert flat(packs[name].to_pylist()) == (flat(values) if name.startswith("list") else values)
    assert len(Packer(5)(table[:0])) == 0


@pytest.mark.parametrize("name", COLUMNS)
def test_a_split_keeps_the_values(cluster, name, monkeypatch):
    monkeypatch.setattr(arrow_serialization, "is_in_test", lambda: False)  # See conftest.py.

    def rows(split, **how):
        found = []
        for batch in split.iter_batches(batch_size=4, batch_format="pyarrow", **how):
            found += batch.to_pylist()
            assert how or content_of(split.state_dict())["fingerprint"]
        return found

    table = table_with(name)
    ds = ray.data.from_arrow([table[:5], table[5:]])
    first, second = streaming_split(ds, 2, deterministic=True, interleave=True)
    assert rows(first) == table.to_pylist()[::2]
    shuffled = rows(second, local_shuffle_buffer_size=4)
    assert sorted(shuffled, key=lambda row: row["input_ids"]) == table.to_pylist()[1::2]
    (packs,) = streaming_split(pack(ds, 5, window=7), 1, deterministic=True)
    assert rows(packs) == Packer(5, window=7)(table).to_pylist()
