"""A folder gives its training rows once, a URL the files that it names, and the index is cached."""

import ast
import json
import os
import re
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ray_equal_split import Source
from ray_equal_split.corpus.files.listing import list_files
from ray_equal_split.corpus.files.urls import location
from ray_equal_split.corpus.index import heads, source_index
from ray_equal_split.corpus.index.cache import SETTING, cache_folder
from tests.corpus.files import corpus_of, ids_of, rows_of, write_source

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def write(folder, *names):
    for row, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"id": row}))
    return folder


def ids(sources, **options):
    return ids_of(corpus_of(sources, shuffle=False, **options))


def advised(error):
    """The globs and lists that an error tells its reader to pass, in order."""
    found = re.findall(r"(?:pass|others are) ('[^']*'|\[.*?'\])", str(error.value))
    return list(map(ast.literal_eval, found))


@pytest.mark.parametrize(
    "names",
    [
        ("en/train.jsonl", "en/val.jsonl", "more.jsonl"),
        ("web.jsonl", "web-dev.jsonl"),
        ("a.jsonl", "a.ndjson"),
    ],
)
def test_other_splits_and_copies_are_refused_with_a_way_to_read_one_or_both(names, tmp_path):
    with pytest.raises(ValueError, match=r"several splits|same name in two formats") as error:
        ids(write(tmp_path, *names))
    one, both = advised(error)
    assert ids(one) == [0, 2][: len(names) - 1]
    assert sorted(ids(both)) == list(range(len(names)))


def test_a_clean_folder_needs_no_option(tmp_path):
    names = "latest.jsonl", "contest.jsonl", "dev-tools.jsonl"
    papers = "dataset_infos.json", "README.md", "LICENSE", "make.py", "SHA256SUMS", "a.jsonl.md5"
    folder = write(tmp_path / "a", *names, *papers, "cache-0123456789abcdef.arrow")
    assert sorted(ids(folder)) == [0, 1, 2]
    assert len(ids(write(tmp_path / "test", "test-0.jsonl", "test-1.jsonl"))) == 2


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("b.txt", "another kind"),
        ("a.jsonl.1", "another kind"),
        ("b.ds", "another kind"),
    ],
)
def test_a_file_that_may_be_data_or_may_remove_some_is_refused(other, message, tmp_path):
    with pytest.raises(ValueError, match=message) as error:
        ids(write(tmp_path, "a.jsonl", other))
    assert ids(advised(error)[0]) == [0]


@pytest.mark.parametrize("name", ["b.parquet", "sub/copy.jsonl"])
def test_the_same_rows_twice_are_refused(name, tmp_path):
    rows = [{"id": number} for number in range(40)]
    (tmp_path / "sub").mkdir()
    for path in (tmp_path / "a.jsonl", tmp_path / name):
        path.write_text("\n".join(map(json.dumps, rows)))
    if name.endswith("parquet"):
        pq.write_table(pa.Table.from_pylist(rows), tmp_path / name)
    with pytest.raises(ValueError, match="the same rows twice") as error:
        ids(tmp_path)
    assert ids(advised(error)[0]) == list(range(40))


@pytest.mark.parametrize("first_test_row", [1, 2999])
def test_a_column_that_names_two_splits_is_refused(first_test_row, tmp_path, monkeypatch):
    monkeypatch.setattr(heads, "_BYTES", 1)
    splits = ["train"] * first_test_row + ["test"] * (3000 - first_test_row)
    table = pa.table({"id": range(3000), "split": splits})
    pq.write_table(table, tmp_path / "a.parquet", row_group_size=100)
    with pytest.raises(ValueError, match=r"column 'split' has \['test', 'train'\].*transform="):
        ids(tmp_path)


def test_files_that_each_wrap_their_rows_are_refused(tmp_path):
    for number in range(2):
        (tmp_path / f"{number}.json").write_text(json.dumps({"data": [{"id": number}] * 2}))
    with pytest.raises(ValueError, match="field='data'"):
        ids(tmp_path)
    assert ids(Source(tmp_path, field="data")) == [0, 0, 1, 1]


def test_links_give_no_row_twice(tmp_path):
    (write(tmp_path, "v2/a.jsonl") / "latest").symlink_to("v2")
    corpus = corpus_of(tmp_path, provenance=True)
    assert [row["source_file"] for row in rows_of(corpus)] == [f"{tmp_path}/v2/a.jsonl"]
    (tmp_path / "v2/again").symlink_to(tmp_path)
    assert ids(tmp_path / "v2") == [0]


def test_a_url_names_its_files(tmp_path):
    write(tmp_path, "a b/C#/part-1.jsonl", "a b/C/part-2.jsonl")
    assert ids(f"file://{tmp_path}/a%20b/C#") == ids(f"file://{tmp_path}/a b/*/part-?.jsonl")[:1]
    MemoryFileSystem().pipe(
        {f"{tmp_path}/{n}/p-1.jsonl": b'{"id": "%b"}' % n.encode() for n in ("C#", "C")}
    )
    assert ids(f"memory://{tmp_path}/C#/") == ids(f"memory://{tmp_path}/C#/p-?.jsonl") == ["C#"]


@pytest.mark.parametrize(
    ("url", "stored"),
    [
        ("https://me:SECRET@host:8/a@b.jsonl?sig=SECRET&x=1", "https://host:8/a@b.jsonl"),
        (
            "s3://key:SEC/RET@bucket/p-?.jsonl?region=eu&token=SECRET",
            "s3://bucket/p-?.jsonl?region=eu",
        ),
        ("hf://datasets/a/b@main/c", "hf://datasets/a/b@main/c"),
        ("abfs://box@account.dfs.core.windows.net/a", "abfs://box@account.dfs.core.windows.net/a"),
    ],
)
def test_a_state_holds_no_secret(url, stored):
    assert location(url) == stored


class Hub(MemoryFileSystem):
    protocol, endpoint, token = "hf", None, None

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(path.removeprefix("hf://"))

    def resolve_path(self, path):
        return SimpleNamespace(
            repo_type="dataset", repo_id="a/b", revision="main", path_in_repo="d"
        )


def test_the_hub_is_read_at_one_commit(monkeypatch):
    info = SimpleNamespace(sha="1234")
    monkeypatch.setattr("huggingface_hub.HfApi.repo_info", lambda *_, **where: info)
    Hub().pipe({f"datasets/a/b{at}/d/x.jsonl": b"{}" for at in ("", "@1234")})
    (file,) = list_files(["hf://datasets/a/b/d"], Hub())
    assert file.path.endswith("datasets/a/b@1234/d/x.jsonl")


def test_the_hub_is_listed_once(monkeypatch):
    monkeypatch.setattr(
        "huggingface_hub.HfApi.repo_info", lambda *_, **__: SimpleNamespace(sha="56")
    )
    Hub().pipe({f"datasets/a/b@56/d/{n}.jsonl": b'{"id": %d}' % n for n in range(8)})
    corpus, forgotten = corpus_of("hf://datasets/a/b/d", filesystem=Hub()), []
    monkeypatch.setattr(Hub, "invalidate_cache", lambda _, path=None: forgotten.append(path))
    assert (len(ids_of(corpus)), forgotten) == (8, [])


@pytest.fixture
def surveyed(monkeypatch):
    """The names of the files that an index has read."""
    names, reader_for = [], source_index.reader_for
    monkeypatch.setattr(
        source_index,
        "reader_for",
        lambda file, how: names.append(file.name) or reader_for(file, how),
    )
    return names


def test_a_restart_reads_only_the_files_that_have_changed(tmp_path, surveyed):
    folder = write(write_source(tmp_path / "a", 0, 3, 30), "b.jsonl")
    first, again = (corpus_of(folder, provenance=True) for _ in range(2))
    assert len(surveyed) == 4
    assert (rows_of(first), first.describe(0, 0)) == (rows_of(again), again.describe(0, 0))
    before = os.stat(path := folder / "b.jsonl")
    path.write_text('{"ix": 0}')
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "ix" in corpus_of(folder, provenance=True).indexes["data"].schema.names
    assert surveyed[4:] == [str(path)]


@pytest.mark.parametrize("fault", ["flipped", "cut", "unwritable", "off"])
def test_a_faulty_cache_changes_nothing(fault, tmp_path, monkeypatch, surveyed):
    folder = write_source(tmp_path / "a", 0, 2, 30)
    expected = ids(folder)
    (path,) = cache_folder().iterdir()
    content = path.read_bytes()
    flipped = content[:99] + bytes([content[99] ^ 1]) + content[100:]
    path.write_bytes({"flipped": flipped, "cut": content[:-9]}.get(fault, content))
    if fault in ("unwritable", "off"):
        monkeypatch.setenv(SETTING, "off" if fault == "off" else str(path / "below a file"))
    assert (ids(folder), len(surveyed)) == (expected, 4)
