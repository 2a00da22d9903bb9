"""A resume on a corpus seeks, and gives what the unbroken run would have."""

import shutil
import uuid
from collections import Counter

import pyarrow.compute as pc
import pytest
import ray

from ray_equal_split import StateError, pack, read_corpus
from ray_equal_split._ray import execution
from ray_equal_split.corpus.chunk import recipe
from ray_equal_split.split.coordinator import horizon
from ray_equal_split.split.resume.migrations import content_of
from tests.corpus.files import chunks_of, corpus_of, write_source
from tests.helpers import (
    coordinator_of,
    distinct,
    flat,
    ids,
    in_coordinator,
    load,
    record,
    splits_of,
)

pytestmark = [
    pytest.mark.usefixtures("cluster"),
    pytest.mark.filterwarnings("ignore:.*(mixes poorly|bytes for each one|of padding)"),
]

CHUNK = 6000
PAD = {"remainder": "pad", "padding_column": "pad"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    firsts = {"a": 0, "b": 10_000, "c": 20_000}
    return {name: write_source(folder / name, first, 2, 150, 10) for name, first in firsts.items()}


def thinned(log=None, drop=3):
    def transform(table):
        if log:
            (log / uuid.uuid4().hex).touch()
        return table.filter(pc.not_equal(pc.bit_wise_and(table["id"], 3), drop))

    return transform


def packs_of(source, max_length=128, **options):
    return pack(read_corpus(source, **{"chunk_bytes": CHUNK} | options), max_length)


def real(steps):
    return flat(row["id"] for row in flat(flat(steps)) if not row.get("pad"))


@pytest.mark.parametrize(
    ("n", "options"),
    [(2, {}), (6, {"replicas": 2, "multiple_of": 4, **PAD}), (3, {"interleave": True, **PAD})],
)
def test_a_stop_at_every_step_resumes_exactly(sources, n, options, monkeypatch):
    monkeypatch.setattr(recipe, "_BLOCK_BYTES", CHUNK // n)  # Several blocks in a chunk.
    ds = packs_of(sources["a"], transform=thinned())
    steps, states = record(splits_of(ds, n, **options), 2)
    assert len({content_of(state)["seek"]["chunk"] for state in states}) >= 4
    assert any(content_of(state)["seek"]["block"] for state in states)
    assert max(len(state["content"]) for state in states) < 1500
    resumed = splits_of(ds, n, **options)
    for step, state in enumerate(states):
        load(resumed, state)
        assert record(resumed, 2) == (steps[step:], states[step:])


def test_a_chain_of_resumes_at_other_world_sizes_gives_every_row_once(sources, monkeypatch):
    monkeypatch.setattr(recipe, "_BLOCK_BYTES", CHUNK // 4)
    seen, state = [], None
    for n in (3, 1, 8, 2, 5):
        steps, states = record(splits_of(packs_of(sources), n, state, **PAD), 2)
        stop = len(steps) // 3 if n != 5 else len(steps)
        seen, state = seen + real(steps[:stop]), states[stop]
    assert distinct([seen]) == 900


@pytest.mark.parametrize("n", [1, 16])
def test_a_late_resume_makes_only_the_chunks_that_are_left(sources, tmp_path, n):
    ds = read_corpus(list(sources.values()), chunk_bytes=CHUNK, transform=thinned(tmp_path))
    states = record(splits_of(ds, n), 64 // n)[1]
    assert len(made := list(tmp_path.iterdir())) == 14
    rest = flat(ids(split) for split in splits_of(ds, n, states[-3]))
    assert 64 < len(rest) <= 128
    assert len(list(tmp_path.iterdir())) - len(made) <= 4


def test_later_epochs_of_a_mixture_resume_too(sources):
    ds = packs_of(sources, weights={"a": 5, "b": 1, "c": 2}, tokens=5000)
    unbroken = splits_of(ds, 2)
    epochs = [record(unbroken, 4) for _ in range(3)]
    for step in (0, 2):
        resumed = splits_of(ds, 2, epochs[1][1][step])
        assert [record(resumed, 4)[0] for _ in range(2)] == [epochs[1][0][step:], epochs[2][0]]


def test_a_remix_changes_weights_and_sources_and_repeats_no_row(sources):
    def mixed(**weights):
        return packs_of({name: sources[name] for name in weights}, weights=weights, tokens=6000)

    steps, states = record(splits_of(mixed(a=1, b=1), 3, **PAD), 2)
    seen, state = real(steps[:2]), states[2]
    resumed = splits_of(mixed(b=1, c=3), 2, **PAD)
    with pytest.raises(StateError, match=r"sources are \['b', 'c'\].*\['a', 'b'\].*remix=True"):
        load(resumed, state)
    load(resumed, state, remix=True)
    more, later = record(resumed, 2)
    assert Counter(row // 10_000 for row in real(more[-3:])).keys() == {1, 2}
    old = corpus_of(
        {n: sources[n] for n in "ab"}, weights={"a": 1, "b": 1}, tokens=6000, chunk_bytes=CHUNK
    )
    begun = flat(
        chunk["id"].to_pylist() for chunk in chunks_of(old)[: content_of(state)["seek"]["begun"]]
    )
    assert set(seen) < set(begun) < set(seen + real(more))
    assert {row for row in real(more) if row < 10_000} <= set(begun)

    again = splits_of(mixed(b=1, c=3), 2, later[0], **PAD)  # Still in the removed source's chunk.
    assert record(again, 2)[0] == more
    seen += real(more) + real(record(again, 2)[0])
    uses = Counter(seen)
    assert {uses[row] for row in range(10_000, 10_300)} <= {0, 1}
    assert {uses[row] for row in range(20_000, 20_300)} == {1, 2}


@pytest.mark.parametrize(("before", "after"), [(12_000, 3000), (3000, 12_000)])
@pytest.mark.filterwarnings("error:.*repeats")
def test_a_remix_counts_its_epochs_again(sources, before, after):
    def job(tokens, state=None, **options):
        ds = read_corpus(sources, weights=dict.fromkeys("abc", 1), tokens=tokens, chunk_bytes=CHUNK)
        (split,) = splits_of(ds, 1, **options)
        if state:
            split.load_state_dict(state, remix=True)
        return ds, split

    split = job(before, epoch_rows="count")[1]
    loop = iter(split.iter_batches(batch_size=split.num_rows() // 2))
    next(loop)
    state = split.state_dict()
    rest = ids(job(after, state)[1])
    ds, remixed = job(after, state, epoch_rows="count")
    (again,) = splits_of(ds, 1, remixed.state_dict(), epoch_rows="count")
    for split in (remixed, again):
        assert (split.next_rows(), split.num_rows()) == (len(rest), state["rows"] + len(rest))
        assert ids(split) == rest
        assert split.next_rows() == len(ids(split))


def test_a_remix_with_no_change_keeps_the_count(sources):
    ds = packs_of(sources["a"])
    steps, states = record(splits_of(ds, 2, epoch_rows="count"), 2)
    splits = splits_of(ds, 2, epoch_rows="count")
    for split in splits:
        split.load_state_dict(states[3], remix=True)
    assert splits[0].state_dict() == states[3]
    assert record(splits, 2)[0] == steps[3:]


def test_a_load_that_has_failed_is_tried_again(sources, tmp_path):
    gone = shutil.copytree(sources["b"], tmp_path / "b")
    both = read_corpus({"a": sources["a"], "b": gone}, chunk_bytes=CHUNK)
    # So little of its chunk is left that the remix lets that finish.
    first = chunks_of(corpus_of({"a": sources["a"], "b": gone}, chunk_bytes=CHUNK))[0]
    state = record(splits_of(both, 1), len(first) - 3)[1][1]
    (split,) = splits_of(both, 1)
    split.load_state_dict(state)
    expected = ids(split)
    (split,) = splits_of(read_corpus({"a": sources["a"]}, chunk_bytes=CHUNK), 1)
    split.load_state_dict(state, remix=True)
    remixed = split.state_dict()
    (split,) = splits_of(read_corpus({"a": sources["a"]}, chunk_bytes=CHUNK), 1)
    gone.rename(tmp_path / "away")
    with pytest.raises(StateError, match="the removed source 'b' cannot be read"):
        split.load_state_dict(remixed)
    (tmp_path / "away").rename(gone)
    split.load_state_dict(remixed)
    assert {row for row in expected if row < 10_000} <= set(ids(split))


def test_another_corpus_is_refused_by_name_but_a_moved_one_is_not(sources, tmp_path):
    options = {"transform": thinned(), "provenance": True}
    steps, states = record(splits_of(packs_of(sources["a"], **options), 1), 8)
    for other, message in (
        (packs_of(sources["b"], **options), "source 'data' has other files"),
        (packs_of(sources["a"], seed=1, **options), "seed is 1"),
        (packs_of(sources["a"], 256, **options), "pack's max_length is 256.*had 128"),
        (packs_of(sources["a"], **options).map(lambda row: row), "no other Ray stage behind it"),
    ):
        with pytest.raises(StateError, match=message):
            splits_of(other, 1, states[2])
    (split,) = splits_of(packs_of(sources["a"], transform=thinned(drop=0)), 1, states[2])
    with pytest.raises(StateError, match=r"other rows\. Use the same transform"):
        next(iter(split.iter_rows()))
    moved = shutil.copytree(sources["a"], tmp_path / "moved")
    assert real(record(splits_of(packs_of(moved, **options), 1, states[2]), 8)[0]) == real(
        steps[2:]
    )


def test_behind_another_stage_a_resume_works_and_says_once_why_it_is_slow(sources, warned):
    def staged(source):
        return packs_of(source).map_batches(lambda table: table, batch_format="pyarrow")

    steps, states = record(splits_of(staged(sources["a"]), 2), 4)
    resumed = splits_of(staged(sources["a"]), 2, states[3])
    assert record(resumed, 4)[0] == steps[3:]
    assert warned.text.count("read_corpus(transform=)") == 1
    with pytest.raises(StateError, match="remix=True needs"):
        load(resumed, states[3], remix=True)
    with pytest.raises(StateError, match="files have another order, or other content"):
        splits_of(staged(sources["b"]), 2, states[0])


def test_a_state_from_rays_own_reader_loads_into_the_same_rows_as_a_corpus(sources):
    state = record(splits_of(ray.data.read_parquet(sources["a"]), 2), 20)[1][3]
    resumed = splits_of(read_corpus(sources["a"], shuffle=False, chunk_bytes=CHUNK), 1, state)
    steps, states = record(resumed, 20)
    assert (len(flat(flat(steps))), content_of(states[-1])["seek"]["chunk"] > 0) == (180, True)
    with pytest.raises(StateError, match="fingerprint"):
        ids(*splits_of(read_corpus(sources["a"]), 1, state))


@pytest.mark.own_process
@pytest.mark.stress
def test_a_coordinator_forgets_old_blocks_and_gives_the_same_states(sources):
    def forget_soon():
        horizon._BLOCKS_BETWEEN_LOOKS, execution._KEPT_STATS = 1, 3

    def kept(coordinator):
        (epoch,) = coordinator._feeders.by_run.values()
        return len(epoch._history._blocks), len(epoch._tracker._starts)

    ds = packs_of(sources, chunk_bytes=1500)
    ds.context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(cpu=1)
    (steps, states), splits = record(splits_of(ds, 2, **PAD), 1), splits_of(ds, 2, **PAD)
    in_coordinator(splits[0], forget_soon)
    loops = zip(
        *(split.iter_batches(batch_size=1, prefetch_batches=0) for split in splits), strict=True
    )
    for step, _ in enumerate(loops, 1):
        assert [split.progress() and split.state_dict() for split in splits] == [states[step]] * 2
        if step == len(steps) - 1:
            counts = ray.get(coordinator_of(splits[0]).__ray_call__.remote(kept))
    assert max(counts) < 0.8 * content_of(states[-1])["seek"]["begun"]
    assert "only each stage's last 3 blocks" in splits[0].stats()
