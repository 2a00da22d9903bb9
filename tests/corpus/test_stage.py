"""`read_corpus` on a cluster, alone and with `pack` and `estimate`."""

import json
import os
import socket
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest
from moto.server import ThreadedMotoServer

from ray_equal_split import Packer, estimate, pack, read_corpus, streaming_split
from ray_equal_split.corpus import parallel
from ray_equal_split.corpus.chunk.stages import Ending
from ray_equal_split.corpus.index import source_index
from ray_equal_split.corpus.stage import extend
from tests.corpus.files import chunks_of, corpus_of, ids_of, sequences, write_source
from tests.helpers import eventually, flat, ids

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("error::UserWarning")]

CHUNK = 40_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("corpus") / "a", 0, 6, 250)


def in_order(ds):
    ds.context.execution_options.preserve_order = True
    return ds.take_all()


def test_it_is_a_plain_dataset_with_a_new_order_in_each_run(folder):
    ds, corpus = read_corpus(folder, chunk_bytes=CHUNK), corpus_of(folder, chunk_bytes=CHUNK)
    assert (ds.count(), ds.schema(fetch_if_missing=False).names) == (1500, ["id", "input_ids"])
    for epoch in range(2):
        assert [row["id"] for row in in_order(ds)] == ids_of(corpus, epoch)
    assert len(ds.take(3)) == 3
    assert ds.union(ds).map(lambda row: {"id": 1}).materialize().count() == 3000
    (split,) = streaming_split(ds, 1, deterministic=True)
    assert (split.num_rows(), split.peek()[0]["id"]) == (1500, ids_of(corpus)[0])
    assert [ids(split), ids(split)] == [ids_of(corpus, 0), ids_of(corpus, 1)]


def test_a_large_chunk_leaves_in_several_blocks(folder):
    ds = read_corpus(folder)
    assert [row["id"] for row in in_order(ds)] == ids_of(corpus_of(folder))
    assert ds.materialize().num_blocks() == 8


def test_chunks_are_planned_only_as_they_are_needed(folder):
    with pytest.warns(UserWarning, match="times in epoch 0"):
        endless = read_corpus(folder, weights={"data": 1}, tokens=10**15, chunk_bytes=CHUNK)
    assert len(endless.take(5)) == 5
    with pytest.warns(UserWarning, match="uses 60 of"):
        assert len(ids(streaming_split(endless, 2, rows_per_split=30)[0])) == 30


def test_pack_joins_the_reading_task_and_starts_its_windows_anew(folder, warned):
    options = {"window": 130, "overlong": "truncate"}
    ds = read_corpus(folder, chunk_bytes=CHUNK, num_cpus=0.5)
    chunks = chunks_of(corpus_of(folder, chunk_bytes=CHUNK))
    expected = flat(Packer(32, **options).pack(chunk)[0].to_pylist() for chunk in chunks)
    packs = pack(ds, 32, **options)
    assert in_order(packs) == expected
    assert packs.stats().count("tasks executed") == 1
    (report,) = warned.messages
    assert "of 1,500 sequences over 32 tokens" in report
    assert estimate(ds, 32, **options).packs == len(expected)
    with pytest.raises(ValueError, match="no column 'tokens'"):
        pack(ds, 32, column="tokens")


def test_provenance_survives_pack(folder):
    packs = pack(read_corpus({"web": folder}, chunk_bytes=CHUNK, provenance=True), 128).take_all()
    for row in packs[::20]:
        assert set(row["source"]) == {"web"}
        for found, file, number in zip(
            row["id"], row["source_file"], row["source_row"], strict=True
        ):
            assert pq.read_table(file)["id"][number].as_py() == found


def test_a_class_is_made_once_in_each_process(folder):
    class Stamp:
        def __init__(self):
            self.stamp = f"{os.getpid()}/{os.urandom(8).hex()}"

        def __call__(self, table):
            return pa.table({"stamp": [self.stamp]})

    ds = read_corpus(folder, chunk_bytes=20_000, transform=Stamp, concurrency=2)
    stamps = [row["stamp"] for _ in range(3) for row in ds.take_all()]
    assert len({stamp.split("/")[0] for stamp in stamps}) == len(set(stamps)) < len(stamps) / 2


def test_weights_count_the_tokens_that_a_transform_leaves(folder, tmp_path):
    def prepare(table):
        if "text" not in table.column_names:
            return table.filter(pc.equal(pc.bit_wise_and(table["id"], 3), 0))
        tokens = [list(text.encode()) for text in table["text"].to_pylist()]
        return pa.table({"id": table["id"], "input_ids": tokens, "labels": tokens})

    texts = (json.dumps({"id": -1, "text": "word " * (1 + row % 9)}) for row in range(3000))
    (tmp_path / "text.jsonl").write_text("\n".join(texts))
    sources, weights = {"web": folder, "text": tmp_path}, {"web": 0.3, "text": 0.7}
    rows = read_corpus(sources, weights=weights, transform=prepare, chunk_bytes=10**5).take_all()
    tokens = Counter()
    for row in rows:
        tokens[row["id"] >= 0] += len(row["input_ids"])
        assert row["labels"] == row["input_ids"]
    assert tokens[True] / tokens.total() == pytest.approx(0.3, abs=0.005)


def test_errors_name_their_cause(folder):
    with pytest.raises(TypeError, match="did you mean 'weights'"):
        read_corpus(folder, weigths={})
    with pytest.raises(TypeError, match="transform must be a function"):
        read_corpus(folder, transform="clean")
    with pytest.raises(ValueError, match=r"columns names \['text'\], which no source has"):
        read_corpus(folder, columns=["id", "text"])
    with pytest.raises(ValueError, match="gave no tokens in a sample"):
        read_corpus(folder, weights={"data": 1}, transform=lambda table: table[:0])
    with pytest.raises(Exception, match=r"transform must return a pyarrow\.Table, not dict"):
        read_corpus(folder, transform=pa.Table.to_pydict).take(1)
    with pytest.raises(Exception, match="transform dropped the columns"):
        read_corpus(folder, provenance=True, transform=lambda table: table.select(["id"])).take(1)
    with pytest.warns(UserWarning, match="mixes poorly"):
        read_corpus(folder, chunk_bytes=9000)


def test_the_index_is_built_on_the_cluster_once_and_shows_progress(tmp_path, monkeypatch, capsys):
    folder = write_source(tmp_path / "a", 0, 30, 5)
    monkeypatch.setattr(source_index, "_FEW_FILES", 0)
    monkeypatch.setattr(parallel, "_QUIET_S", 0)
    ds = read_corpus(folder)
    assert "Indexing data: 100%" in capsys.readouterr().err
    (folder / "later.parquet").write_bytes(b"damaged")
    assert [len(ds.take_all()) for _ in range(2)] == [150, 150]
    with pytest.raises(ValueError, match=r"^/.*later\.parquet: not Parquet"):
        read_corpus(folder)


def test_files_on_s3():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    (server := ThreadedMotoServer("127.0.0.1", port, verbose=False)).start()
    try:
        # With an endpoint, a region and keys, the client asks no metadata address for them.
        where = {"endpoint_override": f"127.0.0.1:{port}", "scheme": "http", "region": "us-east-1"}
        s3 = pafs.S3FileSystem(access_key="a", secret_key="b", allow_bucket_creation=True, **where)
        s3.create_dir("bucket")
        pq.write_table(sequences(0, 100), "bucket/web/a.parquet", 10, filesystem=s3)
        with s3.open_output_stream("bucket/web/deep/b.jsonl") as stream:
            stream.write("\n".join(map(json.dumps, sequences(100, 100).to_pylist())).encode())

        query = "&".join(f"{name}={value}" for name, value in where.items())
        by_url = read_corpus(f"s3://a:b@bucket/web/?{query}", chunk_bytes=12_000, provenance=True)
        by_filesystem = read_corpus("s3://bucket/web/**/*.*", filesystem=s3, chunk_bytes=12_000)
        rows = in_order(by_url)
        assert [row["id"] for row in rows] == [row["id"] for row in in_order(by_filesystem)]
        assert sorted(row["id"] for row in rows) == list(range(200))
        assert "s3://bucket/web/a.parquet" in {row["source_file"] for row in rows}
        state = streaming_split(by_url, 1, deterministic=True)[0].state_dict()
        assert "s3://bucket/web" in json.dumps(state) and "a:b@" not in json.dumps(state)
        s3.delete_file("bucket/web/a.parquet")
        with pytest.raises(Exception, match=r"s3://bucket/web/a\.parquet: no such file"):
            by_url.take_all()
    finally:
        server.stop()


def test_workers_preload_before_any_split_reads(cluster, tmp_path):
    def preload():
        (tmp_path / "loaded").touch()
        raise ImportError("which must stop nothing")

    ending = Ending("as it is", lambda table, order: [table], {}, 1, preload)
    ds = extend(read_corpus(write_source(tmp_path / "a", 0, 1, 20)), ending, {})
    (split,) = streaming_split(ds, 1)
    eventually((tmp_path / "loaded").exists)
    assert sorted(ids(split)) == list(range(20))
