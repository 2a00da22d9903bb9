"""Seeing inside a running job: `progress()`, the `status` command and the metrics."""

import json
import re
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from ray._private.authentication.http_token_authentication import get_auth_headers_if_auth_enabled

from ray_equal_split import Progress, SplitProgress, pack, read_corpus, source_rows, streaming_split
from ray_equal_split.cli import main
from tests.helpers import SKEWED, blocks_of, eventually, ids, numbered, record, splits_of

LEVEL = SplitProgress(0, "reading", 1, 640, 0.5, 100, 0.1, 0)
PADDED = {"multiple_of": 64, "remainder": "pad", "padding_column": "repeat"}


def job(n, everyone=None, **odd):
    splits = [replace(LEVEL, split=i, **everyone or {}) for i in range(n)]
    splits[2] = replace(splits[2], **odd)
    return Progress("train", splits)


@pytest.mark.parametrize(
    ("progress", "verdict"),
    [
        (job(4, {"idle_s": 339}, rows=608, idle_s=340), "split 2 has taken no batch for 340 s"),
        (job(4, {"idle_s": 9}, epoch=0, rows=999), "split 2 has taken no batch for 9 s"),
        (job(4, {"idle_s": 9}, rows=608, state="waiting"), "the pipeline is the limit: split 2"),
        (job(4, {"idle_s": 9}), "no split has asked for a batch for 9 s"),
        (job(4, {"waited_s": 60}), "the pipeline is the limit: splits wait for batches 60%"),
        (job(4, rows=608), "the pipeline keeps up"),
        (job(4, rows=0, idle_s=99, state="closed"), "the pipeline keeps up"),
        (job(4, {"state": "new", "idle_s": 9}), "no split has begun"),
    ],
)
def test_the_verdict(progress, verdict):
    assert str(progress).splitlines()[-1].startswith(verdict)


def test_of_many_splits_only_the_notable_are_printed():
    lines = str(job(1024, {"idle_s": 8}, rows=608)).splitlines()
    assert len(lines) < 20 and "more splits" in lines[-2]
    assert any(line.split()[:4] == ["2", "reading", "1", "608"] for line in lines)


def status(*arguments):
    address = ray.get_runtime_context().gcs_address
    return [sys.executable, "-m", "ray_equal_split.cli", "status", "--address", address, *arguments]


@pytest.mark.own_process
@pytest.mark.stress
def test_status_names_the_rank_that_stopped_while_all_hang(cluster):
    ds = blocks_of(SKEWED)
    ds.set_name("hanging")
    splits = streaming_split(ds, 3)
    loops = [iter(split.iter_batches(batch_size=10)) for split in splits]
    for split in (0, 1, 2, 0, 2):
        next(loops[split])
    eventually(lambda: splits[0].progress().verdict.startswith("split 1 has taken no batch"))
    (found,) = (
        j
        for j in json.loads(subprocess.check_output(status("--json")))
        if j["dataset"] == "hanging"
    )
    assert [(s["epoch"], s["rows"]) for s in found["splits"]] == [(0, 20), (0, 10), (0, 20)]
    with subprocess.Popen(status("--watch", "0.1"), stdout=subprocess.PIPE, text=True) as watch:
        verdicts = (line for line in watch.stdout if "split 1 has taken no batch" in line)
        assert next(verdicts) and next(verdicts)
        watch.terminate()


@pytest.mark.parametrize("address", ["local", "127.0.0.1:1"])
@pytest.mark.slow
def test_status_starts_no_cluster(address):
    command = [sys.executable, "-m", "ray_equal_split.cli", "status", "--address", address]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and re.fullmatch(
        f"ray-equal-split: error: .*{address}.*\n", done.stderr
    )


def test_watch_needs_a_pause(capsys):
    assert main(["status", "--watch", "0"]) == 1
    assert "above 0" in capsys.readouterr().err


def test_a_split_that_waits_blames_the_pipeline(cluster, tmp_path):
    def held_back(batch):
        import time

        while not (tmp_path / "go").exists():
            time.sleep(0.05)
        return batch

    (split,) = streaming_split(numbered(2).map_batches(held_back), 1)
    with ThreadPoolExecutor() as pool:
        rows = pool.submit(ids, split)
        try:
            eventually(lambda: "split 0 is waiting" in split.progress().verdict)
        finally:
            (tmp_path / "go").touch()
    (done,) = split.progress().splits
    assert (done.state, done.rows) == ("finished", len(rows.result())) and done.waited_s > 2


def mixture(folder, **options):
    for name, length in (("a", 10), ("b/c", 40)):
        rows = pa.table({"input_ids": [[row] * (1 + row % length) for row in range(400)]})
        if not (path := folder / f"{name[0]}.parquet").exists():
            pq.write_table(rows, path, row_group_size=20)
    sources = {"a": folder / "a.parquet", "b/c": folder / "b.parquet"}
    return pack(read_corpus(sources, chunk_bytes=30_000, **options), 32, overlong="drop")


def scrape():
    (node,) = ray.nodes()
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    opener.addheaders = list(get_auth_headers_if_auth_enabled({}).items())  # The cluster's token.
    with opener.open(f"http://127.0.0.1:{node['MetricsExportPort']}/metrics", timeout=60) as reply:
        found = re.findall(
            r'^ray_(\w+)\{(.*dataset="scraped.*)\} (\S+)$', reply.read().decode(), re.M
        )
    sums = {}
    for name, _, value in found:
        sums[name] = sums.get(name, 0) + float(value)
    return sums


def test_packing_and_the_mixture_show_during_a_run(cluster, tmp_path):
    splits = streaming_split(mixture(tmp_path), 2, **PADDED)
    loop = iter(splits[0].iter_batches(batch_size=4, batch_format="pyarrow"))
    tables = [next(loop)]
    eventually(lambda: splits[1].progress().packing_efficiency and splits[1].progress().mixture)
    tables += [*loop, *splits[1].iter_batches(batch_format="pyarrow")]
    rows = pa.concat_tables(tables).to_pylist()
    packs = [row["input_ids"] for row in rows if not row["repeat"]]
    tokens = sum(map(len, packs))
    eventually(lambda: splits[0].progress().packing_efficiency == tokens / (32 * len(packs)))
    assert splits[0].progress().source_tokens == {"a": 2200, "b/c": 8200}
    assert "mixture: a 21.2%, b/c 78.8%" in str(splits[0].progress())


@pytest.mark.skipif(
    ray.__version__.startswith("2.56"),
    reason="its agent deadlocks if a scrape meets a metric's first report: ray-project/ray#64946",
)
@pytest.mark.stress
def test_the_metrics_reach_prometheus(cluster, tmp_path):
    ds = mixture(tmp_path)
    ds.set_name("scraped")
    splits = streaming_split(ds, 2, **PADDED)
    tables = [table for split in splits for table in split.iter_batches(batch_format="pyarrow")]
    rows = pa.concat_tables(tables).to_pylist()
    packs = [row["input_ids"] for row in rows if not row["repeat"]]
    tokens = sum(map(len, packs))
    expected = {
        "equal_split_rows_total": len(rows),
        "equal_split_padded_rows_total": len(rows) - len(packs),
        "equal_split_backlog_bytes": 0,
        "equal_split_pack_tokens_total": tokens,
        "equal_split_pack_lost_tokens_total": 10_400 - tokens,
        "equal_split_pack_overlong_total": 80,
        "equal_split_source_tokens_total": 10_400,
        "data_iter_rows_total": len(rows),
    }
    positive = {"equal_split_waited_seconds_total", "data_iter_total_blocked_seconds"}
    seen = {}

    def all_arrived():
        seen.update(scrape())
        return expected.items() <= seen.items() and all(map(seen.get, positive))

    eventually(all_arrived)
    assert seen["equal_split_pack_efficiency"] > 0.9


def test_the_source_rows_of_later_steps_follow_from_a_state(cluster, tmp_path):
    options = {"multiple_of": 16, "remainder": "pad", "padding_column": "repeat"}
    splits = splits_of(ds := mixture(tmp_path, provenance=True), 3, **options)
    (steps, states), (later, _) = record(splits, 16), record(splits, 16)
    expected = [
        (step, shard, source, row, pack["repeat"])
        for step, shards in enumerate([*steps[-2:], later[0]])
        for shard, packs in enumerate(shards)
        for pack in packs
        for source, row in zip(pack["source"], pack["source_row"], strict=True)
    ]
    without_provenance = record(splits_of(mixture(tmp_path), 3, **options), 16)[1]
    for state in (states[-3], without_provenance[-3]):
        found = source_rows(ds, state, batch_size=16, steps=3).drop_columns("source_file")
        assert [tuple(row.values()) for row in found.to_pylist()] == expected
    with pytest.raises(ValueError, match="pass provenance=True"):
        source_rows(mixture(tmp_path), states[1], batch_size=16)
