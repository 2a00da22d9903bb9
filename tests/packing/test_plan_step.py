"""`plan_step` gives every rank as many micro-batches, as few as fit, at nearly equal cost."""

import numpy as np
import pyarrow as pa
import pytest

from ray_equal_split import Packer, plan_packs, plan_step
from ray_equal_split.packing.planning.balance import cost


def checked(lengths, ranks, max_tokens):
    """The busiest rank's cost over the mean, once all else is found right."""
    step = plan_step(lengths, ranks, max_tokens)
    micros = [micro for rank in step for micro in rank]
    assert sorted(sample for micro in micros for sample in micro) == list(range(len(lengths)))
    assert len(step) == ranks and len({len(rank) for rank in step}) == 1
    assert max(lengths[micro].sum() for micro in micros) <= max_tokens
    assert len(step[0]) <= -(-plan_packs(lengths, max_tokens, algorithm="tight").num_packs // ranks)
    assert micros.count([]) == max(0, len(micros) - len(lengths))
    loads = [sum(cost(lengths[micro]).sum() for micro in rank) for rank in step]
    return max(loads) / max(1, np.mean(loads))


def test_any_step_is_planned():
    random = np.random.default_rng(0)
    for _ in range(400):
        least = random.choice([0, 1, 30, 51])
        checked(random.integers(least, 101, random.integers(1, 80)), random.integers(1, 12), 100)


@pytest.mark.parametrize("max_tokens", [4096, 8192, 32_768])
@pytest.mark.parametrize("seed", range(5))
def test_the_busiest_rank_is_within_a_percent_of_the_mean(seed, max_tokens):
    lengths = np.random.default_rng(seed).lognormal(7, 0.8, 512).astype(int).clip(1, 4096)
    assert checked(lengths, 16, max_tokens) < 1.01


def test_long_rollouts_give_equal_counts_where_the_packer_refuses():
    assert [len(rank) for rank in plan_step([900] * 20, 8, 1000)] == [3] * 8
    with pytest.raises(
        ValueError, match=r"20 packs, which do not divide among balance=8 .* plan_step"
    ):
        Packer(1000, balance=8)(pa.table({"input_ids": [[1] * 900] * 20}))


def test_bad_lengths_are_refused_and_none_give_no_micro_batch():
    assert plan_step([], 2, 10) == [[], []]
    for lengths in ([3, 11], [3, -1]):
        with pytest.raises(ValueError, match=r"lengths\[1\] is -?\d+, outside 0 to max_tokens=10"):
            plan_step(lengths, 2, 10)
