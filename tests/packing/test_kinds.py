"""Groups, budgets, and the other ways to pack. No cluster."""

from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pytest

from ray_equal_split import Packer, plan_packs
from ray_equal_split.packing.planning.steps import Job, estimate_windows
from release_tests.lengths import load
from tests.helpers import flat
from tests.packing.test_packer import by_id, sequences, unpack


def pieces(values, lengths):
    return [values[a:b] for a, b in pairwise(accumulate(lengths, initial=0))]


def groups(*parts):
    table = sequences(*map(sum, parts))
    return table.append_column("part_lengths", pa.array(parts, pa.list_(pa.int64())))


def packed(table, max_length, **options):
    """The packs, after a check that the estimate has counted the same."""
    packer = Packer(max_length, **options)
    packs, counts = packer.pack(table)
    found = estimate_windows(packer.window_sizes(table), packer.options, Job(world_size=2))
    assert (found.packs, found.tokens, found.sequences) == (
        len(packs),
        counts.tokens,
        counts.sequences,
    )
    return packs


@pytest.mark.parametrize("seed", range(60))
def test_groups_stay_whole_and_budgets_hold(seed):
    rng = np.random.default_rng(seed)
    parts = [rng.integers(1, 12, rng.integers(0, 4)).tolist() for _ in range(120)]
    table = groups(*parts).append_column("images", pa.array(rng.integers(0, 3, 120)))
    algorithm, align = ["ffd", "tight", "bucket"][seed % 3], int(rng.choice([1, 4]))
    options = {
        "budgets": [None, {"images": 4}][seed % 2],
        "max_sequences": rng.choice([None, 5]),
        "balance": None if algorithm == "bucket" else rng.choice([None, 4]),
    }
    packs = packed(table, 48, algorithm=algorithm, align=align, window=50, **options)
    found = {}
    for pack in packs.to_pylist():
        positions = [n + -n % align for n in pack["seq_lengths"]]
        assert (max(positions) * len(positions) if algorithm == "bucket" else sum(positions)) <= 48
        assert len(positions) <= (options["max_sequences"] or 48)
        assert not options["budgets"] or sum(pack["images"]) <= 4
        each = pieces(pieces(pack["input_ids"], pack["seq_lengths"]), pack["group_sizes"])
        found |= dict(zip(pack["id"], each, strict=True))
    assert found == {key: pieces(tokens, parts[key]) for key, tokens in by_id(table).items()}
    assert "part_lengths" not in packs.column_names


@pytest.mark.parametrize(
    ("overlong", "expected"),
    [
        ("truncate", [[0, 1], [2, 3, 4, 5], [10, 11, 12, 13]]),
        ("truncate_left", [[0, 1], [6, 7, 8, 9], [15, 16, 17, 18]]),
    ],
)
def test_an_overlong_group_is_truncated_part_by_part(overlong, expected):
    (pack,) = packed(groups([2, 8, 9]), 10, overlong=overlong).to_pylist()
    assert pieces(pack["input_ids"], pack["seq_lengths"]) == expected
    assert packed(groups([2, 8, 9], [3, 3]), 10, overlong="drop")["id"].to_pylist() == [[1]]


def test_a_row_without_parts_is_one_sequence():
    table = sequences(4, 3).append_column("part_lengths", pa.array([[1, 3], None]))
    (pack,) = packed(table, 8).to_pylist()
    assert (pack["seq_lengths"], pack["group_sizes"]) == ([1, 3, 3], [2, 1])


def first_fit(lengths, images, max_length, most):
    packs = []
    for index in np.argsort(-lengths, kind="stable").tolist():
        fitting = (
            p
            for p in packs
            if lengths[[*p, index]].sum() <= max_length and images[[*p, index]].sum() <= most
        )
        if (pack := next(fitting, None)) is None:
            packs.append(pack := [])
        pack.append(index)
    return packs


@pytest.mark.parametrize("seed", range(15))
def test_ffd_with_a_budget_is_first_fit(seed):
    rng = np.random.default_rng(seed)
    lengths, images = rng.integers(0, 30, 3 + 7 * seed), rng.integers(0, 4, 3 + 7 * seed)
    plan = plan_packs(lengths, 40, budgets={"images": (images, 3)})
    assert plan.tolist() == first_fit(lengths, images, 40, 3)


@pytest.mark.parametrize("on_short_rows", [False, True])
def test_tight_is_within_a_hundredth_of_the_bound_when_both_bind(on_short_rows):
    lengths, rng = load("alpaca-cleaned", None, 20_000), np.random.default_rng(0)
    images = rng.integers(0, 3, len(lengths)) * (lengths < 50 if on_short_rows else 1)
    most = round(images.sum() * 2048 / lengths.sum())
    bound = max(lengths.sum() / 2048, images.sum() / most)
    plan = plan_packs(lengths, 2048, algorithm="tight", budgets=[(images, most)])
    assert plan.totals(lengths).max() <= 2048 and plan.totals(images).max() <= most
    assert sorted(plan.order) == list(range(len(lengths)))
    assert plan.num_packs <= 1.01 * bound


@pytest.mark.parametrize(("most", "binds"), [(27, True), (10_000, False)])
def test_first_fit_says_what_tight_would_save_under_a_budget(most, binds, warned):
    table = sequences(*load("alpaca-cleaned", None, 3_000))
    table = table.append_column("images", [np.random.default_rng(0).integers(0, 3, len(table))])
    tight = len(Packer(2048, budgets={"images": most}, algorithm="tight")(table))
    assert not warned.text
    loose = len(Packer(2048, budgets={"images": most})(table))
    assert (f"{loose - tight} of {loose} packs would be saved" in warned.text) == binds
    assert bool(warned.text) == binds


def test_a_row_that_uses_a_budget_is_dropped_whole_or_not_at_all():
    table = sequences(20, 20, 3, 3).append_column("images", pa.array([[], ["a"], ["b"] * 9, None]))
    assert packed(table, 10, budgets={"images": 8}, overlong="drop")["id"].to_pylist() == [[3]]
    kept = packed(table.take([0, 3]), 10, budgets={"images": 8}, overlong="truncate")
    assert sorted(flat(kept["seq_lengths"].to_pylist())) == [3, 10]


@pytest.mark.parametrize("seed", range(10))
def test_concat_fills_every_pack_but_a_windows_last_and_loses_nothing(seed):
    table, align = sequences(*np.random.default_rng(seed).integers(0, 90, 50)), 1 + seed % 2 * 3
    packs = packed(table, 32, algorithm="concat", align=align)
    assert unpack(packs) == by_id(table)
    filled = [sum(n + -n % align for n in lengths) for lengths in packs["seq_lengths"].to_pylist()]
    assert set(filled[:-1]) == {32} and filled[-1] <= 32
    in_order = packed(table, 32, algorithm="concat", shuffle=False, window=7)
    assert flat(in_order["input_ids"].to_pylist()) == flat(table["input_ids"].to_pylist())


@pytest.mark.parametrize(("max_length", "more_rows"), [(2048, 1.2), (8192, 1.2), (32_768, 3)])
def test_buckets_hold_little_padding(max_length, more_rows):
    lengths = load("alpaca-cleaned", None, 10_000)
    rows = packed(sequences(*lengths), max_length, algorithm="bucket")["seq_lengths"].to_pylist()
    areas = [len(row) * max(row) for row in rows]
    assert max(areas) <= max_length and lengths.sum() / sum(areas) > 0.97
    assert len(rows) < more_rows * lengths.sum() / max_length


def test_truncate_left_keeps_the_end_and_reports_lost_labels(warned):
    table = sequences(5, 5).append_column("labels", [[[-100, 1, 1, -100, -100], [-100] * 4 + [1]]])
    packs = Packer(3, overlong="truncate_left", shuffle=False)(table)
    assert packs["input_ids"].to_pylist() == [[2, 3, 4], [7, 8, 9]]
    assert "cut all the labels of 1 of them" in warned.text


def test_padded_input_is_unpadded_or_gets_a_warning(warned):
    mask = [[1, 1, 0, 0], [0, 1, 1, 0], [0] * 4, [1] * 4]
    table = sequences(4, 4, 4, 4).append_column("attention_mask", [mask])
    table = table.append_column("labels", table["input_ids"])
    packs = packed(table, 8, unpad=True)
    assert unpack(packs, "labels") == unpack(packs) == {0: [0, 1], 1: [5, 6], 3: [12, 13, 14, 15]}
    assert len(Packer(8)(table)) == 2
    assert "3 sequences have tokens whose attention_mask is 0" in warned.text
    pair = groups([2, 2]).append_column("attention_mask", [[[1, 0, 1, 1]]])
    assert packed(pair, 8, unpad=True)["seq_lengths"].to_pylist() == [[1, 2]]


IMAGES = sequences(9, 2).append_column("images", [[1, 9]])


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (groups([5, 5]), {}, 'group of 10 tokens.*overlong="truncate" or "drop"'),
        (groups([5, 5]), {"overlong": "split"}, "would separate it"),
        (groups([1, 1]), {"algorithm": "concat"}, "would separate the sequences"),
        (groups([1, 1, 1]), {"max_sequences": 2}, "group of 3 sequences cannot be separated"),
        (groups([2, 0]), {}, "must be above 0"),
        (sequences(3).append_column("part_lengths", [[[1, 1]]]), {}, r"\[1, 1\] in a row of 3"),
        (IMAGES[1:], {"budgets": {"images": 8}, "overlong": "truncate"}, "9 in column 'images'"),
        (IMAGES, {"budgets": {"images": 9}, "overlong": "split"}, "cannot be cut.*'images'"),
        (IMAGES, {"budgets": {"frames": 9}}, "no column 'frames'"),
        (sequences(1).append_column("n", [[0.5]]), {"budgets": {"n": 1}}, "whole numbers"),
        (IMAGES, {"budgets": {"images": 0}}, r"budgets\['images'\] must be at least 1"),
        (IMAGES, {"budgets": 8}, "budgets must be"),
        (IMAGES, {"algorithm": "concat", "budgets": {"images": 9}}, "budgets does not work"),
        (IMAGES, {"algorithm": "concat", "balance": 2}, "balance does not work"),
        (IMAGES, {"algorithm": "bucket", "balance": 2}, "balance does not work"),
        (IMAGES, {"unpad": True}, "no column 'attention_mask'"),
        (
            sequences(2, 2).append_column("labels", [[[1, 1], None]]),
            {},
            "^some rows have no 'labels'(?!.*drop).*a copy of their tokens",
        ),
    ],
)
def test_bad_input(table, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Packer(8, **options)(table)
