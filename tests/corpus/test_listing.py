"""A folder gives its training rows once, a URL the files that it names, and the index is cached."""

import json
import os
import re
from types import SimpleNamespace

import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ray_equal_split.corpus import index, list_files
from ray_equal_split.corpus.cache import SETTING, cache_folder
from ray_equal_split.corpus.urls import location
from tests.corpus.files import corpus_of, ids_of, rows_of, write_source

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def write(folder, *names):
    for row, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(json.dumps({"id": row}))
    return folder


def ids(sources, **options):
    return ids_of(corpus_of(sources, shuffle=False, **options))


@pytest.mark.parametrize(
    "names",
    [
        ("data/train-00000-of-00001.jsonl", "data/test-00000-of-00001.jsonl"),
        ("train/a.jsonl", "validation/a.jsonl"),
        ("gsm_Train.jsonl", "gsm_dev.jsonl"),
        ("en/train.jsonl", "en/val.jsonl", "fr/train.jsonl"),
    ],
)
def test_other_splits_are_named_with_the_glob_to_use(names, tmp_path):
    with pytest.warns(UserWarning, match="holds several splits") as caught:
        ids(write(tmp_path, *names))
    glob = re.search(r"alone, read (.*)", str(caught[0].message))[1]
    assert ids(glob) == [0, 2][: len(names) - 1]


def test_a_clean_folder_gets_no_warning(tmp_path):
    names = "latest.jsonl", "contest.jsonl", "dev-tools.jsonl", "train_of_thought/x.jsonl"
    assert sorted(ids(write(tmp_path / "a", *names[:3], "dataset_infos.json"))) == [0, 1, 2]
    assert len(ids(write(tmp_path / "test", "test-0.jsonl", "test-1.jsonl"))) == 2


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("_delta_log/0.json", "Delta"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("metadata/v1.metadata.json", "Iceberg"),
        ("cache-0123456789abcdef.arrow", "library has cached"),
    ],
)
def test_a_log_or_a_cache_is_named(other, message, tmp_path):
    with pytest.warns(UserWarning, match=message):
        assert ids(write(tmp_path, "a.jsonl", other)) == [0]


def test_links_give_no_row_twice(tmp_path):
    (write(tmp_path, "v2/a.jsonl") / "latest").symlink_to("v2")
    with pytest.warns(UserWarning, match=r"links to others, such as .*latest/a\.jsonl"):
        corpus = corpus_of(tmp_path, provenance=True)
    assert [row["source_file"] for row in rows_of(corpus)] == [f"{tmp_path}/v2/a.jsonl"]
    (tmp_path / "v2/again").symlink_to(tmp_path)
    with pytest.warns(UserWarning, match="again is a link back to"):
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
    (file,) = list_files(["hf://datasets/a/b/d"], Hub()).files
    assert file.path.endswith("datasets/a/b@1234/d/x.jsonl")


@pytest.fixture
def surveyed(monkeypatch):
    """The names of the files that an index has read."""
    names, reader_for = [], index.reader_for
    monkeypatch.setattr(
        index, "reader_for", lambda file, how: names.append(file.name) or reader_for(file, how)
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
