"""A remix does what it was asked at once, and loses and repeats only what it says."""

import json
import random
import shutil
from collections import Counter

import pyarrow.compute as pc
import pytest
from byte_tokenizer import byte_tokenizer

from ray_equal_split import Source, StateError, pack, read_corpus
from ray_equal_split._common.seekable import BegunChunk, Consumed
from ray_equal_split.corpus.chunk.making import make_chunk
from ray_equal_split.corpus.chunk.summary import summarize
from ray_equal_split.corpus.files import stores
from ray_equal_split.text import tokenize
from tests.corpus.files import chunks_of, corpus_of, ids_of, write_source
from tests.corpus.test_resume import PAD, real, thinned
from tests.corpus.token_files import Flaky
from tests.helpers import flat, in_coordinator, load, record, splits_of

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(mixes poorly|bytes for each one|of padding|data ends)"
)

ROWS = 400


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {n: write_source(folder / n, 10_000 * i, 2, ROWS // 2, 25) for i, n in enumerate("abc")}


def remixed(old, new, epoch, chunk, rows):
    """`new`, going on from a state that has consumed so many `rows` of a chunk of `old`."""
    block = next(make_chunk(old.recipe, next(old.chunks(epoch, chunk)), noted=True))
    saved, chunks = old.describe(epoch, chunk), [BegunChunk(chunk, *summarize("input_ids", block))]
    how = {"remix": True, "check": True, "chunks": chunks, "consumed": Consumed(0, 0, rows, [], 0)}
    return new.resumed(json.loads(json.dumps(saved)), epoch, chunk + 1, **how)


@pytest.mark.parametrize("seed", range(25))
def test_any_chain_of_remixes_gives_each_row_once_a_pass(sources, seed):
    draw = random.Random(seed)
    options = {"chunk_bytes": draw.choice([5000, 30_000, 1 << 20]), "shuffle": seed % 4 > 0}
    capped = {name: Source(path, max_passes=2) for name, path in sources.items()}

    def mixture(least):
        weights = {name: draw.choice([least, 1, 9]) for name in "abc"} | {draw.choice("abc"): 2}
        return corpus_of(capped, weights=weights, tokens=10**6, **options)

    corpus, chunk, seen = mixture(0), 0, []
    for least in (0, 0, 0, 1):
        tables = chunks_of(corpus, 0, chunk)[: draw.randint(1, 3)]
        if not (tables and tables[-1]):
            break
        rows = draw.randrange(len(tables[-1]))
        seen += flat(
            table["id"].to_pylist() for table in [*filter(None, tables[:-1]), tables[-1][:rows]]
        )
        chunk += len(tables)
        corpus = remixed(corpus, mixture(least), 0, chunk - 1, rows)
        if not corpus.moves_on:  # So little was left that it finishes.
            seen += tables[-1]["id"].to_pylist()[rows:]
        assert not corpus.warning
    corpus = mixture(1).resumed(corpus.describe(0, chunk), 0, chunk, remix=True, check=True)
    assert Counter(Counter(seen + ids_of(corpus, 0, chunk)).values()) == {2: 3 * ROWS}


def test_without_weights_the_epoch_still_has_each_row_once(sources):
    old = corpus_of({name: sources[name] for name in "ab"})
    new = remixed(old, corpus_of({name: sources[name] for name in "bc"}), 0, 0, 100)
    rest, seen = ids_of(new, 0, 1), ids_of(old)[:100]
    expected = [*range(10_000, 10_000 + ROWS), *range(20_000, 20_000 + ROWS)]
    assert sorted(rest + [row for row in seen if row >= 10_000]) == expected
    assert sorted(ids_of(new, 1)) == expected
    assert list(new.describe(1, 0)["eras"][0]["remnants"]) == ["a"]  # Until it comes back.


@pytest.mark.parametrize("options", [PAD, {"interleave": True, **PAD}])
def test_new_weights_hold_from_the_next_step_in_data_of_one_chunk(cluster, sources, options):
    def packs(**weights):
        chosen = {name: Source(sources[name], max_passes=1) for name in weights}
        return pack(read_corpus(chosen, weights=weights, transform=thinned()), 128)

    steps, states = record(splits_of(packs(a=1, b=1), 2, **options), 2)
    load(splits := splits_of(packs(a=1, b=0), 3, **options), states[1], remix=True)
    more, later = record(splits, 2)
    assert max(real(more)) < 10_000
    assert record(splits_of(packs(a=1, b=0), 3, later[2], **options), 2) == (more[2:], later[2:])

    load(splits := splits_of(packs(a=1, b=1), 2, **options), later[2], remix=True)
    seen = real(steps[:1]) + real(more[:2]) + flat(real(record(splits, 2)[0]) for _ in range(2))
    assert sorted(seen) == [n for n in (*range(ROWS), *range(10_000, 10_000 + ROWS)) if n % 4 != 3]


def test_behind_tokenize_no_token_of_a_cut_document_is_lost(cluster, tmp_path, warned):
    for first, name in ((0, "a"), (1000, "b")):
        rows = ({"id": first + n, "text": "x" * (n % 30)} for n in range(600))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))

    def packs(**weights):
        paths = {name: Source(tmp_path / f"{name}.jsonl", max_passes=1) for name in "ab"}
        corpus = read_corpus(paths, weights=weights, tokens=10**6)
        tokens = tokenize(corpus, byte_tokenizer(), keep=["id"], invalid="drop")
        return pack(tokens, 128, algorithm="concat", window=100)

    steps, states = record(splits_of(packs(a=1, b=1), 2), 4)
    splits = splits_of(packs(a=1, b=5), 1)
    load(splits, states[3], remix=True)
    seen = Counter[int]()
    for pack_ in flat(flat(steps[:3] + record(splits, 4)[0])):
        for row, length in zip(pack_["id"], pack_["seq_lengths"], strict=True):
            seen[row] += length
    lengths = {first + n: n % 30 + 1 for first in (0, 1000) for n in range(600) if n % 30}
    assert seen == lengths and "skips" not in warned.text


def test_unread_rows_that_a_new_transform_changes_are_given_up_by_count(cluster, sources):
    def rows(transform=None, **weights):
        return read_corpus({n: sources[n] for n in "ab"}, weights=weights, transform=transform)

    def fewer_of_b(table):
        return table.filter(pc.not_equal(table["id"], 10_007))

    state = record(splits_of(rows(a=1, b=1), 1), 50)[1][1]
    load(splits := splits_of(rows(a=1, b=0), 1), state, remix=True)
    state, splits = record(splits, 50)[1][1], splits_of(rows(fewer_of_b, a=0, b=1), 1)
    with pytest.warns(match=r"skips at most \d+ rows that an earlier remix left unread"):
        load(splits, state, remix=True)
    assert min(row["id"] for row in flat(flat(record(splits, 50)[0]))) >= 10_000


def test_a_capped_source_that_loses_a_file_is_refused_with_advice_that_works(tmp_path):
    def corpus(passes):
        return corpus_of(
            Source(tmp_path / "a", max_passes=passes), weights={"data": 1}, chunk_bytes=9000
        )

    folder = write_source(tmp_path / "a", 0, 10, 200)
    saved = corpus(1).describe(0, 2)
    (folder / "0003.parquet").unlink()
    with pytest.raises(ValueError, match=r"'data' would give no more rows.*max_passes=2"):
        corpus(1).resumed(saved, 0, 2, remix=True, check=True)
    resumed = corpus(2).resumed(saved, 0, 2, remix=True, check=True)
    assert len(set(ids_of(resumed, 0, 2) + ids_of(resumed, 1))) == 1800


def test_a_remix_never_moves_held_out_rows(tmp_path):
    def write(name, rows):
        (tmp_path / name).write_text("".join(f'{{"id": {row}}}\n' for row in rows))

    def resumed(saved):
        return corpus_of(tmp_path, holdout=0.05).resumed(saved, 0, 1, remix=True, check=True)

    write("a.jsonl", range(2000))
    write("b.jsonl", range(2000, 4000))
    saved = corpus_of(tmp_path, holdout=0.05).describe(0, 0)
    held = set(ids_of(corpus_of(tmp_path, holdout=0.05, part="holdout")))
    write("c.jsonl", range(4000, 4100))
    grown = resumed(saved)
    assert held.isdisjoint(ids_of(grown, 1))
    (tmp_path / "a.jsonl").unlink()
    shrunk = resumed(grown.describe(0, 1))
    assert held.isdisjoint(ids_of(shrunk, 1))
    write("a.jsonl", range(2001))
    for state in (saved, shrunk.describe(0, 1)):
        with pytest.raises(ValueError, match="would mix its held-out and trained rows"):
            resumed(state)


@pytest.mark.own_process
def test_storage_that_is_down_gives_its_own_error_and_nothing_is_given_up(
    cluster, sources, tmp_path
):
    def rows(*names):
        return read_corpus(
            {n: str(tmp_path / n) for n in names}, filesystem=Flaky(), chunk_bytes=6000
        )

    for name in "ab":
        shutil.copytree(sources[name], tmp_path / name)
    steps, (_, state, *_) = record(splits_of(rows("a", "b"), 1), 50)
    (split,) = splits_of(rows("a"), 1)
    in_coordinator(split, lambda: setattr(stores, "PATIENCE_S", 0.1))
    (tmp_path / "down").touch()
    with pytest.raises(OSError, match=r"the storage kept failing.*no route") as error:
        split.load_state_dict(state, remix=True)
    assert not isinstance(error.value, StateError)
    (tmp_path / "down").unlink()
    split.load_state_dict(state, remix=True)
    rest = {row["id"] for row in flat(flat(record([split], 50)[0]))}
    assert rest | {row["id"] for row in steps[0][0]} >= set(range(ROWS))
