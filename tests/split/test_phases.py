"""Planned phases, live changes and remixes lose no token, and can be replayed exactly."""

import json
import random
from collections import Counter
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from ray_equal_split import (
    Source,
    SplitError,
    StateError,
    pack,
    read_corpus,
    source_rows,
    streaming_split,
)
from ray_equal_split._common.seekable import BegunChunk, Change, Consumed
from ray_equal_split.corpus.chunk.making import make_chunk
from ray_equal_split.corpus.stage import corpus_in
from ray_equal_split.split.consumer.stepping import StepReader
from ray_equal_split.split.phases import checked_phases
from tests.helpers import blocks_of, flat, streamed
from tests.split.test_stepping import rows_of

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("ignore::UserWarning")]

APART = 10**6  # The tokens of source `n` count from `n * APART`, so each has an id of its own.


def write_sources(folder, rows, longest, names="abc", seed=0):
    sources, tokens = {}, []
    for number, name in enumerate(names):
        edges = np.r_[0, np.random.default_rng([seed, number]).integers(1, longest, rows).cumsum()]
        ids = np.arange(edges[-1], dtype=np.int32) + number * APART
        table = pa.table({"input_ids": pa.ListArray.from_arrays(edges, ids)})
        pq.write_table(
            table, path := folder / f"{name}.parquet", row_group_size=max(20, rows // 40)
        )
        sources[name], tokens = path, tokens + ids.tolist()
    return sources, tokens


class Job:
    """Ranks in lockstep."""

    def __init__(self, ds, n, global_batch, state=None, remix=False, epochs=1, **options):
        options["phases"] = checked_phases(options.get("phases", {}))
        self.splits = streaming_split(ds, n, global_batch=global_batch)
        self.readers = [StepReader(split, epochs, rows_of, **options) for split in self.splits]
        for reader in self.readers if state else ():
            reader.load_state_dict(state, remix)

    def take(self, count=None):
        """The real rows of each step, sorted."""
        steps = islice(zip(*self.readers, strict=True), count)
        rows = (flat(own.item for own in step) for step in steps)
        return [
            sorted(r.get("input_ids", [r.get("id")]) for r in s if not r["repeat"]) for s in rows
        ]

    def change(self, **changes):
        for reader in self.readers:
            reader.change(changes)

    def state(self):
        first, *others = (json.dumps(reader.state_dict()) for reader in self.readers)
        assert set(others) <= {first}
        return json.loads(first)

    def close(self):
        for split in self.splits:
            split.close()


def tokens_in(steps):
    return flat(flat(steps))


@pytest.mark.parametrize("seed", range(15))
def test_every_token_is_trained_on_once_and_a_fresh_run_has_the_same_steps(tmp_path, seed):
    draw = random.Random(seed)
    packing = [{"algorithm": "concat"}, {"overlong": "split"}, {}][seed % 3]
    sources, tokens = write_sources(tmp_path, 120, 70 if packing else 24, seed=seed)
    options = {"chunk_bytes": draw.choice([3000, 12_000, 2**20]), "shuffle": seed % 5 > 0}
    if is_weighted := seed % 4 > 0:
        sources = {name: Source(path, max_passes=1) for name, path in sources.items()}
        options |= {"weights": {"a": 1, "b": 2, "c": 1}, "tokens": 10**6}
    ds = pack(read_corpus(sources, **options), 32, window=draw.choice([16, 10_000]), **packing)

    def some_changes():
        changes = {"global_batch": draw.randint(2, 9), "max_length": draw.choice([24, 40, 64])}
        if is_weighted:
            changes["weights"] = {name: draw.choice([1, 2, 7]) for name in "abc"}
        return dict(draw.sample(sorted(changes.items()), draw.randint(1, 2)))

    planned = {draw.randrange(20): some_changes() for _ in range(3)}
    job, steps = Job(ds, draw.randint(1, 3), 4, phases=planned), []
    for _ in range(6):
        steps += job.take(draw.choice([0, 1, 2, 5]))
        if draw.random() < 0.6:
            job.change(**some_changes())
        if draw.random() < 0.4:
            state = job.state()
            job.close()
            job = Job(ds, draw.randint(1, 3), 4, state, phases=planned)
    length = len(job.readers[0]) if seed % 2 else None
    steps += job.take()
    assert sorted(tokens_in(steps)) == tokens and length in (None, len(steps))
    phases = json.loads(json.dumps(job.readers[0].schedule.from_step(0)))
    fresh = Job(ds, draw.randint(1, 4), 4, phases=phases)
    assert seed % 3 or len(fresh.readers[0]) == len(steps)
    assert fresh.take() == steps


@pytest.mark.parametrize("make", [blocks_of, streamed])
def test_any_dataset_follows_a_batch_ramp_from_exactly_its_step(make):
    phases = {"2": {"global_batch": 5}, 4: {"global_batch": 1}, 7: {"global_batch": 20}}
    job = Job(make([7, 1, 12]), 3, 2, epochs=2, phases=phases)
    assert len(job.readers[0]) == 9
    steps = job.take()
    assert list(map(len, steps)) == [2, 2, 5, 5, 1, 1, 1, 3, 20]
    assert tokens_in(steps) == [*range(20)] * 2


def test_new_weights_and_a_new_length_hold_from_exactly_their_step(tmp_path):
    sources, _ = write_sources(tmp_path, 3000, 40, "ab")
    corpus = read_corpus(sources, weights={"a": 1, "b": 0}, tokens=10**7, chunk_bytes=20_000)
    phases = {3: {"weights": {"a": 0, "b": 1}}, 5: {"max_length": 64}}
    steps = Job(pack(corpus, 16, algorithm="concat"), 2, 2, phases=phases).take(7)
    assert [{token // APART for token in flat(step)} for step in steps] == [{0}] * 3 + [{1}] * 4
    assert [len(flat(step)) for step in steps] == [32] * 5 + [128] * 2


def test_max_steps_reads_as_many_epochs_as_it_takes(tmp_path):
    job = Job(streamed([5]), 2, 2, epochs=None, max_steps=7)
    assert len(job.readers[0]) == 7 and len(job.take(4)) == 4
    assert len(Job(streamed([5]), 1, 2, job.state(), epochs=None, max_steps=7).take()) == 3
    for epochs, steps in ((1, 3), (9, 7)):
        job = Job(streamed([5]), 1, 2, epochs=epochs, max_steps=7)
        assert len(job.readers[0]) == len(job.take()) == steps
    source = Source(write_sources(tmp_path, 5, 9, "a")[0]["a"], max_passes=1)
    with pytest.raises(SplitError, match="ended after 3 steps, before max_steps=7"):
        Job(read_corpus({"a": source}, weights={"a": 1}), 1, 2, epochs=None, max_steps=7).take()


@pytest.mark.parametrize(
    ("phase", "message"),
    [
        ({"weights": {"a": 1, "z": 1}}, r"step 90,000.*weights names \['z'\]"),
        ({"weights": {"a": 1}}, r"no share for the sources \['b'\]"),
        ({"weights": {"a": -1, "b": 2}}, "a number of 0 or more"),
        ({"max_length": 2}, "align=4 exceeds max_length=2"),
        ({"max_length": 4}, "exceeds max_length=4; pass overlong="),
        ({"global_batch": 6}, r"balance=4.*divides every global_batch"),
        ({"global_batch": 0}, "global_batch must be at least 1"),
        ({"batch": 8}, "unknown options"),
    ],
)
def test_a_mistake_in_a_phase_is_refused_at_once(tmp_path, phase, message):
    ds = pack(read_corpus(write_sources(tmp_path, 9, 9, "ab")[0]), 16, align=4, balance=4)
    with pytest.raises((TypeError, ValueError), match=message):
        Job(ds, 1, 4, phases={90_000: phase})


def test_only_a_corpus_takes_weights_and_only_packs_a_length(tmp_path):
    with pytest.raises(StateError, match="can only change in a Dataset from read_corpus"):
        Job(blocks_of([4]), 1, 2).change(max_length=8)
    with pytest.raises(StateError, match=r"max_length needs a corpus that pack\(\) follows"):
        Job(read_corpus(write_sources(tmp_path, 9, 9)[0]), 1, 2).change(max_length=8)


def test_the_future_may_be_edited_and_the_past_may_not():
    def job(state=None, **phases):
        phases = {step[1:]: {"global_batch": size} for step, size in phases.items()}
        return Job(blocks_of([40]), 1, 2, state, phases=phases)

    first = job(_1=3, _2=4, _9=5)
    first.take(2), first.change(global_batch=6), first.take(1)
    state = first.state()
    for past in ({"_1": 3, "_2": 4}, {"_2": 6}, {}):
        assert list(map(len, job(state, _4=1, **past).take(2))) == [6, 1]
    with pytest.raises(StateError, match=r"global_batch=7 at step 1, but .* set global_batch=3"):
        job(state, _1=7)
    with pytest.raises(StateError, match="changed no global_batch"):
        job(state, _0=7)
    (split,) = streaming_split(blocks_of([40]), 1, global_batch=2)
    with pytest.raises(StateError, match="holds phases, which have changed global_batch"):
        split.load_state_dict(state)
    split.load_state_dict(state, remix=True)
    assert next(iter(split.iter_batches()))["id"].tolist() == [11, 12]


def test_a_replica_that_is_several_phases_late_gets_the_same_steps(tmp_path):
    ds = pack(read_corpus(write_sources(tmp_path, 40, 40)[0]), 32, algorithm="concat")
    phases = checked_phases({1: {"max_length": 48}, 2: {"global_batch": 3}, 3: {"max_length": 20}})
    splits = streaming_split(ds, 2, replicas=2, global_batch=2)
    first, second = (
        [*iter(StepReader(s, 1, rows_of, phases=phases).__next__, None)] for s in splits
    )
    assert first == second and len(first) > 9


def test_source_rows_follow_the_phases(tmp_path):
    sources, _ = write_sources(tmp_path, 40, 20, "ab")
    ds = pack(read_corpus(sources, provenance=True), 32)
    phases = {1: {"weights": {"a": 0, "b": 1}}, 2: {"global_batch": 3, "weights": {"a": 1, "b": 0}}}
    job = Job(ds, 2, 2, phases=phases)
    states, trained = [], []
    for _ in range(3):
        states.append(job.state())
        rows = flat(next(reader).item for reader in job.readers)
        trained.append(sorted(flat(row["source_row"] for row in rows if not row["repeat"])))
    for first, state in ((0, None), (1, states[1]), (2, states[2])):
        rows = source_rows(ds, state, steps=3 - first, global_batch=2, phases=phases).to_pylist()
        steps = ((r for r in rows if r["step"] == n and not r["repeat"]) for n in range(3 - first))
        assert [sorted(row["source_row"] for row in step) for step in steps] == trained[first:]


def test_a_remix_to_longer_packs_keeps_every_row(tmp_path):
    sources, tokens = write_sources(tmp_path, 4000, 60, "a")
    job = Job(pack(read_corpus(sources), 64), 2, 8)
    steps = job.take(15)
    job = Job(pack(read_corpus(sources), 128, align=2), 3, 4, job.state(), remix=True)
    again = Job(pack(read_corpus(sources), 128, align=2), 1, 4, job.state())
    assert sorted(tokens_in(steps + again.take())) == tokens


@pytest.mark.parametrize("chunk_bytes", [100_000, 2**27])
def test_a_budget_keeps_its_meaning(tmp_path, chunk_bytes):
    def job(state=None, tokens=204_800, a=0.5, b=0.3, **options):
        how = {"weights": {"a": a, "b": b, "c": 0.2}, "tokens": tokens, "chunk_bytes": chunk_bytes}
        packs = pack(read_corpus(sources, **how, **options), 128, algorithm="concat")
        return Job(packs, 1, 8, state, remix=True)

    sources, _ = write_sources(tmp_path, 1500, 400)
    first = job()
    steps, state = first.take(20), first.state()
    whole = len(first.take())
    assert abs(len(job(state, a=0.49, b=0.31).take()) - whole) <= 2
    doubled = steps + job(state, tokens=409_600).take()
    assert len(tokens_in(doubled)) == pytest.approx(409_600, rel=0.005)
    assert max(Counter(tokens_in(doubled)).values()) == 1
    discarding = steps + job(state, transform=lambda table: table[1:]).take()
    assert len(tokens_in(discarding)) == pytest.approx(204_800, rel=0.03)


@pytest.mark.parametrize("is_weighted", [True, False])
def test_a_hundred_changes_do_not_add_to_what_a_task_reads(tmp_path, is_weighted):
    draw, chunk_bytes = random.Random(0), 60_000
    sources, _ = write_sources(tmp_path, 8000, 60)
    options = {"weights": dict.fromkeys("abc", 1)} if is_weighted else {}
    ds = pack(read_corpus(sources, chunk_bytes=chunk_bytes, **options), 32, algorithm="concat")
    stream, chunk, seen = corpus_in(ds), 0, []
    stream = stream.of(stream, options=stream.options.changed(task_options=None))
    for _ in range(100):
        rows = 130  # About 30% of a whole chunk.
        for plan in stream.chunks(0, chunk):
            assert 4 * sum(each.span[1] - each.span[0] for each in plan.sources) < 3 * chunk_bytes
            packs = flat(b["input_ids"].to_pylist() for b in make_chunk(stream.recipe, plan))
            seen += packs[:rows]
            if len(packs) >= rows:
                break
            rows, chunk = rows - len(packs), chunk + 1
        weights = {name: draw.uniform(1, 1.2) for name in "abc"} if is_weighted else None
        saved, begun = stream.describe(0, chunk), [BegunChunk(chunk, None, None, None)]
        how = {"chunks": begun, "consumed": Consumed(0, 0, rows, [], 0), "is_phase": True}
        changed, chunk = stream.changed(Change(weights, draw.randint(30, 34))), chunk + 1
        stream = changed.resumed(saved, 0, chunk, remix=True, check=True, **how)
        assert len(json.dumps(saved)) < 20_000
    assert max(Counter(flat(seen)).values()) == 1 and chunk > 110
