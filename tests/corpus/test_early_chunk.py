"""A corpus's first chunk is made before any rank asks, and that changes no result."""

import time
import uuid

import pytest
import ray

from ray_equal_split import pack, read_corpus, streaming_split
from ray_equal_split.split.coordinator import early_chunk
from ray_equal_split.train import EqualSplitConfig
from tests.corpus.files import write_source
from tests.helpers import CPUS, coordinator_of, eventually, load, record, splits_of

pytestmark = [
    pytest.mark.usefixtures("cluster"),
    pytest.mark.filterwarnings("ignore:.*(mixes poorly|bytes for each one|of padding|truncated)"),
]


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("early_chunk") / "a", 0, 2, 150, 10)


@pytest.fixture
def begin_early(host):
    """Call it to end the endless grace that the tests' coordinators give a job."""

    def set_grace(seconds):
        ray.get(host.__ray_call__.remote(lambda _: setattr(early_chunk, "_GRACE_S", seconds)))

    yield lambda: set_grace(0.01)
    set_grace(3600)


def look(split, question):
    return ray.get(coordinator_of(split).__ray_call__.remote(question))


def expected(split):
    ray.get(coordinator_of(split).next_epoch.remote(0))
    return look(split, lambda own: own._feeders._early_chunk._expected is not None)


def wait_for_early_chunk(split):
    def is_made(own):
        begun = own._feeders._early_chunk._begun
        return bool(begun) and not own._data.running

    eventually(lambda: look(split, is_made))


def logging_to(folder, gate=None):
    """A transform that leaves a file for each call. The first waits until `gate` exists."""

    def transform(table):
        is_first = not any(folder.iterdir())
        (folder / uuid.uuid4().hex).touch()
        while gate and is_first and not gate.exists():
            time.sleep(0.02)
        return table

    folder.mkdir()
    return transform


def calls(folder):
    return len(list(folder.iterdir()))


def packs_of(source, transform=None, chunk_bytes=6000, **options):
    ds = read_corpus(source, chunk_bytes=chunk_bytes, transform=transform, **options)
    return pack(ds, 32, overlong="truncate")


def outcome(splits, warned):
    warned.clear()
    steps, states = record(splits, 2)
    progress = splits[0].progress()
    counted = [text for text in warned.messages if "truncated" in text]
    assert len(counted) == 1
    return steps, states, progress.packing, progress.source_tokens, progress.passes, counted


@pytest.mark.parametrize("chunk_bytes", [6000, 10**6])
def test_only_the_first_chunk_is_made_and_the_epoch_is_the_same(
    source, tmp_path, begin_early, warned, chunk_bytes
):
    ds = packs_of(source, logging_to(log := tmp_path / "log"), chunk_bytes)
    before = calls(log)
    usual = outcome(splits_of(ds, 2), warned)
    whole, before = calls(log) - before, calls(log)
    begin_early()
    splits = splits_of(ds, 2)
    wait_for_early_chunk(splits[0])
    early = calls(log) - before
    assert 0 < early < whole / 3 if chunk_bytes == 6000 else early == whole
    assert outcome(splits, warned) == usual
    assert calls(log) - before == whole


def test_the_rest_may_end_before_the_first_chunk(source, tmp_path, begin_early, warned):
    gate, log = tmp_path / "gate", tmp_path / "log"
    gate.touch()
    ds = packs_of(source, logging_to(log, gate))
    usual = outcome(splits_of(ds, 1), warned)
    for file in (gate, *log.iterdir()):
        file.unlink()
    begin_early()
    splits = splits_of(ds, 1)
    eventually(lambda: calls(log))

    @ray.remote(num_cpus=0)
    def open_gate(split):
        def has_rest_ended(own):
            return bool(own._feeders.latest) and own._feeders.latest.has_ended()

        eventually(lambda: look(split, has_rest_ended))
        gate.touch()

    opened = open_gate.remote(splits[0])
    assert outcome(splits, warned) == usual
    ray.get(opened)


def test_a_loaded_state_begins_its_own_chunk(source, tmp_path, begin_early):
    ds = packs_of(source, logging_to(log := tmp_path / "log"))
    steps, states = record(splits_of(ds, 2), 2)
    middle, before = len(steps) // 2, calls(log)
    record(splits_of(ds, 2, states[middle]), 2)
    needed = calls(log) - before
    begin_early()
    splits = splits_of(ds, 2)
    wait_for_early_chunk(splits[0])
    before = calls(log)
    load(splits, states[middle])
    wait_for_early_chunk(splits[0])
    assert calls(log) > before
    assert record(splits, 2) == (steps[middle:], states[middle:])
    assert calls(log) - before == needed


def test_another_epoch_gets_none_of_its_rows(source, begin_early):
    def second_epoch(splits):
        splits[0].set_epoch(1)
        return record(splits, 2)

    usual = second_epoch(splits_of(packs_of(source), 1))
    begin_early()
    splits = splits_of(packs_of(source), 1)
    wait_for_early_chunk(splits[0])
    assert second_epoch(splits) == usual


def test_a_chunk_that_failed_early_is_made_again(source, tmp_path, begin_early):
    broken = tmp_path / "broken"

    def transform(table):
        assert not broken.exists()
        return table

    ds = packs_of(source, transform)
    usual = record(splits_of(ds, 1), 2)
    broken.touch()
    begin_early()
    splits = splits_of(ds, 1)
    wait_for_early_chunk(splits[0])
    broken.unlink()
    assert record(splits, 2) == usual


def test_it_waits_for_a_free_cpu_and_ends_with_the_splits(source, begin_early):
    ds = packs_of(source)
    everything = ray.util.placement_group([{"CPU": CPUS}])
    try:
        ray.get(everything.ready())
        eventually(lambda: not ray.available_resources().get("CPU"))
        begin_early()
        (split,) = streaming_split(ds, 1)
        time.sleep(0.5)
        assert look(split, lambda own: own._feeders._early_chunk._begun is None)
    finally:
        ray.util.remove_placement_group(everything)
    wait_for_early_chunk(split)
    split.close()
    eventually(lambda: not expected(split))


def test_validation_data_is_not_begun(source):
    (held_out,) = streaming_split(packs_of(source, holdout=0.2, part="holdout"), 1)
    datasets = {"train": packs_of(source), "val": packs_of(source)}
    (shards,) = EqualSplitConfig().configure(datasets, 1, None, None)
    assert list(map(expected, (shards["train"], shards["val"], held_out))) == [True, False, False]
