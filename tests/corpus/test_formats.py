"""Files as people save them, and damaged ones. No cluster."""

import bz2
import gzip
import json
import lzma
import os
import random
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from fsspec.implementations.memory import MemoryFileSystem

from ray_equal_split.corpus.formats import base
from ray_equal_split.corpus.formats import json as json_format
from ray_equal_split.corpus.index import source_index
from tests.corpus.files import corpus_of, rows_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

TEXTS = ['say "hi"; twice', "two\r\nlines, é\u2028", "2020-01-01", "007", "{[x"]
ROWS = [
    {"id": row, "text": TEXTS[row % 5], "input_ids": [row + 1] * (1 + row % 7)}
    for row in range(300)
]
TABLE = pa.Table.from_pylist(ROWS)
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def as_csv(delimiter=",", end="\r\n", ids=json.dumps):
    def quoted(text):
        return '"' + text.replace('"', '""') + '"'

    rows = [(str(r["id"]), quoted(r["text"]), quoted(ids(r["input_ids"]))) for r in ROWS]
    return "".join(delimiter.join(cells) + end for cells in [("id", "text", "input_ids"), *rows])


def as_bytes(write, table=TABLE, **how):
    write(table, sink := pa.BufferOutputStream(), **how)
    return sink.getvalue().to_pybytes()


def write_ipc(table, sink, new=pa.ipc.new_stream, compression=None):
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(compression=compression)) as writer:
        writer.write_table(table, 70)


FLOATS = TABLE.set_column(2, "input_ids", TABLE["input_ids"].cast(pa.list_(pa.float64())))
CODED = TABLE.set_column(1, "text", TABLE["text"].dictionary_encode())
FILES = {
    "plain.jsonl": LINES.encode(),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "joined.jsonl": LINES.replace("}\n", "}\n\ufeff", 100).encode(),
    "crlf.jsonl": LINES.replace("\n", "\r\n").encode(),
    "cr.jsonl": LINES.replace("\n", "\r").encode(),
    "blank.jsonl": ("\n" + LINES.replace("\n", "\n \t\n ")).encode(),
    "unended.txt": LINES.rstrip().encode(),
    "utf16.jsonl": LINES.encode("utf-16"),
    "floats.jsonl": "\n".join(map(json.dumps, FLOATS.to_pylist())).encode(),
    "lines.json": LINES.encode(),
    "UPPER.JSONL.GZ": gzip.compress(LINES[:-99].encode()) + gzip.compress(LINES[-99:].encode()),
    "a.jsonl.bz2": bz2.compress(LINES.encode()),
    "a.jsonl.xz": lzma.compress(LINES.encode()),
    "a.jsonl.zst": pa.compress(LINES.encode(), "zstd", asbytes=True),
    "a.jsonl.lz4": pa.compress(LINES.encode(), "lz4", asbytes=True),
    "array.json": json.dumps(ROWS).encode(),
    "pretty.json": json.dumps(ROWS, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "objects.json": "\n".join(json.dumps(row, indent=1) for row in ROWS).encode(),
    "array.json.gz": gzip.compress(json.dumps(ROWS).encode()),
    "comma.csv": as_csv().encode(),
    "semicolon.csv": as_csv(";", "\n").encode("utf-8-sig"),
    "declared.csv": ("sep=;\r\n" + as_csv(";") + "\r\n").encode(),
    "numpy.csv": as_csv(ids=lambda ids: f"[{'. '.join(map(str, ids))}.]", end="\r").encode(),
    "bare.tsv": as_csv("\t", ids=lambda ids: " ".join(map(str, ids))).encode("utf-16"),
    "spreadsheet.csv": (as_csv(end=",\n") + ",,,\n").encode(),
    "a.csv.gz": gzip.compress(as_csv().encode()),
    "groups.parquet": as_bytes(pq.write_table, row_group_size=40),
    "one_group.parquet": as_bytes(pq.write_table),
    "floats.parquet": as_bytes(pq.write_table, FLOATS),
    "no_suffix": as_bytes(pq.write_table),
    "stream.arrow": as_bytes(write_ipc),
    "dictionary.arrow": as_bytes(write_ipc, CODED),
    "file.feather": as_bytes(write_ipc, new=pa.ipc.new_file, compression="lz4"),
}


@pytest.fixture
def write(tmp_path):
    def write(name, content):
        (path := tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def read(path, **options):
    return rows_of(corpus_of(path, shuffle=False, **options))


@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_rows(name, write, monkeypatch):
    monkeypatch.setattr(json_format, "BATCH_CHARS", 700)
    path = write(name, FILES[name])
    assert read(path) == ROWS
    assert {type(token) for row in read(path) for token in row["input_ids"]} == {int}
    assert read(path, columns=["input_ids"]) == TABLE.select([2]).to_pylist()


@pytest.mark.parametrize("seed", range(3, 15))
def test_byte_ranges_hold_every_line_once(seed, write, monkeypatch):
    monkeypatch.setattr(source_index, "_SMALL_SOURCE_BYTES", 0)
    monkeypatch.setattr(json_format, "_HEAD_BYTES", 100)
    monkeypatch.setattr(base, "_LEAST_PIECE_BYTES", 1 + seed * seed)
    rng = random.Random(seed)
    rows = [{"id": row, "text": "x" * rng.choice([0, 3, 400])} for row in range(40)]
    ends = ["\n", "\r\n", "\r", "\n\n"]
    path = write("a.jsonl", "".join(json.dumps(row) + rng.choice(ends) for row in rows))
    found = read(path, chunk_bytes=32 * (1 + seed * seed), provenance=True)
    assert [(row["id"], row["source_row"]) for row in found] == [(n, n) for n in range(40)]

    lines = path.read_bytes().splitlines(keepends=True)
    bad = max(line for line, content in enumerate(lines[: 25 + seed]) if content.strip())
    path = write("b.jsonl", b"".join([*lines[:bad], b"?" + lines[bad], *lines[bad + 1 :]]))
    with pytest.raises(ValueError, match=rf"b\.jsonl: line {bad + 1}: not JSON Lines"):
        read(path, chunk_bytes=32 * (1 + seed * seed))


@pytest.mark.parametrize("name", ["a.jsonl", "a.json"])
def test_rows_may_differ_in_their_keys_and_types(name, write):
    rows = [
        {"id": 1, "meta": {"a": 1}, "hash": 2**64 - 1},
        {"id": "b", "meta": {"b": "2020-01-01"}, "late": 0.5, "hash": 1, "mixed": "text"},
        {"id": 3, "mixed": [{"type": "text"}]},
    ]
    path = write(name, json.dumps(rows) if name == "a.json" else "\n".join(map(json.dumps, rows)))
    found = read(path)
    assert {key: [row[key] for row in found] for key in found[0]} == {
        "id": ["1", "b", "3"],
        "meta": [{"a": 1, "b": None}, {"a": None, "b": "2020-01-01"}, None],
        "hash": [2**64 - 1, 1, None],
        "late": [None, 0.5, None],
        "mixed": [None, '"text"', '[{"type": "text"}]'],
    }


def test_files_of_one_source_may_differ_too(write, tmp_path):
    write("a.jsonl", '{"id": 1, "meta": {"a": 1}}')
    write("b.csv", "id,score,code,ok\n2.0,1,007,TRUE\n3,0.25,8,\n")
    write("c.jsonl", '{"id": 4, "meta": {"b": 2}}')
    assert pa.Table.from_pylist(read(tmp_path)).to_pydict() == {
        "id": [1, 2, 3, 4],
        "meta": [{"a": 1, "b": None}, None, None, {"a": None, "b": 2}],
        "score": [None, 1.0, 0.25, None],
        "code": [None, "007", "8", None],
        "ok": [None, True, None, None],
    }
    assert read(tmp_path, columns=["score"]) == [{"score": x} for x in (None, 1, 0.25, None)]
    write("d.jsonl", "")
    assert len(read(tmp_path)) == 4


def damaged_group():
    content = bytearray(FILES["groups.parquet"])
    column = pq.read_metadata(pa.BufferReader(bytes(content))).row_group(3).column(2)
    content[column.data_page_offset : column.data_page_offset + 20] = b"\xff" * 20
    return bytes(content)


DAMAGED = [
    ("a.jsonl", '{"a": 1}\r\n\r\n{"a": ', "line 3: not JSON Lines"),
    ("a.jsonl", '{"a": 1}\nnull\n', "line 2: not JSON Lines"),
    ("a.jsonl", '{"a": 1}\n{"a": 2}{"a": 3}\n', "line 2: not JSON Lines"),
    ("a.jsonl", b'{"a": "x"}\n{"a": "caf\xe9"}', "line 2: the text is not UTF-8"),
    ("a.jsonl", '{"a": "x"}\n{"a": "\\ud83d"}', "line 2: column 'a' has half of a character"),
    ("a.jsonl", '{"input_ids": [1]}\n\n{"input_ids": [1.5]}', "line 3: .*no integer: 1.5"),
    ("a.jsonl", '{"input_ids": [1]}\n{"input_ids": ["2"]}', "line 2: .*no integer: '2'"),
    ("a.jsonl", '{"input_ids": [1]}\n{"input_ids": 2}', "line 2: .*holds 2, not a list"),
    ("a.jsonl.gz", gzip.compress(LINES.encode() + b"oops"), "line 301: not JSON Lines"),
    ("a.jsonl.gz", gzip.compress(LINES.encode())[:-30], "[Tt]runcated"),
    ("a.jsonl.xz", FILES["a.jsonl.xz"][:-30], "ended before"),
    ("a.json", '[\n{"a": 1},\n{"a": 2}\n', "line 3: not a JSON array.*cut short"),
    ("a.json", '[\n{"a": 1}\n{"a": 2}]', "line 3: not a JSON array.*expected ','"),
    ("a.json", '[\n{"a": 1},\n{"a":\n oops}]', "line 4: not JSON"),
    ("a.json", b'[\n{"a": "caf\xe9"}]', "line 2: .*not UTF-8"),
    ("a.csv", 'a,b\n1,"x\ny"\n2,3,4\n', "line 4: the row has 3 cells"),
    ("a.csv", 'a,b\n1,"never closed\n2,x\n', "line 2: not CSV"),
    ("a.csv", "A report,,\na,b,c\n", "line 1: most columns have no name"),
    ("a.csv", "a,a\n1,2\n", "line 1: some columns share a name"),
    ("a.csv", b"a,b\n1,caf\xe9\n", "line 2: .*not UTF-8"),
    ("a.csv", "input_ids\n[1 2]\n[1 2 ... 9]\n", "line 3: .*not a list of token ids"),
    ("a.parquet", FILES["groups.parquet"][:-1], "not Parquet, or cut short"),
    ("a.parquet", b"", "not Parquet"),
    ("a.parquet", damaged_group(), "row group 3: "),
    (
        "a.parquet",
        as_bytes(pq.write_table, pa.table({"input_ids": [[1], [None]]})),
        "row group 0: row 1",
    ),
    ("a.arrow", FILES["stream.arrow"][:-8], "the Arrow stream is cut short"),
    ("a.arrow", FILES["stream.arrow"][:-999], "Expected to"),
]


@pytest.mark.parametrize(("name", "content", "message"), DAMAGED, ids=[d[2] for d in DAMAGED])
def test_damage_is_an_error_that_names_the_place(name, content, message, write):
    path = write(name, content)
    with pytest.raises(ValueError, match=f"^{re.escape(str(path))}: .*{message}"):
        read(path)


@pytest.mark.parametrize("name", ["plain.jsonl", "groups.parquet", "comma.csv"])
def test_a_file_that_changes_or_goes_after_indexing_is_an_error(name, write):
    path = write(name, content := FILES[name])
    corpus = corpus_of(path)
    os.utime(path, (0, 0))  # As a copy on another node would be.
    assert len(rows_of(corpus)) == 300
    for changed in (content + b"\n", content[:700] + b"8" + content[701:]):
        path.write_bytes(changed)
        os.utime(path, (2**32, 2**32))
        with pytest.raises(ValueError, match=f"{name}: the file has changed"):
            rows_of(corpus)
    path.unlink()
    with pytest.raises(ValueError, match=f"{name}: no such file"):
        rows_of(corpus)


def test_folders_globs_and_lists(write, tmp_path):
    names = ["b/1.jsonl", "b/2.jsonl", "c[1]/3.jsonl", "top.jsonl", "_meta.json", ".git/x.json"]
    for row, name in enumerate(names):
        write(name, json.dumps({"id": row}))

    def ids(sources):
        return [row["id"] for row in read(sources)]

    assert (
        ids(tmp_path)
        == ids(f"{tmp_path}/**/*.jsonl")
        == ids(f"file://{tmp_path}/*")
        == [0, 1, 2, 3]
    )
    assert ids(tmp_path / "*.jsonl") == [3]
    assert ids(tmp_path / "*/[13].jsonl") == [0, 2]
    assert ids([tmp_path / "top.jsonl", tmp_path / "c[1]"]) == [2, 3]
    with pytest.raises(ValueError, match=r"1\.jsonl is listed 2 times"):
        ids([tmp_path / "b", tmp_path / "b/1.jsonl"])
    for missing in ("nowhere", "*.parquet"):
        with pytest.raises(FileNotFoundError, match=re.escape(missing)):
            ids(tmp_path / missing)
    write("b/README.md", "")
    assert ids(tmp_path / "b") == [0, 1]
    (tmp_path / "c[1]/4.jsonl").symlink_to(tmp_path / "gone")
    with pytest.raises(FileNotFoundError, match=r"4\.jsonl: no such file, or a broken link"):
        ids(tmp_path / "c[1]")


def test_a_folder_from_save_to_disk(tmp_path):
    datasets = pytest.importorskip("datasets")
    datasets.DatasetDict(train=datasets.Dataset(TABLE)).save_to_disk(
        tmp_path, num_shards={"train": 3}
    )
    datasets.load_from_disk(tmp_path / "train").map(lambda row: row)  # It leaves a cache file.
    assert read(tmp_path / "train") == ROWS
    assert read(tmp_path) == ROWS
    next((tmp_path / "train").glob("data-00001*")).unlink()
    with pytest.raises(FileNotFoundError, match=r"data-00001.*state\.json lists it"):
        read(tmp_path / "train")


def test_a_file_system_of_fsspec(tmp_path):
    memory = MemoryFileSystem()
    memory.pipe(f"{tmp_path}/a.parquet", FILES["groups.parquet"])
    assert read(f"memory://{tmp_path}") == read(str(tmp_path), filesystem=memory) == ROWS
