"""Storage that fails now and then, against local servers. No cluster."""

import functools
import http.server
import json
import os
import threading
import traceback
from itertools import cycle

import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.local import LocalFileSystem
from fsspec.implementations.memory import MemoryFileSystem
from moto.server import DomainDispatcherApplication, create_backend_app
from werkzeug.serving import make_server

from ray_equal_split import Source
from ray_equal_split.corpus.chunk.making import make_chunk
from ray_equal_split.corpus.files import stores, urls
from ray_equal_split.corpus.files.file import File
from ray_equal_split.corpus.files.stores import StorageError
from ray_equal_split.corpus.index import source_index
from tests.corpus.files import corpus_of, ids_of, rows_of, sequences, write_source
from tests.corpus.token_files import END, write_flat, write_megatron

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

LINES = "\n".join(map(json.dumps, sequences(100, 100).to_pylist())).encode()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(stores, "_PAUSES", lambda _: 0.001)


def serving(server):
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    return server


class FaultyS3:
    """An S3 server. Each request first takes its fault, if any, from `faults`."""

    def __init__(self):
        self.faults, self.injected = iter(()), []
        self._app = DomainDispatcherApplication(create_backend_app)
        self.server = serving(make_server("127.0.0.1", 0, self, threaded=True))
        # With an endpoint, a region and keys, the client asks no metadata address for them.
        where = f"127.0.0.1:{self.server.port}"
        self.where = {"endpoint_override": where, "scheme": "http", "region": "us-east-1"}

    def __call__(self, request, respond):
        if not (fault := next(self.faults, None)):
            return self._app(request, respond)
        self.injected.append(fault)
        if fault == "broken":
            request["werkzeug.socket"].shutdown(2)
        respond("503 Slow Down", [])
        return [b"<Error><Code>SlowDown</Code></Error>"]


@pytest.fixture
def s3(tmp_path):
    s3 = FaultyS3()
    s3.client = client = pafs.S3FileSystem(
        access_key="a",
        secret_key="b",
        allow_bucket_creation=True,
        retry_strategy=pafs.AwsStandardS3RetryStrategy(max_attempts=1),
        **s3.where,
    )
    client.create_dir(bucket := f"b{abs(hash(tmp_path))}")
    s3.folder = f"{bucket}/C#"
    pq.write_table(sequences(0, 100), f"{s3.folder}/a.parquet", 20, filesystem=client)
    for name in (f"{s3.folder}/b-1.jsonl", f"{bucket}/C/c.jsonl"):
        with client.open_output_stream(name) as stream:
            stream.write(LINES)
    with client.open_output_stream(f"{s3.folder}/d.jsonl.gz") as stream:
        stream.write(b'{"id": 200}')
    yield s3
    s3.server.shutdown()


@pytest.mark.parametrize("fault", ["503", "broken"])
def test_a_passing_fault_is_tried_again_everywhere(s3, fault):
    options = {"filesystem": s3.client, "damaged": "skip", "chunk_bytes": 20_000}
    s3.faults = cycle([fault, fault, None, None, None, None, None])
    assert sorted(ids_of(corpus_of(s3.folder, **options))) == list(range(201))
    assert len(s3.injected) > 10


def test_a_lasting_fault_names_the_file_and_is_never_skipped(s3, monkeypatch):
    monkeypatch.setattr(stores, "PATIENCE_S", 0.3)
    corpus = corpus_of(f"s3://{s3.folder}/a.parquet", filesystem=s3.client, damaged="skip")
    s3.faults = iter([None] * 3 + ["503"] * 9999)
    with pytest.raises(StorageError, match=r"C#/a\.parquet: the storage kept failing"):
        ids_of(corpus)


def test_a_key_may_hold_what_means_more_in_a_url(s3):
    query = "&".join(f"{name}={value}" for name, value in s3.where.items())
    assert len(ids_of(corpus_of(f"s3://a:b/c@{s3.folder}/?{query}"))) == 201
    assert len(ids_of(corpus_of(f"s3://a:b@{s3.folder}/b-?.jsonl?{query}"))) == 100


def test_a_signature_reaches_only_the_server(tmp_path, monkeypatch):
    monkeypatch.setattr(stores, "PATIENCE_S", 0.3)
    (path := tmp_path / "a.jsonl").write_bytes(LINES)

    class Signed(http.server.SimpleHTTPRequestHandler):
        def send_head(self):
            return (
                super().send_head() if self.path.endswith("?sig=SECRET") else self.send_error(403)
            )

        def log_message(self, *_):
            pass

    handler = functools.partial(Signed, directory=tmp_path)
    server = serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler))
    url = f"http://127.0.0.1:{server.server_port}/a.jsonl?sig=SECRET"
    try:
        corpus = corpus_of(url, provenance=True)
        assert len(ids_of(corpus)) == 100
        shown = [
            corpus.describe(0, 0),
            corpus.options,
            *make_chunk(corpus.recipe, next(corpus.chunks(0, 0))),
        ]
        path.unlink()
        for read in (lambda: ids_of(corpus), lambda: corpus_of(url)):
            with pytest.raises(ValueError, match=r"a\.jsonl") as raised:
                read()
            shown += traceback.format_exception(raised.value)
        assert "a.jsonl" in str(shown) and "SECRET" not in str(shown)
    finally:
        server.shutdown()


class Tagged(MemoryFileSystem):
    """As on s3fs, a file has an ETag and no `mtime`, and a reader fetches far ahead by default."""

    caches = ()

    def info(self, path, **more):
        found = super().info(path, **more)
        content = self.store.get(found["name"])
        return found | {"ETag": content and str(hash(content.getvalue()))}

    def _open(self, path, mode="rb", cache_type="readahead", **more):
        self.caches += (cache_type,) * (mode == "rb")
        return super()._open(path, mode, **more)


def test_a_file_of_the_same_size_is_told_by_its_etag(tmp_path, monkeypatch):
    monkeypatch.setattr(source_index, "_SMALL_SOURCE_BYTES", 0)
    store, content = Tagged(), b'{"id": 1}\n' * 9000
    store.pipe(path := f"{tmp_path}/a.jsonl", content)
    corpus = corpus_of(path, filesystem=store)
    store.pipe(path, content)
    assert len(ids_of(corpus)) == 9000
    assert set(store.caches) == {"none"}
    store.pipe(path, content[:45_000] + b'{"id": 2}\n' + content[45_010:])
    with pytest.raises(ValueError, match="the file has changed"):
        ids_of(corpus)


def write_one(kind, folder, first):
    """A source of one file, whose size does not depend on `first`."""
    folder.mkdir(exist_ok=True)
    docs = [[first + number, END] for number in range(3000)]
    if kind == "parquet":
        table = pa.table({"input_ids": docs})
        pq.write_table(table, folder / "a.parquet", compression="none", use_dictionary=False)
    elif kind == "jsonl":
        (folder / "a.jsonl").write_text("".join(f'{{"input_ids": {doc}}}\n' for doc in docs))
    elif kind == "megatron":
        write_megatron(folder / "a", docs)
    else:
        return Source(write_flat(folder / "a.bin", docs), dtype="uint16", end_token=END)
    return folder


@pytest.mark.parametrize("store", [None, LocalFileSystem()], ids=["arrow", "fsspec"])
@pytest.mark.parametrize("small_bytes", [0, 1 << 20])
@pytest.mark.parametrize("kind", ["parquet", "jsonl", "megatron", "flat"])
def test_a_touched_file_is_the_same_and_a_rewritten_one_is_not(
    kind, small_bytes, store, tmp_path, monkeypatch
):
    monkeypatch.setattr(source_index, "_SMALL_SOURCE_BYTES", small_bytes)
    source = write_one(kind, tmp_path / "a", 10_000)
    corpus = corpus_of(source, filesystem=store, holdout=0.1)
    expected, before = rows_of(corpus), {path: path.stat() for path in (tmp_path / "a").iterdir()}
    for path in before:
        os.utime(path, (2**31, 2**31))
    assert rows_of(corpus) == expected
    write_one(kind, tmp_path / "a", 20_000)
    for path, old in before.items():
        assert path.stat().st_size == old.st_size
        os.utime(path, ns=(old.st_atime_ns, old.st_mtime_ns))
    with pytest.raises(ValueError, match="the file has changed"):
        rows_of(corpus)
    cached = rows_of(corpus_of(source, filesystem=store, holdout=0.1))
    monkeypatch.setenv("RAY_EQUAL_SPLIT_CACHE", "off")
    assert cached == rows_of(corpus_of(source, filesystem=store, holdout=0.1))


@pytest.fixture
def web():
    """A server whose files are named by their query. It takes a status from `faults` first."""

    class Handler(http.server.BaseHTTPRequestHandler):
        faults, says_length = iter(()), True

        def do_HEAD(self):
            content = b'{"id": %b}\n' % self.path.rpartition("=")[2].encode()
            self.send_response(next(Handler.faults, 200))
            if self.says_length:
                self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    server = serving(http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler))
    Handler.url = f"http://127.0.0.1:{server.server_port}/a.jsonl"
    yield Handler
    server.shutdown()


@pytest.mark.parametrize("status", [503, 429])
def test_a_busy_server_is_not_taken_for_a_missing_file(web, status):
    web.faults = iter([status] * 6)
    corpus = corpus_of(f"{web.url}?n=1")
    web.faults = iter([status] * 6)
    assert ids_of(corpus) == [1]
    web.faults = cycle([404])
    with pytest.raises(FileNotFoundError):
        corpus_of(f"{web.url}?n=1")


@pytest.mark.parametrize("says_length", [True, False])
def test_urls_that_differ_in_their_query_are_two_files(web, says_length):
    web.says_length = says_length
    assert sorted(ids_of(corpus_of([f"{web.url}?n=1", f"{web.url}?n=2"]))) == [1, 2]


def test_a_subfolder_that_cannot_be_listed_is_an_error(tmp_path):
    class Denying(LocalFileSystem):
        def ls(self, path, **options):
            if path.endswith("/b"):
                raise PermissionError(path)
            return super().ls(path, **options)

    for name in "ab":
        write_source(tmp_path / name, 0, 1, 5)
    with pytest.raises(StorageError, match="/b"):
        corpus_of(str(tmp_path), filesystem=Denying())


def test_google_storage_gives_up_when_we_do(web, monkeypatch):
    monkeypatch.setattr(stores, "PATIENCE_S", 0.3)
    monkeypatch.setattr(urls, "PATIENCE_S", 0.4)
    web.faults = cycle([503])
    where = f"endpoint_override={web.url.split('/')[2]}&scheme=http"
    with pytest.raises(StorageError, match="kept failing"):
        corpus_of(f"gs://anonymous@bucket/a.jsonl?{where}")


@pytest.mark.parametrize(
    "url",
    [
        "abfs://box@account.dfs.core.windows.net/a/b",
        "abfs://account.blob.core.windows.net/box/a/b",
        "abfss://account:a2V5@127.0.0.1:10000/box/a/b",
    ],
)
def test_each_form_of_azures_urls_names_the_container_first(url):
    (place,) = urls.resolve(
        [f"{url}?credential_kind=anonymous" if "a2V5" not in url else url], None
    )
    assert place.path == "box/a/b"


def test_a_chunk_reads_its_sources_side_by_side(tmp_path, monkeypatch):
    store, names = MemoryFileSystem(), "abcd"
    sources = {name: f"/{tmp_path.name}/{name}.jsonl" for name in names}
    for number, path in enumerate(sources.values()):
        store.pipe(path, b'{"id": %d}' % number)
    corpus, together = corpus_of(sources, filesystem=store), threading.Barrier(len(names))
    now = File.now

    def once_all_ask(file):
        together.wait(timeout=60)
        return now(file)

    monkeypatch.setattr(File, "now", once_all_ask)
    assert sorted(ids_of(corpus)) == [0, 1, 2, 3]
