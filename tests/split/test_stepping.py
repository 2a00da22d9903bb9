"""Where a run is, against a model: random calls on real splits, with no torch."""

import json
import random
from dataclasses import dataclass, replace

import pytest

from ray_equal_split import Source, SplitError, pack, read_corpus, streaming_split
from ray_equal_split.split.consumer.stepping import StepReader
from ray_equal_split.split.place import Place
from tests.corpus.files import write_source
from tests.helpers import blocks_of, flat, streamed

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EPOCHS = 3


def rows_of(tables):
    return ((table.to_pylist(), len(table)) for table in tables)


def reader_of(split, epochs=EPOCHS):
    return StepReader(split, epochs, rows_of)


def real(rows):
    return [row["id"] for row in rows if not row["repeat"]]


@dataclass(frozen=True)
class Model:
    """A run over the rows 0 to `rows`, worked out by slicing."""

    rows: int
    global_batch: int
    number: int = 0
    epoch: int = 0
    row: int = 0
    following: int = 1
    is_open: bool = False  # Its reader has begun this epoch.

    def after_step(self):
        """The next step and the model after it, or None at the end."""
        at = self
        while at.row == at.rows and at.epoch < EPOCHS:
            at = replace(at, epoch=at.following, row=0, following=at.following + 1)
        if at.epoch >= EPOCHS:
            return None, replace(at, is_open=False)
        stop = min(at.rows, at.row + at.global_batch)
        step = at.number, at.epoch, list(range(at.row, stop))
        return step, replace(at, number=at.number + 1, row=stop, is_open=True)

    def __len__(self):
        step, later = self.after_step()
        return len(later) if step else self.number

    def named(self, epoch):
        if self.is_open:
            return replace(self, following=epoch)
        return replace(self, epoch=epoch, row=0, following=epoch + 1)


class Job:
    """Readers in lockstep. Each has a replica, which repeats all its calls some time later."""

    def __init__(self, ds, shards, global_batch, cap):
        options = {"global_batch": global_batch, "epoch_rows": cap, "replicas": 2}
        splits = streaming_split(ds, 2 * shards, **options)
        self.ranks, self.replicas = (
            [{"split": split, "reader": reader_of(split)} for split in splits[first::2]]
            for first in (0, 1)
        )
        self.owed = []

    def on_all(self, call):
        results = list(map(call, self.ranks))
        self.owed.append((call, results))
        return results

    def let_replicas_catch_up(self):
        while self.owed:
            call, results = self.owed.pop(0)
            assert list(map(call, self.replicas)) == results

    def close(self):
        self.let_replicas_catch_up()
        for rank in self.ranks + self.replicas:
            rank["split"].close()


def begin_anew(rank, keeps_the_old):
    rank["old"] = rank["reader"] if keeps_the_old else None
    rank["reader"] = reader_of(rank["split"])


@pytest.mark.parametrize("seed", range(40))
def test_random_calls_agree_with_the_model(cluster, seed):
    draw = random.Random(seed)
    sizes = [draw.randrange(9) for _ in range(3)] + [1]
    ds, cap = blocks_of(sizes), draw.choice([None, None, 7, 40])
    model = Model(min(sum(sizes), cap or 99), draw.randint(1, 6))
    job, saved = Job(ds, draw.randint(1, 4), model.global_batch, cap), []
    was_named = False
    for _ in range(30):
        call = draw.choice(["next"] * 6 + ["anew", "name", "save", "load", "replicas"])
        if call == "next":
            before, (expected, model) = model, model.after_step()
            steps = job.on_all(lambda rank: next(rank["reader"], None))
            if expected:
                assert {step[:2] for step in steps} == {expected[:2]}
                assert sorted(flat(real(step.item) for step in steps)) == expected[2]
                assert {len(step.item) for step in steps} == {-(-len(expected[2]) // len(steps))}
            else:
                assert steps == [None] * len(steps)
            was_named &= before.is_open and before.row < before.rows
        elif call == "anew":
            job.on_all(lambda rank, keeps=draw.random() < 0.5: begin_anew(rank, keeps))  # noqa: B008
            model = replace(model, number=0, is_open=False)
            model = model.named(model.following) if was_named else model
            was_named = False
        elif call == "name" and (model.is_open or not model.row):
            epoch = model.epoch + draw.choice([0, 1, 2] if not saved else [1, 2])
            if not any(state["epoch"] == epoch for state, _ in saved):  # That keeps its position.
                job.on_all(lambda rank, epoch=epoch: rank["split"].set_epoch(epoch))
                was_named, model = model.is_open, model.named(epoch)
                if not model.is_open:  # A reader that was replaced must not hold the split.
                    job.on_all(lambda rank: rank.update(old=None))
        elif call == "save" and (model.is_open or not job.ranks[0].get("old")):
            state = json.loads(json.dumps(job.ranks[0]["reader"].state_dict()))
            saved.append((state, replace(model, following=model.epoch + 1, is_open=False)))
        elif call == "load" and saved:
            state, model = draw.choice(saved)
            model = replace(model, global_batch=draw.choice([model.global_batch, 3]))
            job.close()
            job, was_named = Job(ds, draw.randint(1, 4), model.global_batch, cap), False
            is_remix = json.loads(state["content"])["layout"]["global_batch"] != model.global_batch
            job.on_all(lambda rank, s=state, r=is_remix: rank["reader"].load_state_dict(s, r))
        elif call == "replicas":
            job.let_replicas_catch_up()
        assert set(job.on_all(lambda rank: len(rank["reader"]))) == {len(model)}, call
    job.close()


def test_a_place_past_the_end_has_no_step():
    assert not Place(2, 0, 3).is_before(2)
    assert Place(0, 8, 1).after(1, 10, 4) == Place(0, 10, 1)
    assert Place(0, 12, 1).steps_left(10, 4) == 0  # The epoch has become shorter.


@pytest.mark.parametrize("kind", ["pipeline", "corpus"])
def test_a_second_reader_goes_on_in_a_running_pipeline(cluster, tmp_path, kind):
    def split():
        ds = streamed([7, 13])
        if kind == "corpus":
            ds = read_corpus(tmp_path / "a", chunk_bytes=600)
        return streaming_split(ds, 1, global_batch=2)[0]

    write_source(tmp_path / "a", 0, 1, 20)
    whole = [real(step.item) for step in reader_of(split(), 2)]
    own, found = split(), []
    for count in (1, 3, 6, 10):
        reader = reader_of(own, 2)
        assert len(reader) == 20 - len(found)
        found += [real(next(reader).item) for _ in range(count)]
    assert found == whole and next(reader, None) is None


def test_peeking_at_a_batch_costs_no_step(cluster):
    (split,) = streaming_split(blocks_of([6]), 1, global_batch=2)
    held = iter(split.iter_batches())
    next(held)
    assert len(reader := reader_of(split, 1)) == 3
    assert [real(step.item) for step in reader] == [[0, 1], [2, 3], [4, 5]]


def test_a_reader_whose_split_was_read_by_another_loop_says_so(cluster):
    (split,) = streaming_split(blocks_of([6]), 1, global_batch=2)
    next(reader := reader_of(split))
    next(iter(split.iter_batches()))
    with pytest.raises(SplitError, match="can no longer be used"):
        next(reader)


def test_a_run_without_an_end_goes_on_after_a_remix_that_skips_the_rest(cluster, tmp_path):
    def reader(transform=None):
        (split,) = streaming_split(read_corpus(source, transform=transform), 1, global_batch=4)
        return reader_of(split, None)

    source = write_source(tmp_path / "a", 0, 1, 20)
    next(first := reader())
    second = reader(lambda table: table[1:])
    second.load_state_dict(first.state_dict(), remix=True)
    assert next(second)[:2] == (1, 1)


@pytest.mark.parametrize("epoch_rows", [None, 12, 500])
def test_a_run_without_an_end_ends_cleanly_with_its_data(cluster, tmp_path, epoch_rows):
    source = Source(write_source(tmp_path / "a", 0, 1, 20), max_passes=2)
    corpus = read_corpus({"a": source}, weights={"a": 1})
    (split,) = streaming_split(pack(corpus, 64), 1, global_batch=4, epoch_rows=epoch_rows)
    steps = [step for step in reader_of(split, None)]  # noqa: C416 (`list` asks for a length)
    assert {step.epoch for step in steps} == {0, 1}
    assert not any(row["repeat"] for step in steps for row in step.item)
