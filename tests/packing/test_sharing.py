"""`share_prefix` stores a group's common beginnings once, and loses nothing by it."""

import json
from itertools import accumulate, pairwise

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray

from ray_equal_split import Packer, estimate, pack
from ray_equal_split.cli import main
from ray_equal_split.packing.planning.cutting import Groups, Sizes
from ray_equal_split.packing.planning.window import lay_out
from tests.torch.sharing import X, groups, in_order, table_of

PAIR = [([1, 2, 3, 4, 5, 6], [X, X, X, X, 5, 6]), ([1, 2, 3, 4, 5, 7, 8], [X, X, X, X, 5, 7, 8])]


def restored(packs):
    """Each sequence whole, as its ids and labels."""
    parts = []
    for row in packs.to_pylist():
        edges = pairwise(accumulate(row["seq_lengths"], initial=0))
        for (start, stop), shared in zip(edges, row["seq_shared"], strict=True):
            before = parts[-1][0][:shared] if shared else []
            assert len(before) == shared
            parts.append(
                (before + row["input_ids"][start:stop], [X] * shared + row["labels"][start:stop])
            )
    return parts


def test_a_sequence_keeps_the_token_before_its_first_scored_one():
    assert Packer(10, share_prefix=True)(table_of([PAIR]).drop_columns("id")).to_pylist() == [
        {
            "input_ids": [1, 2, 3, 4, 5, 6, 4, 5, 7, 8],
            "labels": [X, X, X, X, 5, 6, X, 5, 7, 8],
            "seq_lengths": [6, 4],
            "group_sizes": [2],
            "seq_shared": [0, 3],
        }
    ]


@pytest.mark.parametrize("seed", range(8))
def test_every_sequence_can_be_restored(seed):
    given, align = groups(60, seed), 1 + seed % 3
    table = pa.concat_tables([table_of(given)[:25], table_of(given)[25:]])
    packs, counts = Packer(120, share_prefix=True, align=align, window=40, balance=2).pack(table)
    assert restored(packs) == in_order(given, packs)
    assert max(sum(n + -n % align for n in row) for row in packs["seq_lengths"].to_pylist()) <= 120
    total = sum(len(ids) for group in given for ids, _ in group)
    assert counts.tokens + counts.shared_tokens == total > 1.3 * counts.tokens
    assert counts.lost_tokens == 0
    positions = sum(n + -n % align for row in packs["seq_lengths"].to_pylist() for n in row)
    assert Packer(120, share_prefix=True, align=align).lengths(table).sum() == positions


@pytest.mark.parametrize("overlong", ["truncate", "truncate_left"])
@pytest.mark.parametrize("max_length", [8, 13, 20])
def test_truncation_keeps_an_end_of_each_sequence(overlong, max_length):
    given = groups(200)
    packs, counts = Packer(max_length, share_prefix=True, overlong=overlong).pack(table_of(given))
    assert max(map(len, packs["input_ids"].to_pylist())) <= max_length
    lost = 0
    for (ids, labels), whole in zip(restored(packs), in_order(given, packs), strict=True):
        kept = slice(len(ids)) if overlong == "truncate" else slice(-len(ids), None)
        assert (ids, labels) == (whole[0][kept], whole[1][kept])
        lost += len(whole[0]) - len(ids)
    assert counts.lost_tokens == lost > 0 and counts.shared_tokens


def test_masks_and_other_inputs_limit_what_is_shared(warned):
    def shared(**columns):
        table = pa.table({"input_ids": [[1, 2, 3, 4] * 2], "part_lengths": [[4, 4]], **columns})
        return Packer(8, share_prefix=True)(table)["seq_shared"].to_pylist()[0][1]

    mask = [[0, 0, 0, 1] * 2]
    assert shared(completion_mask=mask) == 2 and not warned.text
    assert shared(completion_mask=mask, token_type_ids=[[0, 0, 0, 0, 0, 1, 1, 1]]) == 1
    assert shared(labels=[[X] * 8]) == 3
    assert shared() == 0 and "has shared no token" in warned.text


def test_balance_counts_the_attention_to_a_shared_prefix():
    packer = Packer(10, share_prefix=True)
    sizes = packer.sizes(table_of([PAIR]))
    counts, parts, shared = sizes.groups
    apart = Sizes(sizes.lengths - 3, groups=Groups(counts, parts - shared, 0 * shared))
    assert lay_out(sizes, packer.options).costs - lay_out(apart, packer.options).costs == 2 * 3 * 4


def test_the_plan_command_says_what_sharing_saves(tmp_path, capsys):
    pq.write_table(table_of([PAIR] * 30), path := tmp_path / "pairs.parquet")
    main(["plan", str(path), "--max-length", "20"])
    assert "--share-prefix would save 23.1% of the tokens" in capsys.readouterr().out
    main(["plan", str(path), "--max-length", "20", "--share-prefix", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["packs"], report["tokens"], report["shared_tokens"]) == (15, 300, 90)
    assert report["layouts"]["ffd"]["padding"] == 0


def test_the_estimate_is_that_of_the_stage(cluster):
    ds, options = ray.data.from_arrow(table_of(groups(200))), {"share_prefix": True, "window": 64}
    packs, expected = pack(ds, 100, **options).take_all(), estimate(ds, 100, **options)
    assert (len(packs), sum(len(row["input_ids"]) for row in packs)) == (
        expected.packs,
        expected.tokens,
    )
    assert sum(sum(row["seq_shared"]) for row in packs) == expected.shared_tokens
