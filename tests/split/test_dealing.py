"""The dealing rule and its positions, as seeded properties. No cluster."""

import json
import random
import tracemalloc
from dataclasses import replace

import pytest

from ray_equal_split import SplitError
from ray_equal_split.split.dealing.dealer import Dealer
from ray_equal_split.split.dealing.history import History
from ray_equal_split.split.dealing.lanes import Lanes
from ray_equal_split.split.dealing.layout import Layout
from ray_equal_split.split.dealing.position import Position
from ray_equal_split.split.resume.state import State

SEEDS = range(40)  # Each seed tries many cases.


def finish(dealer):
    """All remaining deals, with each shard's padding."""
    deals = dealer.even_out()
    return deals + [deal for shard in range(dealer.layout.shards) for deal in dealer.padding(shard)]


def random_blocks(rng, total=None):
    total = rng.choice([0, 1, 5, 40, 150]) + rng.randrange(20) if total is None else total
    largest, blocks = rng.choice([1, 4, 30, 200]), []
    while total:
        blocks.append(min(total, rng.choice([0, 1, rng.randint(1, largest), largest])))
        total -= blocks[-1]
    return blocks


def random_layout(rng, total, fixed_length=True):
    layout = Layout(
        shards=rng.randint(1, 7),
        multiple_of=rng.choice([1, 1, 2, 5]),
        remainder=rng.choice(["drop", "pad"]),
        interleave=rng.random() < 0.3,
    )
    if fixed_length and total and rng.random() < 0.3:
        most = layout.share(total) * (3 if layout.remainder == "pad" else 1) // layout.multiple_of
        if most:
            return replace(layout, rows_per_split=rng.randint(1, most) * layout.multiple_of)
    return layout


class LaneHistory(History):
    def position(self, rows):
        rows = self.lanes.in_stream(rows, self.dealer.level - self.dealer.first_level)
        return self.lanes.unmerge(super().position(rows))


def deal(blocks, layout, start=None, rng=None, on_block=None):
    """Each shard's (row, is padding) in reading order, the history and the dealer."""
    history, shards = History(), [[] for _ in range(layout.shards)]
    homes = [(shard, rng.choice("abc")) for shard in range(layout.shards)] if rng else []
    lanes, dealt = Lanes(layout) if layout.interleave else None, []
    if lanes:  # As a coordinator and its splits do it.
        layout, start = lanes.merged, lanes.merge(start or Position(layout))
        homes, history = [], LaneHistory()
        history.lanes = lanes
    dealer = Dealer(layout, start, homes, rng.choice([1, 8]) if rng else 1, history)
    history.dealer = dealer

    def receive(deals, held):
        for shard, rows, padding in deals:
            assert all(any(row in kept for kept in held) for row in rows), "its block is gone"
            places = range(len(dealt), len(dealt) + len(rows))
            for lane in range(len(shards)) if lanes else ():
                picks = lanes.pick(lane, places, dealer.level - dealer.first_level)
                picked = zip(*picks, strict=True)
                shards[lane] += ((rows[place], padding or repeat) for place, repeat in picked)
            shards[shard] += ((row, padding) for row in rows if not lanes)
            dealt.extend(rows)

    for size in blocks:
        held = [*dealer.held(), range(dealer.seen, dealer.seen + size)]
        place = (rng.choice("abd"), rng.choice([0, 10, float("inf")])) if rng else ()
        receive(dealer.add(size, *place), held)
        if on_block:
            on_block(dealer, history, shards)
        if dealer.full:
            break
    held = list(dealer.held())
    receive(finish(dealer), held)
    return shards, history, dealer


def real_rows(shards, steps=None):
    return [row for shard in shards for row, padding in shard[:steps] if not padding]


def through_json(position):
    return State.from_dict(json.loads(json.dumps(State(0, position).to_dict()))).position


@pytest.mark.parametrize("seed", SEEDS)
def test_every_shard_gets_its_exact_share_and_no_row_twice(seed):
    rng = random.Random(seed)
    for _ in range(40):
        total = sum(blocks := random_blocks(rng))
        layout = random_layout(rng, total)
        shards, _, dealer = deal(blocks, layout, rng=rng)

        unit = layout.shards * layout.multiple_of
        rounds = -(-total // unit) if layout.remainder == "pad" else total // unit
        share = layout.rows_per_split or rounds * layout.multiple_of
        assert [len(shard) for shard in shards] == [share] * layout.shards
        real = real_rows(shards)
        assert len(set(real)) == len(real) == min(total, share * layout.shards)
        assert all(0 <= row < total for shard in shards for row, _ in shard)
        assert dealer.padded == share * layout.shards - len(real)
        assert dealer.dropped == dealer.seen - len(real)
        if layout.rows_per_split:
            assert sorted(real) == list(range(len(real)))
        if layout.interleave:
            for index, shard in enumerate(shards):
                assert real_rows([shard]) == list(range(index, len(real), layout.shards))


@pytest.mark.parametrize("seed", SEEDS)
def test_a_kth_row_is_released_only_when_every_shard_has_one(seed):
    def check(dealer, _, shards):
        (released,) = {len(shard) for shard in shards}
        assert released * len(shards) <= dealer.seen
        assert released * len(shards) % dealer.layout.step_rows == 0

    rng = random.Random(seed)
    for _ in range(40):
        blocks = random_blocks(rng)
        deal(blocks, random_layout(rng, sum(blocks)), rng=rng, on_block=check)


@pytest.mark.parametrize("seed", SEEDS[:10])
def test_padding_is_spread_evenly_and_repeats_no_row_twice_if_it_can(seed):
    rng = random.Random(seed)
    for _ in range(40):
        total = sum(blocks := random_blocks(rng))
        layout = replace(random_layout(rng, total, fixed_length=False), remainder="pad")
        shards, _, dealer = deal(blocks, layout, rng=rng)
        repeats = [[row for row, padding in shard if padding] for shard in shards]
        assert max(map(len, repeats)) - min(map(len, repeats)) <= 1
        if dealer.padded <= total:
            assert len({row for rows in repeats for row in rows}) == dealer.padded


def test_all_shards_start_after_one_block():
    assert [(d.shard, len(d.rows)) for d in Dealer(Layout(4)).add(103)] == [
        (shard, 25) for shard in range(4)
    ]


def test_blocks_are_cut_until_every_shard_has_a_batch():
    dealer = Dealer(Layout(4), first_batch=32)
    dealer.add(100)
    assert dealer.level < 32
    dealer.add(28)
    assert dealer.level == 32


@pytest.mark.parametrize("rows", [0, 7])
def test_a_short_stream_cannot_fill_a_fixed_length(rows):
    layout = Layout(2, rows_per_split=4, remainder="drop" if rows else "pad")
    with pytest.raises(SplitError, match=f"has {rows} rows.*rows_per_split=4"):
        deal([rows], layout)


@pytest.mark.parametrize("seed", SEEDS[:10])
def test_most_blocks_go_whole_to_a_shard_on_their_node(seed):
    rng = random.Random(seed)
    dealer = Dealer(Layout(6), homes=[(shard, "abc"[shard % 3]) for shard in range(6)])
    block_of, nodes, deals = [], [], []
    for block in range(600):
        size = rng.randint(50, 150)
        block_of += [block] * size
        nodes.append(rng.choice("abc"))
        deals += dealer.add(size, nodes[-1], slack=8 * size)
    deals += finish(dealer)

    fetches = {(d.shard, block_of[d.rows[0]]) for d in deals}
    assert len(fetches) <= 1.05 * len(nodes)
    local = sum(len(d.rows) for d in deals if nodes[block_of[d.rows[0]]] == "abc"[d.shard % 3])
    assert local >= 0.9 * len(block_of)


@pytest.mark.slow
def test_work_and_memory_do_not_grow_along_the_stream():
    rng, dealer = random.Random(0), Dealer(Layout(256, remainder="pad"), homes=[(0, "a")])

    def run(blocks):
        deals = sum(len(dealer.add(rng.randint(1, 999), "b")) for _ in range(blocks))
        assert deals < 4 * blocks
        return tracemalloc.get_traced_memory()[0]

    tracemalloc.start()
    try:
        assert -run(20_000) + run(40_000) < 40_000  # Under a byte for each block.
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("seed", SEEDS)
def test_a_resume_at_any_step_goes_on_exactly(seed):
    rng = random.Random(seed)
    for _ in range(6):
        blocks = random_blocks(rng)
        layout = random_layout(rng, sum(blocks))
        shards, history, _ = deal(blocks, layout)
        for step in range(len(shards[0]) + 1):
            position = through_json(history.position(step))
            assert position.stream_rows == len(real_rows(shards, step))
            rest, second, _ = deal(blocks, layout, position)
            assert rest == [shard[step:] for shard in shards]
            more = rng.randint(0, len(rest[0]))
            again, _, _ = deal(blocks, layout, through_json(second.position(more)))
            assert again == [shard[step + more :] for shard in shards]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_position_does_not_depend_on_how_far_the_dealer_has_run(seed):
    rng, early = random.Random(seed), []

    def note(_, history, shards):
        step = rng.randint(0, len(shards[0]))
        early.append((step, history.position(step)))

    for _ in range(20):
        early.clear()
        blocks = random_blocks(rng)
        _, history, _ = deal(blocks, random_layout(rng, sum(blocks)), on_block=note)
        assert early == [(step, history.position(step)) for step, _ in early]


@pytest.mark.parametrize("seed", SEEDS)
def test_resumes_with_other_shards_and_blocks_repeat_and_miss_nothing(seed):
    rng = random.Random(seed)
    for _ in range(40):
        total, interleave = sum(random_blocks(rng)), rng.random() < 0.3
        position, layout, consumed = None, None, []
        for last in (False, False, False, True):
            if layout is None or rng.random() < 0.7:
                layout = replace(random_layout(rng, total, False), interleave=interleave)
            shards, history, _ = deal(random_blocks(rng, total), layout, position)
            (length,) = {len(shard) for shard in shards}
            step = length if last else rng.choice([length, rng.randint(0, length)])
            consumed += real_rows(shards, step)
            position = through_json(history.position(step))
        assert len(set(consumed)) == len(consumed)
        missed = total - len(consumed)
        assert missed < (1 if layout.remainder == "pad" else layout.shards * layout.multiple_of)


def test_a_fixed_epoch_keeps_its_total_length_on_other_shards():
    shards, history, _ = deal([7] * 30, Layout(4, rows_per_split=30))
    rest, _, _ = deal([7] * 30, Layout(3, rows_per_split=40), history.position(9))
    assert [len(shard) for shard in rest] == [28] * 3
    assert sorted(real_rows(shards, 9) + real_rows(rest)) == list(range(120))


@pytest.mark.parametrize("remainder", ["drop", "pad"])
def test_interleaved_global_batches_are_the_same_at_every_world_size(remainder):
    def steps(world, start=None):
        size = 16 // world
        layout = Layout(world, size, remainder, interleave=True)
        shards, history, _ = deal([13, 0, 50, 1, 39], layout, start)
        at = range(0, len(shards[0]), size)
        return [sorted(row for s in shards for row in s[i : i + size]) for i in at], history

    batches, history = steps(2)
    assert steps(4)[0] == steps(8)[0] == batches
    assert steps(8, history.position(3 * 8))[0] == batches[3:]


def test_a_state_stays_small_on_a_long_stream():
    rng, history = random.Random(0), History()
    dealer = Dealer(Layout(8, multiple_of=64), history=history)
    for _ in range(50_000):
        dealer.add(rng.choice([1, 3, 1000, 10**7]))
    finish(dealer)
    for step in [*rng.sample(range(dealer.level), 200), *range(dealer.level - 9, dealer.level + 1)]:
        assert len(json.dumps(State(0, history.position(step)).to_dict())) < 4096


def test_a_history_that_forgets_gives_the_same_later_positions():
    rng = random.Random(7)
    for _ in range(200):
        blocks = random_blocks(rng, 300)
        shards, history, _ = deal(blocks, random_layout(rng, sum(blocks)))
        positions = [history.position(step) for step in range(len(shards[0]) + 1)]
        for horizon in sorted(rng.choices(range(len(positions)), k=2)):
            history.forget_before(horizon)
            assert (
                list(map(history.position, range(horizon, len(positions)))) == positions[horizon:]
            )


@pytest.mark.parametrize("seed", SEEDS)
def test_a_global_batch_has_its_rows_after_a_restore_at_every_step_on_any_world_size(seed):
    rng = random.Random(seed)
    size, total, position = rng.randint(1, 12), rng.randint(1, 90), None
    for first in range(0, total, size):
        layout = Layout(rng.randint(1, 15), 1, "pad", interleave=True, global_batch=size)
        shards, history, _ = deal(random_blocks(rng, total), layout, position)
        own = -(-size // layout.shards)
        steps, rest = divmod(total - first, size)
        assert {len(shard) for shard in shards} == {own * steps + -(-rest // layout.shards)}
        assert sorted(real_rows(shards, own)) == list(range(first, min(total, first + size)))
        assert all(sorted(shard[:own], key=lambda row: row[1]) == shard[:own] for shard in shards)
        position = through_json(history.position(own))
    assert position.stream_rows == total
