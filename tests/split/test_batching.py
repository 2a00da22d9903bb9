"""Batching and prefetching. No cluster."""

import itertools
import random
import threading

import pandas as pd
import pyarrow as pa
import pytest

from ray_equal_split._ray import rebatch
from ray_equal_split.split.consumer.prefetch import ahead, mapped
from ray_equal_split.split.consumer.shuffle import shuffle


def cut(rows, rng, kinds):
    edges = sorted([0, rows, *(rng.randint(0, rows) for _ in range(rng.randrange(9)))])
    return [rng.choice(kinds)({"id": range(a, b)}) for a, b in itertools.pairwise(edges)]


def ids(blocks):
    return [[int(row) for row in block["id"].to_numpy()] for block in blocks]


@pytest.mark.parametrize("kinds", [[pa.table], [pd.DataFrame], [pa.table, pd.DataFrame]])
def test_batches_depend_on_the_rows_alone(kinds):
    rng = random.Random(0)
    for _ in range(25):
        rows, size, buffer = rng.randrange(120), rng.randint(1, 20), rng.randint(1, 50)
        plain = [list(range(i, min(i + size, rows))) for i in range(0, rows, size)]
        assert ids(rebatch(cut(rows, rng, kinds), size)) == plain

        one, other = (
            ids(rebatch(shuffle(cut(rows, rng, kinds), buffer, 7), size)) for _ in range(2)
        )
        assert one == other
        assert list(map(len, one)) == list(map(len, plain))
        assert sorted(row for batch in one for row in batch) == list(range(rows))


def test_a_shuffle_draws_from_at_least_its_buffer():
    (first, *_) = ids(shuffle([pa.table({"id": range(1000)})], 200, 0))
    assert first != sorted(first)
    assert 190 < max(first) < 300


@pytest.mark.parametrize("depth", [0, 1, 5])
def test_prefetching_keeps_items_and_errors_in_order(depth):
    def items():
        yield from range(50)
        raise KeyError("late")

    seen = []
    with pytest.raises(KeyError, match="late"):
        seen.extend(ahead(mapped(lambda item: -item, items(), depth), depth))
    assert seen == [-item for item in range(50)]


def test_a_closed_prefetcher_makes_no_more_than_its_depth():
    made, ended = [], threading.Event()

    def items():
        try:
            for item in range(100):
                made.append(item)
                yield item
        finally:
            ended.set()

    iterator = ahead(items(), 3)
    assert next(iterator) == 0
    iterator.close()
    assert ended.wait(30)
    assert len(made) <= 4
