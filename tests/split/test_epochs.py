"""Each split moves through epochs by itself."""

from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from threading import Barrier

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
from ray.data import FileShuffleConfig, RandomSeedConfig

from ray_equal_split import SplitError, pack, streaming_split
from tests.helpers import SKEWED, blocks_of, distinct, eventually, flat, ids, numbered, streamed

pytestmark = pytest.mark.usefixtures("cluster")


def start(split, batch_size=10):
    """An open iteration, and its first batch's rows."""
    held = (batch["id"].tolist() for batch in split.iter_batches(batch_size=batch_size))
    return held, next(held)


def test_one_thread_reads_the_splits_one_after_another():
    rows = [ids(split) for split in streaming_split(ray.data.range(900, override_num_blocks=30), 3)]
    assert list(map(len, rows)) == [300] * 3
    assert distinct(rows) == 900


def test_a_split_reads_two_epochs_while_its_peer_holds_a_batch():
    fast, slow = streaming_split(ray.data.range(600, override_num_blocks=12).random_shuffle(), 2)
    held, first = start(slow)
    ahead = [ids(fast), ids(fast)]
    behind = [first + flat(held), ids(slow)]
    assert set(ahead[0]) != set(ahead[1])
    for pair in zip(ahead, behind, strict=True):
        assert list(map(len, pair)) == [300, 300]
        assert distinct(pair) == 600


def test_a_split_that_leaves_early_or_never_starts_delays_no_one():
    quitter, _, reader = streaming_split(ray.data.range(900, override_num_blocks=30), 3)
    for _ in range(2):
        assert len(list(islice(quitter.iter_batches(batch_size=10), 2))) == 2
        assert len(ids(reader)) == 300
    assert len(ids(quitter)) == 300
    assert quitter.summary().epoch == 2


@pytest.mark.parametrize("shuffle", ["files", "rows", "unseeded"])
def test_every_epoch_has_one_shuffle_of_its_own(shuffle, tmp_path):
    if shuffle == "files":
        for part in range(12):
            rows = pa.table({"id": range(part * 5, part * 5 + 5)})
            pq.write_table(rows, tmp_path / f"{part}.parquet")
        ds = ray.data.read_parquet(tmp_path, shuffle=FileShuffleConfig(seed=1))
    else:
        seed = RandomSeedConfig(seed=1) if shuffle == "rows" else None
        ds = ray.data.range(60, override_num_blocks=12).random_shuffle(seed=seed)

    a, b = streaming_split(ds, 2, deterministic=True)
    early = [ids(a) for _ in range(3)]
    late = [ids(b) for _ in range(3)]
    assert [distinct(pair) for pair in zip(early, late, strict=True)] == [60] * 3
    assert len({tuple(rows) for rows in early}) == 3
    if shuffle != "unseeded":
        a.set_epoch(1)
        assert ids(a) == early[1]


def test_an_epoch_is_claimed_at_the_first_next_by_any_copy():
    (split,) = streaming_split(blocks_of([5, 5]), 1)
    read = ray.remote(lambda split: (len(list(split.iter_rows())), split.summary().epoch))
    unused = iter(split.iter_batches())
    assert [ray.get(read.remote(split)) for _ in range(2)] == [(10, 0), (10, 1)]
    assert len(list(unused)) == 1
    assert split.summary().epoch == 2


def test_an_iteration_that_was_given_up_fails_rather_than_ends():
    (split,) = streaming_split(blocks_of(SKEWED), 1)
    old, _ = start(split)
    next(old)
    new, first = start(split)
    with pytest.raises(SplitError, match="has begun another"):
        next(old)
    assert first + flat(new) == list(range(1003))

    held, _ = start(split)
    split.close()
    for read in (lambda: next(held), lambda: ids(split), lambda: split.set_epoch(9)):
        with pytest.raises(SplitError, match="closed"):
            read()
    split.close()


def test_set_epoch_skips_ahead_but_repeats_no_released_epoch():
    splits = streaming_split(blocks_of(SKEWED), 2)
    for split in splits:
        split.set_epoch(5)
    assert distinct(ids(split) for split in splits) == 1002
    assert splits[0].summary().epoch == 5
    with pytest.raises(SplitError, match=r"cannot read epoch 5.*deterministic=True"):
        splits[0].set_epoch(5)
    with pytest.raises(ValueError, match="epoch must be at least 0"):
        splits[0].set_epoch(-1)


@pytest.mark.parametrize(("n", "batch_size"), [(2, 10), (1, 10), (1, 2000)])
def test_set_epoch_undoes_a_look_that_no_peer_shared(n, batch_size):
    splits = streaming_split(streamed(SKEWED), n)
    start(splits[0], batch_size)
    for split in splits:
        split.set_epoch(0)
    assert distinct(ids(split) for split in splits) == 1003 // n * n
    assert [split.summary().epoch for split in splits] == [0] * n


def test_a_rank_that_goes_back_does_not_get_its_healthy_peer_cut_off():
    looker, reader = streaming_split(
        blocks_of([100] * 400), 2, deterministic=True, max_lag_bytes=16_000
    )
    held, first = start(reader, 100)
    start(looker, 100)
    looker.set_epoch(0)
    again, own = start(looker, 100)
    assert distinct([first, own, *flat(zip(held, again, strict=True))]) == 40_000
    looker.close()
    assert len(ids(reader)) == 20_000


@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.parametrize("peer_has_begun", [False, True])
def test_a_look_costs_no_row_and_no_epoch(peer_has_begun, deterministic):
    looker, peer = streaming_split(streamed(SKEWED), 2, deterministic=deterministic)
    held, first = start(peer) if peer_has_begun else ([], [])
    next(iter(looker.iter_batches(batch_size=3)))
    assert looker.next_epoch() == 0
    assert distinct([ids(looker), first + flat(held) or ids(peer)]) == 1002
    assert looker.summary().epoch == peer.summary().epoch == 0


@pytest.mark.parametrize("order", [1, -1])
def test_ranks_do_not_train_side_by_side_in_two_epochs(order):
    splits = streaming_split(blocks_of(SKEWED), 2)
    assert len(list(islice(splits[0].iter_batches(batch_size=10), 2))) == 2
    held = [start(split)[0] for split in splits[::order]][::order]
    with pytest.raises(SplitError, match=r"left epoch 0 after 20 rows.*rows overlap"):
        flat(held[1])


def test_a_worker_that_makes_splits_for_itself_is_refused():
    @ray.remote
    def rank(number):
        return len(list(streaming_split(ray.data.range(20), 2)[number].iter_rows()))

    with pytest.raises(SplitError, match="If each rank calls streaming_split"):
        ray.get(rank.remote(0))


def test_balanced_packs_are_dealt_to_one_step_with_no_option():
    rows = pa.table({"input_ids": [[row] * (1 + row % 30) for row in range(400)]})
    packs = pack(ray.data.from_arrow(rows), 32, balance=4)
    found = (split.iter_rows() for split in streaming_split(packs, 4))
    dealt = [row["input_ids"][0] for step in zip(*found, strict=True) for row in step]
    assert dealt == [row["input_ids"][0] for row in packs.iter_rows()]
    with pytest.raises(ValueError, match="balance has no effect under equal=False"):
        streaming_split(packs, 4, equal=False)


def test_ranks_in_lockstep_may_leave_an_epoch_together():
    step = Barrier(3)

    def train(split):
        for epoch in range(20):
            for count, _ in enumerate(split.iter_batches(batch_size=64)):
                step.wait(60)
                if epoch % 2 and count == 2:
                    break
        return split.next_epoch()

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(train, streaming_split(blocks_of(SKEWED), 3))) == [20] * 3


@pytest.mark.parametrize("prefetch", [False, True])
def test_the_next_pipeline_starts_early_only_if_asked(prefetch, tmp_path):
    def note(batch):
        import uuid

        (tmp_path / uuid.uuid4().hex).touch()
        return batch

    def runs():
        return len(list(tmp_path.iterdir())) / 4

    ds = numbered(4).map_batches(note, batch_size=None)
    a, b = streaming_split(ds, 2, prefetch_next_epoch=prefetch)
    held, first = start(a, 1)
    eventually(lambda: runs() == 1 + prefetch)
    assert distinct([first, flat(held), ids(b)]) == 4
    assert runs() == 1 + prefetch
    assert distinct([ids(a), ids(b)]) == 4
    eventually(lambda: runs() == 2 + prefetch)


@pytest.mark.filterwarnings("error::UserWarning")
def test_a_loop_that_stops_on_its_last_batch_has_finished():
    (split,) = streaming_split(blocks_of([5, 3]), 1, deterministic=True)
    held = iter(split.iter_batches(batch_size=4, local_shuffle_buffer_size=4))
    next(held), next(held)
    assert split.state_dict()["rows"] == 8
    del held
    assert split.state_dict()["epoch"] == 1
    assert split.summary().rows_per_split == 8
