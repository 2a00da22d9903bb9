"""Shuffle, mixture and remix, on real files but with no cluster."""

import hashlib
import io
import json
import math
import random
import shutil
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from itertools import pairwise

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.fs as pafs
import pyarrow.parquet as pq
import pytest

from ray_equal_split._common.chance import permutation
from ray_equal_split.corpus.advice import layout_warnings
from ray_equal_split.corpus.chunk.making import make_chunk
from ray_equal_split.corpus.options import CorpusOptions
from ray_equal_split.corpus.order.line import Line
from ray_equal_split.corpus.order.mixture import Era, PassSize
from tests.corpus.files import chunks_of, corpus_of, ids_of, rows_of, sequences, write_source

ROWS = {"a": 1200, "b": 400, "c": 60}  # A source's ids start at its multiple of 10,000.
WEIGHTS = {"a": 0.5, "b": 0.2, "c": 0.3}
CHUNK = 16_000


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    return {
        "a": write_source(folder / "a", 0, 6, 200),
        "b": write_source(folder / "b", 10_000, 2, 200, longest=90, kind=pa.uint16()),
        "c": write_source(folder / "c", 20_000, 1, 60, kind=pa.int64()),
    }


def source_of(row_id):
    return "abc"[row_id // 10_000]


def every_id(names="abc"):
    return [10_000 * "abc".index(name) + row for name in names for row in range(ROWS[name])]


def shares(rows):
    tokens = Counter()
    for row in rows:
        tokens[source_of(row["id"])] += len(row["input_ids"])
    return {name: tokens[name] / tokens.total() for name in ROWS}


def assert_passes_are_whole(chunks):
    """After any chunk, the rows of a source differ by at most one use."""
    used = Counter()
    for chunk in filter(None, chunks):
        used.update(chunk["id"].to_pylist())
        for name in ROWS:
            counts = [used[row] for row in every_id(name)]
            assert max(counts) - min(counts) <= 1


@pytest.mark.parametrize("count", [0, 1, 2, 3, 1000])
def test_a_permutation_is_one(count):
    assert sorted(permutation(count, 7)) == list(range(count))


def test_small_permutations_are_equally_likely():
    found = Counter(tuple(permutation(3, random.Random(i).getrandbits(64))) for i in range(3000))
    assert len(found) == 6 and min(found.values()) > 430


@pytest.mark.parametrize("seed", range(20))
def test_any_stretches_of_a_pass_hold_each_row_once(seed):
    rng = np.random.default_rng(seed)
    counts = rng.integers(1, 4, 9)
    line = Line(counts + rng.integers(0, 50, 9), counts, [None, "key"][seed % 2])
    edges = line.length * 3 + np.sort(np.r_[0, rng.integers(0, line.length, 12), line.length])
    sizes, seen = rng.integers(1, 9, 5), Counter()
    for start, stop in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True):
        for unit, piece, cut in line.slots(start, stop):
            seen.update((unit, piece, row) for row in (cut.rows(sizes) if cut else range(5)))
        edge = line.nearest_edge(start)
        assert all(cut is None for *_, cut in line.slots(edge, line.length * 4))
    assert len(seen) == seen.total() == 5 * counts.sum()


@pytest.mark.parametrize("names", ["a", "abc"])
@pytest.mark.parametrize("chunk_bytes", [3000, CHUNK, 10**9])
def test_every_row_comes_once_in_a_new_order_each_epoch(sources, names, chunk_bytes):
    options = {"sources": {name: sources[name] for name in names}, "chunk_bytes": chunk_bytes}
    corpus = corpus_of(**options)
    orders = [ids_of(corpus, 0), ids_of(corpus, 1), ids_of(corpus_of(**options, seed=1))]
    assert [sorted(order) for order in orders] == [every_id(names)] * 3
    assert len({tuple(order[:20]) for order in orders}) == 3
    last = corpus.count_chunks(1, 0) - 1
    assert chunks_of(corpus, 1, last) == chunks_of(corpus, 1)[last:]


def test_the_stream_never_changes(tmp_path):
    """Saved states point into it. Another order would need another state version."""
    lines = (json.dumps({"id": i, "text": "x" * (i * i % 90)}) + "\n" for i in range(500))
    (tmp_path / "a.jsonl").write_text("".join(lines))
    tokens = [[7] * (1 + i * i % 37) for i in range(600)]
    table = pa.table({"id": range(600), "input_ids": tokens})
    pq.write_table(table[:450], tmp_path / "b.parquet", row_group_size=30)
    pq.write_table(table[450:], tmp_path / "c.parquet")
    named = {path.stem: path for path in tmp_path.glob("*.parquet")}
    corpora = [
        corpus_of(tmp_path / "a.jsonl", chunk_bytes=5000),
        corpus_of(named, chunk_bytes=9000, seed=3),
        corpus_of(named, chunk_bytes=9000, weights=[(0, {"b": 1}), (9000, {"b": 1, "c": 2})]),
    ]
    orders = (json.dumps([ids_of(corpus, 0), ids_of(corpus, 2)]) for corpus in corpora)
    digests = [hashlib.sha256(order.encode()).hexdigest()[:12] for order in orders]
    assert digests == ["7d4a0a7f5750", "fa8bc7c01fc5", "d2f4b483eafb"]


def test_without_a_shuffle_each_source_keeps_its_order_and_they_blend(sources):
    ids = ids_of(corpus_of(sources, shuffle=False, chunk_bytes=CHUNK))
    assert sorted(ids, key=source_of) == every_id()
    assert all({"a", "b"} <= set(map(source_of, ids[i : i + 16])) for i in range(0, 1600, 16))


def test_a_run_of_rows_draws_on_files_from_all_over_a_sorted_corpus(tmp_path):
    folder = write_source(tmp_path / "topics", 0, 64, 128, group=16)
    corpus = corpus_of(folder, chunk_bytes=64_000)
    assert layout_warnings(corpus.indexes, corpus.options) == []
    files = np.array(ids_of(corpus)).reshape(-1, 256) // 128
    assert min(len(set(run)) for run in files) >= 25
    assert min(len(set(run // 16)) for run in files) == 4


def test_row_groups_that_are_too_large_are_named(sources):
    corpus = corpus_of(sources, weights=WEIGHTS, chunk_bytes=8000)
    found = "\n".join(layout_warnings(corpus.indexes, corpus.options))
    assert "source 'b' mixes poorly" in found and "raise chunk_bytes to" in found
    assert "bytes for each one that it uses" in found


def test_weights_are_shares_of_tokens_in_every_chunk_and_passes_go_on(sources):
    corpus = corpus_of(sources, weights=WEIGHTS, tokens=30_000, chunk_bytes=4 * CHUNK)
    epochs = [chunks_of(corpus, epoch) for epoch in range(4)]
    for chunks in epochs:
        rows = [row for chunk in chunks for row in chunk.to_pylist()]
        assert shares(rows) == pytest.approx(WEIGHTS, abs=0.005)
        assert sum(len(row["input_ids"]) for row in rows) == pytest.approx(30_000, abs=150)
        for chunk in chunks:
            assert shares(chunk.to_pylist()) == pytest.approx(WEIGHTS, abs=0.01)
            assert len(set(map(source_of, chunk["id"][:64].to_pylist()))) == 3
    assert_passes_are_whole(chunk for chunks in epochs for chunk in chunks)


def test_by_default_an_epoch_has_as_many_tokens_as_the_sources(sources):
    def tokens(**options):
        return sum(len(row["input_ids"]) for row in rows_of(corpus_of(sources, **options)))

    assert tokens(weights=WEIGHTS) == pytest.approx(tokens(), abs=100)


def test_a_schedule_counts_tokens_from_the_start_of_training(sources):
    late = {"a": 0, "b": 0.25, "c": 0.75}
    schedule = [(0, {"a": 1}), (30_000, {"b": 1, "c": 3})]
    corpus = corpus_of(sources, weights=schedule, tokens=20_000, chunk_bytes=CHUNK)
    assert shares(rows_of(corpus, 0))["a"] == 1
    rows = rows_of(corpus, 1)
    change = next(place for place, row in enumerate(rows) if source_of(row["id"]) != "a")
    assert sum(len(row["input_ids"]) for row in rows[:change]) == pytest.approx(10_000, abs=40)
    assert shares(rows[change:]) == pytest.approx(late, abs=0.01)


def test_a_source_without_labels_or_masks_is_scored_in_full(tmp_path):
    chats = sequences(0, 5, kind=pa.uint8())
    masked = [[-100] * len(row) for row in chats["input_ids"].to_pylist()]
    chats = chats.append_column("labels", [masked])
    chats = chats.append_column("loss_mask", [[[False] * len(row) for row in masked]])
    pq.write_table(chats, tmp_path / "chat.parquet")
    pq.write_table(sequences(40_000, 5).append_column("url", [["u"] * 5]), tmp_path / "web.parquet")
    for row in rows_of(corpus_of({path.stem: path for path in tmp_path.iterdir()})):
        is_web, length = row["id"] >= 40_000, len(row["input_ids"])
        assert row["input_ids"] == [row["id"]] * length
        assert row["labels"] == (row["input_ids"] if is_web else [-100] * length)
        assert (row["loss_mask"], row["url"]) == ([is_web] * length, "u" if is_web else None)


@pytest.mark.parametrize("seed", range(25))
def test_chains_of_remixes_repeat_and_skip_no_row_of_a_pass(sources, seed):
    rng = random.Random(seed)

    def random_corpus():
        names = rng.sample("abc", rng.randint(1, 3))
        weights = rng.choice([None, {name: rng.choice([1, 2, 9]) for name in names}])
        chosen = {name: sources[name] for name in names}
        return corpus_of(chosen, weights=weights, chunk_bytes=3 * CHUNK, shuffle=seed % 5 > 0)

    corpus, epoch, begun, chunks = random_corpus(), 0, 0, []
    for _ in range(4):
        made = chunks_of(corpus, epoch, begun)
        if not made or rng.random() < 0.3:
            chunks, epoch, begun, first = chunks + made, epoch + 1, 0, 0
        else:
            done = rng.randint(1, len(made))
            chunks, begun = chunks + made[:done], begun + done
            first = begun - 1
        saved = json.loads(json.dumps(corpus.describe(epoch, first)))
        corpus = random_corpus().resumed(saved, epoch, begun, remix=True, check=True)
        if begun:  # The chunk under way finishes as it was, also if its source was removed.
            again = next(make_chunk(corpus.recipe, next(corpus.chunks(epoch, first))), None)
            assert (again and again["id"].to_pylist()) == (
                chunks[-1] and chunks[-1]["id"].to_pylist()
            )
        if (weights := corpus.options.weights) and len(rows := rows_of(corpus, epoch + 1)) > 300:
            assert shares(rows) == pytest.approx(dict.fromkeys(ROWS, 0) | weights[0][1], abs=0.01)
    assert_passes_are_whole(chunks + chunks_of(corpus, epoch, begun) + chunks_of(corpus, epoch + 1))


def test_a_source_added_to_an_unweighted_epoch_is_read_whole_in_its_rest(sources):
    old = corpus_of({"a": sources["a"]}, chunk_bytes=CHUNK)
    before = [row for chunk in chunks_of(old)[:3] for row in chunk["id"].to_pylist()]
    new = corpus_of(sources, chunk_bytes=CHUNK).resumed(
        old.describe(0, 2), 0, 3, remix=True, check=True
    )
    assert sorted(before + ids_of(new, 0, 3)) == sorted(ids_of(new, 1)) == every_id()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seed": 1}, "seed is 1, and the saved job had 0"),
        ({"shuffle": False}, "shuffle is False"),
        ({"chunk_bytes": 5000}, "chunk_bytes is 5000, and the saved job had 16000"),
        ({"columns": ["input_ids"]}, "columns is"),
        ({"tokens": 5}, "tokens is 5, and the saved job had None.*remix=True"),
        ({"weights": dict.fromkeys("abc", 2)}, "weights are .*0.333.*saved ones .*0.5.*remix=True"),
        ({"weights": None}, "weights are None"),
    ],
)
def test_other_options_are_refused_by_name(sources, change, message):
    options = {"weights": WEIGHTS, "chunk_bytes": CHUNK}
    saved = corpus_of(sources, **options).describe(0, 2)
    for check in (True, False):
        with pytest.raises(ValueError, match=message):
            corpus_of(sources, **options | change).resumed(saved, 0, 3, remix=False, check=check)
    same = options | {"weights": {"c": 3, "b": 2, "a": 5}, "provenance": True}
    assert corpus_of(sources, **same).resumed(saved, 0, 3, remix=False, check=True)


def test_other_files_are_refused_unless_by_a_remix(tmp_path):
    a, b = (write_source(tmp_path / name, first, 3, 50) for name, first in (("a", 0), ("b", 500)))
    saved = corpus_of({"a": a, "b": b}).describe(0, 0)

    def resume(sources, begun=1, check=True, remix=False):
        return corpus_of(sources).resumed(saved, 0, begun, remix=remix, check=check)

    with pytest.raises(ValueError, match="'z' has the files of the saved source 'b'"):
        resume({"a": a, "z": b})
    assert "['z'] start a new pass" in resume({"a": a, "z": b}, remix=True).warning
    moved = b.rename(tmp_path / "moved")
    assert len(ids_of(resume({"a": a, "b": moved}))) == 300
    assert resume({"a": a}, remix=True).moves_on
    (a / "0000.parquet").rename(a / "0009.parquet")
    with pytest.raises(ValueError, match=r"source 'a' has other files: 3 files of.*remix=True"):
        resume({"a": a, "b": moved}, check=False)
    with pytest.raises(ValueError, match="between two epochs, so check_stream=False"):
        resume({"a": a, "b": moved}, begun=0)
    assert len(ids_of(resume({"a": a}, begun=0, check=False))) == 150


@pytest.mark.parametrize("weights", [None, WEIGHTS])
@pytest.mark.parametrize("begun", [0, 3])
def test_a_source_whose_files_changed_starts_anew_and_the_others_go_on(
    sources, tmp_path, weights, begun
):
    options = {"weights": weights, "chunk_bytes": CHUNK}
    old = corpus_of(sources, **options)
    fewer = shutil.copytree(sources["b"], tmp_path / "b")
    (fewer / "0001.parquet").unlink()
    new = corpus_of(sources | {"b": fewer}, **options)
    new = new.resumed(old.describe(0, max(0, begun - 1)), 0, begun, remix=True, check=True)
    assert (new.moves_on, "['b'] start a new pass" in new.warning) == (bool(begun), True)
    before = [row for chunk in chunks_of(old)[:begun] for row in chunk["id"].to_pylist()]
    after = [*chunks_of(new, 0, begun), *chunks_of(new, 1)]
    used = Counter(row for row in before if source_of(row) != "b")
    for chunk in after:
        used.update(chunk["id"].to_pylist())
        for rows in (every_id("a"), every_id("b")[:200], every_id("c")):
            assert max(used[row] for row in rows) - min(used[row] for row in rows) <= 1
    assert min(used[row] for row in every_id("a") + every_id("b")[:200]) >= 1


@pytest.mark.parametrize("seed", range(10))
def test_a_long_schedule_has_the_positions_that_fractions_give(seed):
    rng = random.Random(seed)
    sizes = {name: PassSize(*(rng.randint(10**5, 10**12) for _ in range(3))) for name in "abc"}
    starts = [0, *sorted(rng.sample(range(1, 10**12), 30))]
    given = [(start, {name: rng.random() ** 9 for name in sizes}) for start in starts]
    weights = CorpusOptions(dict.fromkeys(sizes, "x"), weights=given).weights
    era = replace(Era.first(sizes, weights, 10**12, 10**9), trained=rng.choice([0, 10**11]))

    def at(token):
        spans = [max(0, min(b, token) - max(a, era.trained)) for a, b in pairwise([*starts, token])]
        drawn = {
            name: sum(Fraction(w[name]) * span for (_, w), span in zip(weights, spans, strict=True))
            for name in sizes
        }
        return {name: int(drawn[name] * size.length / size.tokens) for name, size in sizes.items()}

    chunk, end = 0, era.trained + 10**12
    for low, high in pairwise([era.trained, *(s for s in starts if s > era.trained), end]):
        moved = {name: at(high)[name] - at(low)[name] for name in sizes}
        nbytes = sum(Fraction(moved[n] * size.nbytes, size.length) for n, size in sizes.items())
        count = max(1, math.ceil(nbytes / 10**9))
        step = rng.randrange(count)
        assert era.positions(0, chunk + step, None) == at(low + (high - low) * step // count)
        chunk += count
    assert era.end(0) == chunk


class Counting(pafs.FSSpecHandler):
    """A local file system that counts the bytes read."""

    def open_input_file(self, path):
        handler = self

        class File(io.FileIO):
            def read(self, size=-1):
                handler.reads.append(len(data := super().read(size)))
                return data

        return pa.PythonFile(File(path), "r")


@pytest.mark.parametrize(("weights", "most"), [(None, 1.0), ({"big": 0.99, "small": 0.01}, 1.5)])
def test_little_more_is_read_than_is_used(tmp_path, weights, most):
    sources = {"big": write_source(tmp_path / "big", 0, 4, 2000, group=100, longest=400)}
    if weights:
        sources["small"] = write_source(tmp_path / "small", 8000, 1, 2000, group=100, longest=400)
    counting = Counting(fsspec.filesystem("file"))
    counting.reads = []
    corpus = corpus_of(
        sources, weights=weights, chunk_bytes=500_000, filesystem=pafs.PyFileSystem(counting)
    )
    counting.reads.clear()  # The footers have been read.
    rows = sum(map(len, chunks_of(corpus)))
    files = (pq.read_metadata(path) for path in sources["big"].iterdir())
    groups = (file.row_group(number) for file in files for number in range(file.num_row_groups))
    stored = sum(group.column(leaf).total_compressed_size for group in groups for leaf in (0, 1))
    assert 0.9 < sum(counting.reads) / (rows * stored / 8000) <= most


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"weights": {"a": 1, "b": 1}}, r"no share for the sources \['c'\]"),
        ({"weights": WEIGHTS | {"d": 1}}, r"weights names \['d'\]"),
        ({"weights": WEIGHTS | {"a": -1}}, r"weights\['a'\] must be a number of 0 or more"),
        ({"weights": WEIGHTS | {"a": float("nan")}}, "must be a number"),
        ({"weights": dict.fromkeys("abc", 0)}, "a share above 0"),
        ({"weights": [0.5, 0.2, 0.3]}, "weights must be {name: share} or"),
        ({"weights": [(5, WEIGHTS)]}, "must start at token 0"),
        ({"weights": [(0, WEIGHTS), (0, WEIGHTS)]}, "and ascend"),
        ({"tokens": 5}, "under weights="),
        ({"chunk_bytes": 0}, "chunk_bytes must be at least 1"),
        ({"shuffle": "no"}, "shuffle must be True or False"),
        ({"columns": "id"}, "a list of names"),
        ({"columns": []}, "one or more columns"),
        ({"sources": {"a": []}}, "source 'a' must be a file"),
        ({"sources": 5}, "must be a file, folder"),
        ({"filesystem": "s3"}, "filesystem must be"),
    ],
)
def test_a_bad_option_is_named(sources, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        corpus_of(**{"sources": sources} | options)
