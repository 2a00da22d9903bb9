import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
import ray
from ray.exceptions import RayTaskError

from ray_equal_split import Packer, _ray, estimate, pack, streaming_split
from ray_equal_split.packing import stage
from tests.helpers import eventually

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("ignore:Use 'expr'")]

LENGTHS = np.random.default_rng(0).integers(1, 40, 600)
TABLE = pa.table({"input_ids": [[i] * n for i, n in enumerate(LENGTHS)], "id": range(600)})


def in_blocks(table, rows):
    return ray.data.from_arrow([table.slice(i, rows) for i in range(0, len(table), rows)])


def in_order(ds):
    ds.context.execution_options.preserve_order = True
    return ds.take_all()


@pytest.mark.parametrize("rows", [50, 333, 600])
def test_packs_do_not_depend_on_the_blocks(rows):
    packs = pack(in_blocks(TABLE, rows), 64, window=140, balance=4)
    assert in_order(packs) == Packer(64, window=140, balance=4)(TABLE).to_pylist()


def test_windows_are_exact_behind_a_map_batches_that_drops_rows():
    def thin(table):
        return table.filter(pc.greater(pc.list_value_length(table["input_ids"]), 9))

    ds = in_blocks(TABLE, 150).map_batches(thin, batch_size=100, batch_format="pyarrow")
    assert in_order(pack(ds, 64, window=100)) == Packer(64, window=100)(thin(TABLE)).to_pylist()


def test_each_window_is_a_block_and_the_users_settings_stay_as_they_were():
    ds = in_blocks(TABLE, 600)
    before = ds.context.copy()
    packs = pack(ds, 64, window=100, num_cpus=0.5).materialize()
    estimate(ds, 64)
    assert packs.num_blocks() == 6
    assert not ds.context.execution_options.preserve_order
    assert ds.context.custom_execution_callback_classes == before.custom_execution_callback_classes
    assert not ray.data.DataContext.get_current().custom_execution_callback_classes


def test_a_later_limit_counts_packs():
    assert pack(in_blocks(TABLE, 300), 640).limit(5).count() == 5


@pytest.mark.parametrize("form", ["pandas", "numpy"])
def test_blocks_of_other_forms(form):
    """Ray makes a tensor of the first block, and has no type to give the last."""
    rows = [[[1, 2], [3, 4]], [[5], [6, 7, 8]], [[], []]]

    def block(batch):
        arrays = [np.array(row) for row in rows[batch["id"][0]]]
        return pd.DataFrame({"input_ids": arrays}) if form == "pandas" else {"input_ids": arrays}

    ds = ray.data.range(3, override_num_blocks=3).map_batches(block, batch_size=1)
    assert in_order(pack(ds, 8)) == [
        {"input_ids": [6, 7, 8, 1, 2, 3, 4, 5], "seq_lengths": [3, 2, 2, 1]}
    ]


def test_a_pandas_dataset():
    ds = ray.data.from_pandas(TABLE.to_pandas())
    assert in_order(pack(ds, 64)) == Packer(64)(TABLE).to_pylist()


def test_an_empty_dataset():
    ds = in_blocks(TABLE, 300).filter(lambda row: False)
    assert pack(ds, 64).take_all() == []
    assert estimate(ds, 64, world_size=2).steps_per_epoch == 0


def test_each_run_reports_its_own_totals_once(warned):
    table = pa.table({"input_ids": [[1] * 9, [2] * 2, [3] * 2, []] * 5})
    packs = pack(in_blocks(table, 7), 4, window=4, overlong="truncate")
    assert len(list(zip(packs.iter_rows(), packs.iter_rows(), strict=True))) == 10
    report = (
        "Packing 'input_ids': left out 5 of 20 sequences as empty; "
        "truncated 5 of 20 sequences over 4 tokens, which cut 25 tokens."
    )
    assert warned.messages == [report] * 2


def test_a_task_that_runs_twice_is_counted_once(warned, monkeypatch, tmp_path):
    class FailsOnce(Packer):
        def pack(self, table):
            if table["id"][0].as_py() == 10 and not (tmp_path / "failed").exists():
                (tmp_path / "failed").touch()
                raise OSError("after the first window")
            return super().pack(table)

    monkeypatch.setattr(stage, "Packer", FailsOnce)
    ds = ray.data.from_arrow(pa.table({"input_ids": [[1] * 4, []] * 10, "id": range(20)}))
    assert pack(ds, 4, window=10, retry_exceptions=True).count() == 10
    assert (tmp_path / "failed").exists()
    assert warned.messages == ["Packing 'input_ids': left out 10 of 20 sequences as empty."]


def test_counts_leave_the_key_value_store_while_the_run_lasts(tmp_path):
    def last_one_waits(table):
        while table["id"][0].as_py() == 590 and not (tmp_path / "go").exists():
            time.sleep(0.05)
        return table

    for key in _ray.list_keys("counts/"):  # Of tasks that earlier tests cancelled.
        _ray.delete_key(key)
    _ray.write_key(abandoned := "counts/of a driver that died/[0, 0, [1]]")
    ds = in_blocks(TABLE, 10).map_batches(last_one_waits, batch_size=None, batch_format="pyarrow")
    blocks = iter(pack(ds, 64, window=10).iter_internal_ref_bundles())
    try:
        assert len(list(itertools.islice(blocks, 59))) == 59
        assert _ray.read_key(abandoned) is None
        eventually(lambda: not _ray.list_keys("counts/"))
    finally:
        (tmp_path / "go").touch()
    assert len(list(blocks)) == 1
    assert not _ray.list_keys("counts/")


def test_packs_survive_parquet_and_are_not_packed_again(tmp_path):
    pack(in_blocks(TABLE, 600), 64, align=4).write_parquet(tmp_path)
    stored = ray.data.read_parquet(tmp_path)
    with pytest.raises(ValueError, match="already packed"):
        pack(stored, 128)
    assert in_order(stored) == Packer(64, align=4)(TABLE).to_pylist()


@pytest.mark.parametrize("call", [pack, estimate])
def test_errors_come_at_the_call_where_the_schema_is_known(call):
    ds = in_blocks(TABLE, 600)
    with pytest.raises(ValueError, match="no column 'tokens'"):
        call(ds, 64, column="tokens")
    with pytest.raises(TypeError, match="'id' must hold lists of integer token ids"):
        call(ds, 64, column="id")
    with pytest.raises(ValueError, match="max_length must be at least 1"):
        call(ds, 0)
    with pytest.raises(TypeError, match=r"unknown options.*windw.*did you mean 'window'"):
        call(ds, 64, windw=5)
    with pytest.raises(TypeError, match=r"expected a ray\.data\.Dataset"):
        call(TABLE, 64)


def test_other_errors_come_when_the_pipeline_runs():
    ds = in_blocks(TABLE, 600)
    overlong, missing = pack(ds, 38), pack(ds.map(lambda row: {"text": "a"}), 64)
    with pytest.raises(RayTaskError, match="sequence of 39 tokens in column 'input_ids' exceeds"):
        overlong.materialize()
    with pytest.raises(RayTaskError, match="no column 'input_ids'"):
        missing.materialize()


@pytest.mark.parametrize(
    ("world_size", "remainder", "balance"), [(1, "drop", None), (3, "pad", None), (4, "drop", 4)]
)
def test_the_estimate_is_what_the_job_then_takes(world_size, remainder, balance):
    ds = in_blocks(TABLE, 170).filter(lambda row: row["id"] % 7 > 0)
    options = {"window": 90, "overlong": "split", "algorithm": "tight", "balance": balance}
    expected = estimate(
        ds, 32, world_size=world_size, batch_size=2, grad_accum=3, remainder=remainder, **options
    )
    splits = streaming_split(
        pack(ds, 32, **options),
        world_size,
        multiple_of=6,
        remainder=remainder,
        deterministic=True,
        interleave=True,
    )

    def costs(split):
        batches = split.iter_batches(batch_size=6, batch_format="pyarrow")
        steps = [batch["seq_lengths"].combine_chunks().flatten().to_numpy() for batch in batches]
        return [(lengths + lengths**2 / 49_152).sum() for lengths in steps]

    with ThreadPoolExecutor(world_size) as pool:
        work = np.array(list(pool.map(costs, splits)))
    assert work.shape == (world_size, expected.steps_per_epoch)
    if remainder == "drop":
        assert 1 - work.mean() / work.max(axis=0).mean() == pytest.approx(expected.idle_share)


@pytest.mark.parametrize("blocks", [1, 7])
def test_parquet_gives_the_same_packs_in_any_blocks(blocks, tmp_path):
    for part in range(3):
        pq.write_table(TABLE.slice(200 * part, 200), tmp_path / f"{part}.parquet", 60)
    ds = ray.data.read_parquet(tmp_path, override_num_blocks=blocks)
    packs = in_order(pack(ds, 64, window=70))
    assert packs == Packer(64, window=70)(TABLE).to_pylist()
