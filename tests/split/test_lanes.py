"""Each rank is sent only the blocks that hold its own rows of a step."""

import random
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest
import ray

from ray_equal_split import pack, streaming_split
from ray_equal_split._ray import Block, redeemed
from ray_equal_split.split.budget import Budget
from ray_equal_split.split.consumer.link import Link
from ray_equal_split.split.coordinator import cutouts, spans
from ray_equal_split.split.coordinator.queues import LaneQueues
from ray_equal_split.split.dealing.dealer import Dealer
from ray_equal_split.split.dealing.lanes import Lanes
from ray_equal_split.split.dealing.layout import Layout
from tests.helpers import blocks_of, coordinator_of, flat, ids, load, record

WIDTH = 70_000


def expected(total, size, shards, shard, in_turn):
    """The shard's (row, is padding), written down step by step."""
    rows = []
    for step in (range(total)[first : first + size] for first in range(0, total, size)):
        own = list(step[shard::shards] if in_turn else np.array_split(step, shards)[shard])
        rows += [(row, False) for row in own]
        rows += [((own or step)[-1], True)] * (len(own) * shards < len(step))
    return rows


@pytest.mark.parametrize("seed", range(20))
def test_splits_that_read_in_any_order_get_their_rows_and_no_other_block(seed):
    rng = random.Random(seed)
    for _ in range(40):
        size, shards, copies = rng.randint(1, 30), rng.randint(1, 9), rng.choice([1, 2])
        layout = Layout(shards, remainder="pad", interleave=True, global_batch=size)
        lanes = Lanes(layout, in_turn=rng.random() < 0.3)
        budget = Budget(rng.choice([1, 5, 999]), rng.choice([1, 20, 999]), 0)
        splits = {split: split % shards for split in range(shards * copies)}
        dealt = spans.DealtBlocks(Dealer(lanes.merged), budget, 1, are_shared=True)
        queues, found = LaneQueues(dealt, splits, budget, lanes), {split: [] for split in splits}
        sizes = [rng.choice([1, 2, rng.randint(1, 40)]) for _ in range(rng.randint(1, 20))]
        # A block's first row stands in for its reference.
        blocks = [Block(sum(sizes[:n]), rows, rows) for n, rows in enumerate(sizes)]
        while blocks or any(map(queues.has, splits)):
            if queues.has(split := rng.choice(list(splits))):
                for span in queues.take(split):
                    rows, is_padding = span.pick(lanes, splits[split])
                    assert len(rows), "it was sent a block that it does not need"
                    found[split] += zip(span.ref + rows, is_padding, strict=True)
            elif blocks:
                count = rng.randint(1, 4)
                queues.add(blocks[:count], last=count >= len(blocks))
                del blocks[:count]
        for split, shard in splits.items():
            assert found[split] == expected(sum(sizes), size, shards, shard, lanes.in_turn)
        assert queues.largest_backlog == 0


@pytest.fixture
def fetched(monkeypatch):
    """The spans that the splits of this process have fetched."""
    fetch, seen = Link.fetch, []

    def noting(link, tickets):
        seen.extend(map(redeemed, tickets))
        return fetch(link, tickets)

    monkeypatch.setattr(Link, "fetch", noting)
    return seen


def test_a_rank_fetches_one_block_for_each_step_on_any_number_of_ranks(cluster, fetched):
    for n in (4, 32):
        split = streaming_split(blocks_of([8] * (3 * n // 2)), n, global_batch=4 * n)[n - 1]
        assert ids(split) == [4 * n * step - 4 + row for step in (1, 2, 3) for row in range(4)]
        assert len(fetched) == 3
        fetched.clear()


def heavy(sizes):
    def block(first, rows):
        pixels = np.repeat(np.arange(first, first + rows, dtype=np.uint8), WIDTH)
        image = pa.FixedSizeListArray.from_arrays(pixels, WIDTH)
        return pa.table({"id": range(first, first + rows), "image": image})

    return ray.data.from_blocks([block(sum(sizes[:n]), rows) for n, rows in enumerate(sizes)])


def test_a_ranks_rows_are_not_copied(cluster):
    split = streaming_split(heavy([24]), 3, global_batch=6)[1]
    for batch in split.iter_batches(batch_size=2, batch_format="pyarrow"):
        (images,) = batch["image"].chunks
        assert len(images.values) == 24 * WIDTH  # It is a view of the whole block.


def as_if_on_several_nodes(splits):
    def change(coordinator):
        coordinator._data.budget = replace(coordinator._data.budget, has_network=True, losable=True)

    ray.get(coordinator_of(splits[0]).__ray_call__.remote(change))
    return splits


def test_heavy_rows_come_in_cutouts_through_resumes_replicas_and_a_short_step(cluster, fetched):
    ds, state, found = heavy([19, 3, 30, 9]), None, []
    for n, replicas in ((3, 1), (4, 2), (4, 1)):
        splits = as_if_on_several_nodes(streaming_split(ds, n, global_batch=11, replicas=replicas))
        if state:
            load(splits, state)
        loops = [split.iter_batches(batch_size=None) for split in splits]
        for number, step in enumerate(zip(*loops, strict=True)):
            assert all([row[-1] for row in b["image"]] == list(b["id"]) for b in step)
            if number < 2:
                found.append(flat(b["id"][~b["repeat"]].tolist() for b in step[::replicas]))
                state = splits[0].state_dict()
    assert found == [list(range(61))[first : first + 11] for first in range(0, 61, 11)]
    assert all(span.is_cutout for span in fetched if span.block_rows > 9)


def test_light_rows_are_not_cut_and_neither_is_a_block_that_one_rank_uses_whole():
    lanes = Lanes(Layout(4, remainder="pad", interleave=True, global_batch=64))
    for rows, row_bytes in ((4096, 4096), (16, 2**20)):
        span = spans.Span(None, rows, rows * row_bytes, range(rows), dealt=4096)
        assert not cutouts.cutouts_of(span, Block(None, rows, rows * row_bytes), lanes)


@pytest.mark.parametrize("balance", [4, 8, 16, 32])
def test_balanced_packs_stay_balanced_whatever_share_of_a_step_a_run_is(cluster, balance):
    lengths = np.random.default_rng(0).integers(1, 120, 3000) ** 2 // 60 + 1
    ds = ray.data.from_arrow(pa.table({"input_ids": [[1] * length for length in lengths]}))

    def spread(packs):
        """How far the ranks' attention in a step lies apart, on average."""
        steps, _ = record(
            streaming_split(packs.select_columns("seq_lengths"), 4, global_batch=16), None
        )
        work = [[sum(n**2 for row in own for n in row["seq_lengths"]) for own in s] for s in steps]
        return np.ptp(work[:-1], axis=1).mean()

    assert spread(pack(ds, 256, balance=balance)) < spread(pack(ds, 256)) / 4
