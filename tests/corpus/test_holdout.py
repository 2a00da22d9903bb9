"""The two parts of a corpus share no row, and nothing but its files' content moves a row."""

import json
from fractions import Fraction

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_equal_split import Source, StateError, pack, read_corpus
from ray_equal_split.corpus.index import source_index
from ray_equal_split.corpus.index.holdout import choose_runs
from ray_equal_split.split.resume.migrations import content_of
from tests.corpus.files import chunks_of, corpus_of, ids_of, rows_of, write_source
from tests.corpus.token_files import (
    END,
    CountingStore,
    documents,
    number_of,
    write_flat,
    write_megatron,
)
from tests.helpers import flat, load, record, splits_of

pytestmark = pytest.mark.filterwarnings("ignore:.*(mixes poorly|bytes for each one|times in epoch)")

ROWS = 10_000


def skewed_documents():
    """Their lengths have a long tail, and grow through the file."""
    lengths = np.sort(np.random.default_rng(0).lognormal(2.5, 1, ROWS).astype(int))
    return [[0, number, *[9] * length, END] for number, length in enumerate(lengths)]


def parquet(path, docs):
    pq.write_table(pa.table({"input_ids": docs}), path / "a.parquet", row_group_size=100)
    return {}


def json_lines(path, docs):
    (path / "a.jsonl").write_text("\n\n".join(json.dumps({"input_ids": doc}) for doc in docs))
    return {}


WRITERS = {
    "parquet": parquet,
    "jsonl": json_lines,
    "megatron": lambda path, docs: write_megatron(path / "a", docs) and {},
    "flat": lambda at, docs: write_flat(at / "a.bin", docs) and {"dtype": "u2", "end_token": END},
}


def numbers(source, epoch=0, **options):
    return list(map(number_of, rows_of(corpus_of(source, **options), epoch)))


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("share", [0.01, 0.3])
def test_the_parts_are_disjoint_whole_and_stable(tmp_path, kind, share, monkeypatch):
    (folder := tmp_path / "data").mkdir()
    how = WRITERS[kind](folder, skewed_documents())
    small = {"holdout": share, "chunk_bytes": 60_000}
    held = numbers(Source(folder, **how), part="holdout", **small)
    assert sorted(held + numbers(Source(folder, **how), 1, **small)) == list(range(ROWS))
    assert len(held) == pytest.approx(share * ROWS, rel=0.2)
    assert min(held) < 0.4 * ROWS and max(held) > 0.6 * ROWS
    assert numbers(Source(folder, **how), 3, part="holdout", **small) == held != sorted(held)

    # Another name, neighbour, seed and chunk size, and a source too large to be read whole.
    monkeypatch.setattr(source_index, "_SMALL_SOURCE_BYTES", 0)
    for path in list(folder.iterdir()):
        path.rename(path.with_stem("z"))
    WRITERS[kind](folder, documents(500, first=ROWS))
    options = {"holdout": share, "seed": 5, "weights": {"other": 1}, "provenance": True}
    again = rows_of(corpus_of({"other": Source(folder, **how)}, part="holdout", **options))
    again = [row for row in again if number_of(row) < ROWS]
    assert sorted(map(number_of, again)) == sorted(held)
    assert all(row["source_row"] == number_of(row) for row in again)


def test_runs_hold_the_share_and_never_overlap():
    random = np.random.default_rng(0)
    for _ in range(2000):
        rows, share = int(10 ** random.uniform(0, 7)), Fraction(random.choice([1e-4, 0.1, 0.999]))
        edges = np.ravel(choose_runs(rows, share, int(random.integers(2**63))))
        assert (np.diff([0, *edges, rows]) >= 0).all()
        assert abs(sum(edges[1::2]) - sum(edges[::2]) - rows * share) < 1


def test_files_of_one_row_and_one_size_have_their_share_together(tmp_path):
    for number in range(600):
        (tmp_path / f"{number}.txt").write_text(f"{number:04}")
    source = Source(tmp_path, format="text")
    assert len(rows_of(corpus_of(source, holdout=0.5, part="holdout"))) == pytest.approx(
        300, rel=0.2
    )


@pytest.mark.parametrize("kind", ["parquet", "megatron", "flat"])
@pytest.mark.slow
def test_a_small_holdout_reads_little_and_training_no_more(tmp_path, kind):
    source, fetched = Source(tmp_path, **WRITERS[kind](tmp_path, documents(30_000, 0, 200))), {}
    for part, share in (("holdout", 0.001), ("train", 0.001), ("all", None)):
        store = CountingStore()
        options = {"holdout": share, "part": part} if share else {}
        corpus = corpus_of(source, filesystem=store, chunk_bytes=2**20, **options)
        store.fetched -= sum(path.stat().st_size for path in tmp_path.glob("*.idx"))
        chunks_of(corpus)
        fetched[part] = store.fetched
    assert fetched["holdout"] < 0.1 * fetched["all"] and fetched["train"] < 1.05 * fetched["all"]


def test_a_mixture_never_repeats_a_held_row_and_keeps_its_weights(tmp_path):
    sources = {
        n: write_source(tmp_path / n, f, 2, r) for n, f, r in (("a", 0, 2000), ("b", 10**4, 200))
    }
    options = {"holdout": 0.2, "weights": {"a": 1, "b": 1}, "chunk_bytes": 30_000}
    held = ids_of(corpus_of(sources, part="holdout", **options))
    rows = flat(rows_of(corpus_of(sources, **options), epoch) for epoch in range(3))
    assert sorted([*held, *{row["id"] for row in rows}]) == [*range(4000), *range(10**4, 10_400)]
    of_b = sum(len(row["input_ids"]) for row in rows if row["id"] >= 10**4)
    assert of_b / sum(len(row["input_ids"]) for row in rows) == pytest.approx(0.5, abs=0.02)


def test_a_source_too_small_for_a_holdout_is_named(tmp_path):
    sources = {
        "a": write_source(tmp_path / "a", 0, 1, 5000),
        "b": write_source(tmp_path / "b", 0, 1, 1),
    }
    assert len(ids_of(corpus_of(sources, holdout=0.001, part="holdout"))) == 5
    with pytest.raises(ValueError, match=r"too few rows .* raise holdout"):
        corpus_of(sources["b"], holdout=0.001, part="holdout")


@pytest.mark.parametrize(
    "options",
    [{"holdout": 1}, {"holdout": 0}, {"holdout": "0.1"}, {"part": "holdout"}, {"part": "val"}],
)
def test_bad_options_are_refused(options):
    with pytest.raises((TypeError, ValueError), match="holdout"):
        corpus_of("a", **options)


def test_training_seeks_and_refuses_another_holdout(cluster, tmp_path):
    write_megatron(tmp_path / "a", documents(400))
    text = Source(write_flat(tmp_path / "b", documents(400, 400)), dtype="u2", end_token=END)

    def splits(n, **options):
        sources = {"a": tmp_path / "a", "b": text}
        return splits_of(pack(read_corpus(sources, chunk_bytes=8000, **options), 256), n)

    steps, states = record(splits(2, holdout=0.1), 4)
    state, resumed = states[-3], splits(2, holdout=0.1)
    load(resumed, state)
    assert content_of(state)["seek"]["chunk"] > 2 and record(resumed, 4)[0] == steps[-2:]
    for options in ({}, {"holdout": 0.2}, {"holdout": 0.1, "part": "holdout"}):
        with pytest.raises(StateError, match="would mix held-out and trained rows"):
            load(splits(1, **options), state, remix=True)
    text = Source(text.paths, dtype="u2", end_token=0)
    with pytest.raises(StateError, match=r"source 'b' is read with .*'end_token': 0"):
        load(splits(1, holdout=0.1), state)


def test_rays_own_splits_are_refused_where_they_would_leak(cluster, tmp_path):
    folder = write_source(tmp_path / "a", 0, 1, 200)
    shuffled, mixed = read_corpus(folder), read_corpus(folder, weights={"data": 1}, tokens=9000)
    by_id = {"split_type": "hash", "hash_column": "id"}
    for leak in (
        lambda: shuffled.streaming_train_test_split(0.1),
        lambda: shuffled.map(dict).streaming_train_test_split(0.1, seed=1),
        lambda: pack(shuffled, 64).streaming_train_test_split(0.1, **by_id),
        lambda: pack(mixed, 64).train_test_split(0.1),
    ):
        with pytest.raises(ValueError, match=r"would leak .* holdout="):
            leak()
    for parts in (
        shuffled.train_test_split(0.1),
        mixed.streaming_train_test_split(0.1, **by_id),
        read_corpus(folder, shuffle=False).streaming_train_test_split(0.1),
    ):
        train, test = ({row["id"] for _ in range(2) for row in part.take_all()} for part in parts)
        assert test and not train & test
