"""A resume on a cluster with another number of CPUs, where Ray cuts the files into other blocks."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from local_ray import local_ray

from ray_equal_split import pack, streaming_split
from tests.helpers import flat

ROWS = 6000


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("reader", ["default", "v1"])
def test_no_row_is_repeated_or_missed(tmp_path, reader, packed):
    for part in range(6):
        rows = range(part * 1000, part * 1000 + 1000)
        table = pa.table({"id": rows, "input_ids": [[row] * (1 + row % 500) for row in rows]})
        pq.write_table(table, tmp_path / f"{part}.parquet", row_group_size=100)

    def job(cpus, n, state=None, steps=None):
        with local_ray(num_cpus=cpus):
            context = ray.data.DataContext.get_current().copy()
            context.use_datasource_v2 &= reader == "default"
            context.read_op_min_num_blocks = 2 * cpus  # So that even small files follow the CPUs.
            with ray.data.DataContext.current(context):
                ds = ray.data.read_parquet(tmp_path, shuffle=ray.data.FileShuffleConfig(seed=5))
            blocks = ds.materialize().num_blocks()
            ds = pack(ds, 512, window=700) if packed else ds
            splits = streaming_split(ds, n, deterministic=True, remainder="pad", padding_column="p")
            for split in splits if state else ():
                split.load_state_dict(json.loads(state))
            seen = []
            loops = [split.iter_batches(batch_size=50, batch_format="pyarrow") for split in splits]
            for count, step in enumerate(zip(*loops, strict=True), start=1):
                seen += (row["id"] for batch in step for row in batch.to_pylist() if not row["p"])
                if count == steps:
                    state = json.dumps(splits[0].state_dict())
                    break
            return flat(seen) if packed else seen, state, blocks

    before, state, blocks = job(cpus=2, n=4, steps=7)
    after, _, other_blocks = job(cpus=8, n=3, state=state)
    if reader == "v1":  # The newer reader cuts by size, so it may give both clusters the same.
        assert blocks != other_blocks
    assert sorted(before + after) == list(range(ROWS))
