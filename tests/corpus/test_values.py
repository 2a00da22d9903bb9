"""Values stay exact, every type reads, and memory follows the data. No cluster."""

import datetime
import gzip
import json
import random
import subprocess
import sys
import uuid
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_equal_split import Source
from ray_equal_split.corpus.formats import limits
from ray_equal_split.corpus.formats.sizes import row_sizes
from ray_equal_split.corpus.index import source_index
from tests.corpus.files import chunks_of, corpus_of, rows_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def read(path, **options):
    return rows_of(corpus_of(path, shuffle=False, **options))


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.mark.parametrize("apart", [False, True])
@pytest.mark.parametrize(
    "values", [[2**64 - 1, 1], [1] * 40 + [2**64 - 1], [2**53 + 1, 7], [2**70, 1], [True, 1]]
)
def test_a_nested_value_is_exact(values, apart, tmp_path):
    rows = [{"meta": {"all": [{"hash": value}]}} for value in values]
    for number, part in enumerate([rows[:-1], rows[-1:]] if apart else [rows]):
        write_lines(tmp_path / f"{number}.jsonl", part)
    found = [row["meta"] for row in read(tmp_path)]
    found = [json.loads(meta) if isinstance(meta, str) else meta for meta in found]
    assert json.dumps(found) == json.dumps([row["meta"] for row in rows])


def test_a_value_that_no_common_type_holds_is_text_or_refused(tmp_path):
    write_lines(tmp_path / "a.jsonl", [{"n": {"x": 0.5}}] * 40 + [{"n": {"x": 2**53 + 1}}])
    assert json.loads(read(tmp_path)[-1]["n"]) == {"x": 2**53 + 1}
    write_lines(tmp_path / "a.jsonl", [{"n": 0.5}])
    write_lines(tmp_path / "b.jsonl", [{"n": 2**53 + 1}])
    with pytest.raises(ValueError, match=r"b\.jsonl: column 'n' does not fit double"):
        read(tmp_path)
    (tmp_path / "a.jsonl").write_text('{"n": 3.10}\n{"n": NaN}')
    (tmp_path / "b.jsonl").write_text('{"n": "x"}\n{"n": 1E2}')
    assert [row["n"] for row in read(tmp_path)] == ["3.10", None, "x", "1E2"]


NOW = datetime.datetime(2020, 1, 2, 3, 4, 5)
PLAIN = {
    **dict.fromkeys((pa.int8(), pa.uint64(), pa.float16(), pa.float32()), 1),
    **dict.fromkeys((pa.string(), pa.large_string(), pa.string_view(), pa.json_()), "1"),
    **dict.fromkeys((pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1)), b"a"),
    **dict.fromkeys(
        (pa.decimal32(5, 2), pa.decimal128(30, 2), pa.decimal256(50, 2)), Decimal("3.10")
    ),
    **dict.fromkeys((pa.timestamp("ms"), pa.timestamp("us", "UTC")), NOW),
    **dict.fromkeys((pa.date32(), pa.date64()), NOW.date()),
    **dict.fromkeys((pa.time32("ms"), pa.time64("us")), NOW.time()),
    **{of(pa.int8()): [1] for of in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)},
    pa.null(): None,
    pa.bool_(): True,
    pa.duration("s"): datetime.timedelta(1),
    pa.month_day_nano_interval(): (1, 2, 3),
    pa.list_(pa.string(), 1): ["a"],
    pa.map_(pa.string(), pa.int8()): [("a", 1)],
    pa.struct({"a": pa.list_(pa.string())}): {"a": ["b"]},
    pa.dictionary(pa.int8(), pa.string()): "a",
    pa.run_end_encoded(pa.int32(), pa.string()): "a",
    pa.uuid(): b"0123456789abcdef",
}
BOTH = [pa.array([1] * 40), pa.array(["a"] * 40)]
WHICH = pa.array([0, 1] * 20, pa.int8())
COLUMNS = [
    *(pa.array([value] * 40, kind) for kind, value in PLAIN.items() if kind != pa.float16()),
    pa.array([1.0] * 40).cast(pa.float16()),
    pa.UnionArray.from_sparse(WHICH, BOTH),
    pa.UnionArray.from_dense(WHICH, pa.array(range(40), pa.int32()), BOTH),
    pa.array([[1, 2]] * 40, pa.fixed_shape_tensor(pa.int8(), [2])),
]


@pytest.mark.parametrize("suffix", ["parquet", "arrow"])
@pytest.mark.parametrize("column", COLUMNS, ids=lambda column: str(column.type))
def test_every_type_reads_also_in_a_mixture(column, suffix, tmp_path):
    table, path = pa.table({"id": range(40), "value": column}), tmp_path / f"a.{suffix}"
    if suffix == "arrow":
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table, 15)
    else:
        try:
            pq.write_table(table, path, row_group_size=15)
        except pa.ArrowNotImplementedError:
            pytest.skip("Parquet has no such type")
        table = pq.read_table(path)
    other = write_lines(tmp_path / "b.jsonl", ({"id": row} for row in range(40, 60)))
    found = rows_of(corpus_of({"a": path, "b": other}, chunk_bytes=300))
    lacking = [{"id": row, "value": None} for row in range(40, 60)]
    assert sorted(found, key=lambda row: row["id"]) == table.to_pylist() + lacking


def repeated(kind):
    prompt = "".join(random.Random(0).choices("abcdef 世界", k=2000))
    if kind == "nested":
        return pa.table({"m": [[{"content": prompt}, {"content": str(n)}] for n in range(3000)]})
    table = pa.table({"id": range(3000), "system": [prompt] * 3000})
    coded = {"dictionary": pa.compute.dictionary_encode, "runs": pa.compute.run_end_encode}
    return table.set_column(1, "system", coded[kind](table[1])) if kind in coded else table


@pytest.mark.parametrize(
    "name", ["flat.parquet", "nested.parquet", "delta.parquet", "dictionary.arrow", "runs.arrow"]
)
def test_a_chunk_holds_about_chunk_bytes_once_decoded(name, tmp_path):
    table, path = repeated(name.split(".")[0]), tmp_path / name
    if name == "delta.parquet":
        how = {"use_dictionary": False, "column_encoding": {"system": "DELTA_BYTE_ARRAY"}}
        pq.write_table(table, path, **how)
    elif name.endswith("parquet"):
        pq.write_table(table, path, row_group_size=2000)
    else:
        with pa.ipc.new_file(path, table.schema) as writer:
            writer.write_table(table)
    corpus = corpus_of(path, chunk_bytes=10**6)
    chunks = chunks_of(corpus)
    assert sum(map(len, chunks)) == 3000
    assert all(3e5 < row_sizes(chunk, expanded=True).sum() < 1.6e6 for chunk in chunks)
    saved = corpus.describe(0, 0)
    del saved["options"]["order"], saved["sources"]["data"]["line"]
    first_order = corpus.resumed(saved, 0, 0, remix=False, check=True)
    assert first_order.indexes["data"].nbytes < 10**5


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.jsonl.gz"])
@pytest.mark.parametrize("depth", [limits.MOST_DEPTH, 1000, 100_000])
def test_nesting_has_a_limit(name, depth, tmp_path):
    def write(depth):
        lines = ['{"a": []}', '{"a": ' + "[" * depth + "]" * depth + "}"]
        text = ("[" + ",\n".join(lines) + "]" if name == "a.json" else "\n".join(lines)).encode()
        (tmp_path / name).write_bytes(gzip.compress(text) if name.endswith("gz") else text)

    write(depth)
    with pytest.raises(ValueError, match=f"{name}: line 2: its values are nested over 100 deep"):
        read(tmp_path)
    write(limits.MOST_DEPTH - 1)
    assert read(tmp_path)[1]["a"].count("[") == limits.MOST_DEPTH - 1


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.jsonl.gz", "a.csv"])
def test_a_row_has_a_limit(name, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_ROW_BYTES", 1 << 20)
    monkeypatch.setattr(source_index, "_SMALL_SOURCE_BYTES", 0)
    rows = [{"text": "a"}, {"text": "b" * 5_000_000}]
    text = {
        "a.json": "[" + ",\n".join(map(json.dumps, rows)) + "]",
        "a.csv": 'text\n"' + "b\n" * 10**6,
    }.get(name, "\n".join(map(json.dumps, rows)))
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if "gz" in name else text.encode())
    with pytest.raises(ValueError, match=f"{name}: line 2: the row takes over 1 MB"):
        read(tmp_path, damaged="skip")


def test_keys_that_most_rows_lack_have_a_limit(tmp_path):
    path = write_lines(tmp_path / "a.jsonl", ({"text": "a", f"k{n}": 1} for n in range(5000)))
    with pytest.raises(ValueError, match=r"line 1000: there are over 1,000 keys.*'k999'.*columns="):
        read(path)
    assert len(read(path, columns=["text"])) == 5000


UNDER_A_CAP = """
import resource, sys
from tests.corpus.files import chunks_of, corpus_of
corpus_of(sys.argv[2])
size = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + 3 * 2**29, resource.RLIM_INFINITY))
print(sum(map(len, chunks_of(corpus_of(sys.argv[1])))))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
@pytest.mark.parametrize("case", ["own keys", "deep", "long row"])
@pytest.mark.stress
def test_ten_times_the_usual_size_reads_under_a_cap_on_memory(case, tmp_path):
    deep = json.loads("[" * 90 + "]" * 90)
    rows = {
        "own keys": lambda: [{"text": "a", "meta": {f"url{n}": 1}} for n in range(100_000)],
        "deep": lambda: [{"a": deep}] * 5000,
        "long row": lambda: [{"text": "a" * 15_000_000}],
    }[case]()
    paths = write_lines(tmp_path / "a.jsonl", rows), write_lines(tmp_path / "b.jsonl", [{"a": 1}])
    done = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True)
    assert done.stdout.split() == [b"%d" % len(rows)], done.stderr.decode()[-999:]


def test_quotes_that_join_rows_of_a_tsv_are_named(tmp_path):
    (path := tmp_path / "a.tsv").write_text('id\ttext\n1\t"Hi\n2\tthere\n3\tyou"\n')
    with pytest.raises(ValueError, match=r"a\.tsv: line 2: a quote opens .* format='csv'"):
        corpus_of(path)
    assert read(Source(path, format="csv")) == [{"id": 1, "text": "Hi\n2\tthere\n3\tyou"}]
    path.write_text('id\ttext\n1\t"Hi\nthere"\n')
    assert read(path) == [{"id": 1, "text": "Hi\nthere"}]


def test_the_header_of_a_tsv_decides_its_delimiter(tmp_path):
    for number, (text, row) in enumerate(
        {
            "a;b\nx;y": {"a": "x", "b": "y"},
            "a\nx,y": {"a": "x,y"},
            "a,,\tb\nx\ty": {"a,,": "x", "b": "y"},
        }.items()
    ):
        (path := tmp_path / f"{number}.tsv").write_text(text)
        assert read(path) == [row]


@pytest.mark.parametrize(("header", "value"), [("a, b", "y"), ("a,b", " y")])
def test_a_space_after_the_delimiter_is_text_unless_the_header_has_it(header, value, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"{header}\nx, y\n")
    assert read(path) == [{"a": "x", "b": value}]


def test_a_title_above_two_columns_is_named(tmp_path):
    (path := tmp_path / "a.csv").write_text("Report,\nasked,replied\na,b\n")
    with pytest.raises(ValueError, match="If the first line is a title"):
        corpus_of(path)


def test_a_long_window_of_zstd_is_explained(tmp_path):
    line = b'{"a": 1}\n'
    # A frame with a window of 2**31 bytes, and one raw block.
    frame = b"\x28\xb5\x2f\xfd\x00" + bytes([21 << 3]) + (len(line) << 3 | 1).to_bytes(3, "little")
    (tmp_path / "a.jsonl.zst").write_bytes(frame + line)
    with pytest.raises(ValueError, match=r"zstd --long.*convert it with: zstd -dc --long=31"):
        read(tmp_path, damaged="skip")


def test_a_whole_number_beside_a_fraction_is_not_rounded(tmp_path):
    (path := tmp_path / "a.csv").write_text("x\n9007199254740993\n0.5\n")
    assert read(path) == [{"x": "9007199254740993"}, {"x": "0.5"}]


def test_narrow_labels_widen_for_the_tokens_of_another_source(tmp_path):
    narrow = pa.array([[1]], pa.list_(pa.int16()))
    pq.write_table(pa.table({"input_ids": narrow, "labels": narrow}), tmp_path / "a.parquet")
    pq.write_table(pa.table({"input_ids": [[40_000]]}), tmp_path / "b.parquet")
    rows = read({name: tmp_path / f"{name}.parquet" for name in "ab"})
    assert [row["labels"] for row in rows] == [[1], [40_000]]


def test_parquets_own_uuid_type_is_read(tmp_path):
    ids = [uuid.UUID(int=number) for number in range(300)]
    table = pa.table({"id": pa.array([each.bytes for each in ids], pa.uuid())})
    pq.write_table(table, tmp_path / "a.parquet", store_schema=False, row_group_size=100)
    rows = rows_of(corpus_of(tmp_path, chunk_bytes=2000, weights={"data": 1}))
    assert sorted(row["id"] for row in rows) == ids


def test_two_columns_of_one_name_are_refused_with_the_file(tmp_path):
    table = pa.table([[1], [2]], names=["a", "a"])
    with pa.ipc.new_file(tmp_path / "twice.arrow", table.schema) as writer:
        writer.write_table(table)
    with pytest.raises(ValueError, match=r"twice\.arrow.*'a'"):
        read(tmp_path)


def test_each_line_that_is_a_list_of_messages_is_a_chat(tmp_path):
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(messages)}\n" * 128)
    assert read(tmp_path, chunk_bytes=2000) == [{"messages": messages}] * 128


@pytest.mark.parametrize(
    ("name", "form", "options"),
    [
        ("a.txt.gz", "{}", {"format": "text"}),
        ("a.txt.gz", "{}\n", {"format": "lines"}),
        ("a.jsonl.gz", '{{"text": "{}"}}\n', {}),
        ("a.json.gz", '[{{"text": "{}"}}]', {}),
        ("a.csv.gz", "text\n{}\n", {}),
    ],
)
def test_the_limit_on_a_row_counts_bytes(name, form, options, tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MOST_ROW_BYTES", 4 << 20)
    (tmp_path / name).write_bytes(gzip.compress(form.format("字" * (3 << 20)).encode(), 1))
    with pytest.raises(ValueError, match=rf"{name}.*over 4 MB"):
        read(Source(tmp_path / name, **options))
