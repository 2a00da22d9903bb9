"""No state is a dead end: a job gets past a bad line, a lost file and a poisonous row."""

import gzip
import json
import os
import re
import warnings
from collections import Counter

import numpy as np
import pyarrow.compute as pc
import pytest
from byte_tokenizer import byte_tokenizer

from ray_equal_split import StateError, pack, read_corpus
from ray_equal_split.corpus.chunk import recipe
from ray_equal_split.corpus.formats import json as json_format
from ray_equal_split.corpus.index import source_index
from ray_equal_split.text import tokenize
from tests.corpus.files import corpus_of, rows_of, write_source
from tests.corpus.test_formats import FILES, damaged_group
from tests.helpers import flat, load, record, splits_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(mixes poorly|bytes for each one|of padding)")

CHUNK = 6000
PAD = {"remainder": "pad", "padding_column": "pad"}
BAD = {
    7: b'{"id": 7, "input_ids": [',
    8: b"null",
    90: b'{"id": 90, "input_ids": [1.5]}',
    91: b'{"id": 91, "input_ids": 3}',
    150: b'{"id": 150, "text": "caf\xe9"}',
    151: b'{"id": 151, "text": "\\ud83d"}',
    299: b"[" * 2000,
}
LINES = b"\n".join(BAD.get(n, b'{"id": %d, "input_ids": [1, 2]}' % n) for n in range(300))
CSV = "id,text\n" + "".join("7,a,b\n" if n == 7 else f"{n},a\n" for n in range(300))
DAMAGED = {
    "a.jsonl": (LINES, BAD, [f"line {n + 1}:" for n in BAD]),
    "a.jsonl.gz": (gzip.compress(LINES), BAD, [f"line {n + 1}:" for n in BAD]),
    "a.csv": (CSV.encode(), [7], ["line 9:"]),
    "a.parquet": (damaged_group(), range(120, 160), ["row group 3:"]),
    "a.json": (FILES["array.json"][:-40], [299], ["nothing after it can be read"]),
    "b.jsonl.gz": (FILES["UPPER.JSONL.GZ"] + b"\x1f\x8b\x08\0", range(300), ["all after row"]),
}


@pytest.mark.parametrize("small_bytes", [0, 1 << 20])
@pytest.mark.parametrize("name", DAMAGED)
def test_skipping_gives_every_other_row_once_under_its_own_number(
    name, small_bytes, tmp_path, monkeypatch
):
    monkeypatch.setattr(source_index, "_SMALL_SOURCE_BYTES", small_bytes)
    monkeypatch.setattr(json_format, "_HEAD_BYTES", 100)
    monkeypatch.setattr(json_format, "BATCH_CHARS", 700)
    content, lost, places = DAMAGED[name]
    (tmp_path / name).write_bytes(content)
    (tmp_path / "z.jsonl").write_text('{"id": 0}')  # A source with no sound row is refused.
    sources = {
        "a": [tmp_path / name, tmp_path / "z.jsonl"],
        "b": write_source(tmp_path / "b", 1000, 1, 50),
    }
    with pytest.raises(ValueError, match=rf'{name}: .*pass damaged="skip"'):
        rows_of(corpus_of(sources))
    with pytest.warns(UserWarning, match=f"skipped .*{name}") as caught:
        rows = rows_of(corpus_of(sources, damaged="skip", provenance=True, chunk_bytes=4000))
    found = sorted((row["id"], row["source_row"]) for row in rows if name in row["source_file"])
    assert found == [(n, n) for n in range(300) if n not in lost]
    said = {str(warning.message) for warning in caught}
    assert len(said) == len(places) and all(place in str(said) for place in places)


def test_a_stream_that_breaks_off_keeps_its_start(tmp_path):
    lines = b"".join(b'{"id": %d, "text": "%b"}\n' % (n, b"a" * 999) for n in range(4000))
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(lines)[:-30])
    with pytest.warns(UserWarning, match="all after row") as caught:
        found = sorted(row["id"] for row in rows_of(corpus_of(tmp_path, damaged="skip")))
    assert found == list(range(len(found))) and len(found) > 2500
    assert f"all after row {len(found):,}:" in str(caught[0].message)


def until_it_fails(splits, message):
    """The ids that a lone split gave, and its last state."""
    (split,), seen, state = splits, [], None
    with pytest.raises(Exception, match=message):
        for batch in split.iter_batches(batch_size=10):
            seen, state = seen + batch["id"].tolist(), split.state_dict()
    return seen, state or split.state_dict()


def real(steps):
    rows = (row["id"] for row in flat(flat(steps)) if not row.get("pad"))
    return flat(ids if isinstance(ids, list) else [ids] for ids in rows)


def test_a_bad_line_is_skipped_from_a_resume_on_or_repaired(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr(source_index, "_SMALL_SOURCE_BYTES", 0)
    text = "".join(json.dumps({"id": n, "text": "a" * 99}) + "\n" for n in range(2000))
    (path := tmp_path / "a.jsonl").write_text(text[:-20])
    options = {"chunk_bytes": 40_000, "shuffle": False, "concurrency": 1}
    seen, state = until_it_fails(splits_of(read_corpus(path, **options), 1), "line 2000: not JSON")
    assert seen
    resumed = splits_of(read_corpus(path, damaged="skip", **options), 2, state, **PAD)
    with pytest.warns(UserWarning, match=r"skipped .*a\.jsonl: line 2000") as caught:
        assert sorted(seen + real(record(resumed, 10)[0])) == list(range(1999))
    assert len(caught) == resumed[0].progress().damaged == 1
    assert "damaged: 1 " in str(resumed[0].progress())
    with pytest.warns(UserWarning, match="line 2000"):
        assert read_corpus(path, damaged="skip", **options).count() == 1999

    path.write_text(text)
    repaired = splits_of(read_corpus(path, **options), 2, **PAD)
    with pytest.raises(StateError, match=r"has other files.*remix=True"):
        load(repaired, state)
    with pytest.warns(UserWarning, match=r"\['data'\] start a new pass"):
        load(repaired, state, remix=True)
    assert sorted(real(record(repaired, 10)[0])) == list(range(2000))


@pytest.fixture
def sources(tmp_path):
    return {
        n: write_source(tmp_path / n, first, 3, 100, 10) for n, first in (("a", 0), ("b", 1000))
    }


def without(*unwanted):
    return lambda table: table.filter(pc.invert(pc.is_in(table["id"], pc.cast(unwanted, "int64"))))


def packs_of(sources, max_length=128, **options):
    return pack(read_corpus(sources, chunk_bytes=2 * CHUNK, **options), max_length)


@pytest.mark.parametrize("change", ["filter", "later filter", "length", "lost file", "nothing"])
def test_a_remix_takes_any_change_and_repeats_no_row_of_an_unchanged_source(
    cluster, sources, change, monkeypatch
):
    monkeypatch.setattr(recipe, "_BLOCK_BYTES", CHUNK // 2)
    steps, states = record(splits_of(packs_of(sources), 2, **PAD), 2)
    seen, state, rest = real(steps[:9]), states[9], real(steps[9:])
    if change == "lost file":
        (sources["b"] / "0001.parquet").unlink()
    dropped = {"filter": seen[-1], "later filter": rest[-1]}.get(change, -1)
    changed = packs_of(sources, 200 if change == "length" else 128, transform=without(dropped))
    resumed = splits_of(changed, 3, **PAD)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        load(resumed, state, remix=True)
    more, later = record(resumed, 2)
    uses = Counter(seen + real(more))
    assert {uses[row] for row in range(300 if change == "lost file" else 1300)} <= {0, 1}
    if change in ("later filter", "length", "nothing"):
        assert (caught, set(real(more))) == ([], set(rest) - {dropped})
    else:
        (warning,) = caught
        given_up = int(re.search(r"skips .* of (\d+) rows", str(warning.message))[1])
        assert 0 < len({row for row in rest if row < 300} - set(uses)) < given_up < 175
    for step in (0, 3):
        assert record(splits_of(changed, 3, later[step], **PAD), 2)[0] == more[step:]
    assert len(real(record(resumed, 2)[0])) == 600 - (dropped >= 0) - 100 * (change == "lost file")


def test_without_the_check_the_number_of_rows_is_still_compared(cluster, sources):
    steps, states = record(splits_of(packs_of(sources), 2), 2)
    resumed = splits_of(packs_of(sources, transform=without(real(steps[8:9])[0])), 2)
    load(resumed, states[9], check_stream=False)
    with pytest.raises(StateError, match=r"has \d+ rows, and had \d+.*remix=True"):
        record(resumed, 2)


def test_a_new_filter_cuts_pieces_where_they_were_cut(cluster, tmp_path):
    """Behind a transform, chats are read in another form, in which they have other sizes."""
    for first in (0, 1000):
        rows = [{"id": first + n, "prompt": [{"role": "user", "content": "q"}]} for n in range(300)]
        lines = (json.dumps(row | {"completion": "a" * (row["id"] ** 2 % 60)}) for row in rows)
        (tmp_path / f"{first}.jsonl").write_text("\n".join(lines))

    def tokens(**options):
        corpus = read_corpus({p.stem: p for p in tmp_path.iterdir()}, chunk_bytes=CHUNK, **options)
        return tokenize(corpus, byte_tokenizer(), keep=["id"])

    steps, states = record(splits_of(tokens(), 1), 50)
    resumed = splits_of(tokens(transform=without(-1)), 1)
    load(resumed, states[4], remix=True)
    rest = real(record(resumed, 50)[0])
    assert rest == real(steps[4:])[-len(rest) :] and len(rest) > 350


@pytest.mark.parametrize("weights", [None, {"a": 1, "b": 1}])
@pytest.mark.stress
def test_a_row_that_kills_its_worker_ends_the_job_and_names_the_files(cluster, sources, weights):
    def transform(table):
        if 1007 in table["id"].to_pylist():
            os._exit(1)
        return table

    with pytest.raises(Exception, match=r"worker died each time.*b/0000\.parquet.*remix=True"):
        chosen = sources if weights else sources["b"]
        read_corpus(chosen, weights=weights, transform=transform).take_all()


@pytest.mark.stress
@pytest.mark.parametrize("is_seeded", [True, False])
def test_a_chunk_that_comes_out_otherwise_after_its_worker_died_is_an_error(
    cluster, tmp_path, is_seeded
):
    class Shuffle:
        """Its process dies once, when the chunk's rows have been noted."""

        def __call__(self, table):
            from ray_equal_split.corpus.chunk import making

            if not (tmp_path / "died").exists():
                (tmp_path / "died").touch()
                making._order = lambda *_: os._exit(1)
            return table.take(
                np.random.default_rng(0 if is_seeded else None).permutation(len(table))
            )

    ds = read_corpus(write_source(tmp_path / "a", 0, 1, 200), transform=Shuffle)
    if is_seeded:
        assert sorted(row["id"] for row in ds.take_all()) == list(range(200))
    else:
        with pytest.raises(Exception, match="the transform gave other rows or another order"):
            ds.take_all()
