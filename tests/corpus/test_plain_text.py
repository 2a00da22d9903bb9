"""Plain text by file or by line, JSON rows under a key, and the checks of `Source`."""

import gzip
import json

import pytest

from ray_equal_split import Source
from ray_equal_split.corpus.formats import json as json_format
from tests.corpus.files import corpus_of, rows_of

pytestmark = pytest.mark.filterwarnings("ignore:.*mixes poorly")

LINES = [f'  {number} "naïve"\u2028{{line}} ' for number in range(400)]
TEXT = "\n\n \n".join(LINES) + "\n"
SAVED = {
    "a.txt": TEXT.encode(),
    "windows.md": TEXT.replace("\n", "\r\n").encode("utf-8-sig"),
    "wide.jsonl": TEXT.encode("utf-16"),
    "a.txt.gz": gzip.compress(TEXT.encode()),
}


def read(source, **options):
    return rows_of(corpus_of(source, shuffle=False, **options))


@pytest.mark.parametrize("name", SAVED)
def test_text_is_the_same_however_it_was_saved(tmp_path, name):
    (tmp_path / name).write_bytes(SAVED[name])
    assert read(Source(tmp_path, format="text")) == [{"text": TEXT}]
    rows = read(Source(tmp_path, format="lines"), chunk_bytes=2000, provenance=True)
    assert [(row["source_row"], row["text"]) for row in rows] == list(enumerate(LINES))


@pytest.mark.parametrize(("kind", "rest"), [("text", []), ("lines", ["one", "three"])])
def test_text_that_is_not_utf8_is_damage(tmp_path, kind, rest):
    (tmp_path / "a.txt").write_bytes(b"one\ntw\xf6\nthree")
    (tmp_path / "b.txt").write_text("four")
    with pytest.raises(ValueError, match=r"a.txt: line 2: the text is not UTF-8"):
        read(Source(tmp_path, format=kind))
    with pytest.warns(match="skipped .*a.txt: line 2"):
        rows = read(Source(tmp_path, format=kind), damaged="skip")
    assert [row["text"] for row in rows] == [*rest, "four"]


@pytest.mark.parametrize("name", ["a.txt", ""])
def test_text_without_a_format_shows_the_source_to_write(tmp_path, name):
    (tmp_path / "a.txt").write_text("[1] A note.\n{braces}\n")
    with pytest.raises(ValueError, match=r"""Source\('.*', format="text"\).*format="lines\""""):
        read(tmp_path / name)


def test_a_named_format_reads_files_of_any_suffix(tmp_path):
    (tmp_path / "part-00000").write_text("id,word\n1,one\n")
    assert read(Source(tmp_path, format="CSV")) == [{"id": 1, "word": "one"}]


@pytest.mark.parametrize("indent", [None, 2])
def test_rows_under_a_key(tmp_path, indent, monkeypatch):
    monkeypatch.setattr(json_format, "BATCH_CHARS", 64)
    rows = [{"id": number, "data": [number]} for number in range(300)]
    whole = {"version": 12345.678, "test": [{"id": -1}], "data": rows, "more": {"data": []}}
    (path := tmp_path / "a.json").write_text(json.dumps(whole, indent=indent))
    assert read(Source(path, field="data"), chunk_bytes=2000) == rows
    with pytest.raises(ValueError, match=r"Source\('.*a.json', field='test'\)"):
        read(path)
    assert len(read(path, columns=["data"])) == 1
    with pytest.raises(ValueError, match=r"'rows' is none of its keys \['version', 'test'"):
        read(Source(path, field="rows"))
    with pytest.raises(ValueError, match="field='more' holds no list"):
        read(Source(path, field="more"))


def test_one_conversation_in_a_file_is_a_row(tmp_path):
    chat = {"turns": [{"role": "user", "content": "Hi"}]}
    (tmp_path / "a.json").write_text(json.dumps(chat))
    assert read(tmp_path) == [chat]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"format": "txt"}, "format must be one of"),
        ({"dtype": "float32"}, "little-endian integer"),
        ({"dtype": ">u2"}, "little-endian integer"),
        ({"dtype": "uint16", "format": "megatron"}, "leave out one or the other"),
        ({"field": "data", "format": "csv"}, "key of a JSON object"),
        ({"max_passes": 0}, "above 0"),
        ({"max_passes": "4"}, "must be a number"),
        ({"end_token": -1}, "at least 0"),
    ],
)
def test_a_bad_source_is_refused(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Source("a", **options)


def test_sources_in_a_list_must_agree(tmp_path):
    for name in "ab":
        (tmp_path / name).write_text(name)
    first, second = (Source(tmp_path / name, format="text") for name in "ab")
    assert read([second, first]) == [{"text": "a"}, {"text": "b"}]
    with pytest.raises(ValueError, match="name each of them"):
        read([first, tmp_path / "b"])


def test_a_source_shows_no_secret():
    assert repr(Source("s3://key:secret@bucket/a?sig=secret")) == "Source(['s3://bucket/a'])"
