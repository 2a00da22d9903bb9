import numpy as np
import pytest

from ray_equal_split.packing.options import PackOptions
from ray_equal_split.packing.planning.balance import cost, idle_share
from ray_equal_split.packing.planning.cutting import Sizes
from ray_equal_split.packing.planning.steps import Job, estimate_windows
from ray_equal_split.packing.planning.window import lay_out

LENGTHS = np.random.default_rng(0).lognormal(8.9, 1.0, 30_000).astype(np.int64).clip(1, 65_536)


def test_idle_share_by_hand():
    costs = np.array([1, 3, 3, 1, 9])
    assert idle_share(costs, 2) == pytest.approx(1 / 3)
    assert idle_share(costs, 2, step_rows=4) == 0
    assert idle_share(costs, 2, step_rows=3) == pytest.approx(1 - 3.5 / 4)


def test_windows_end_on_whole_runs_whenever_they_have_enough_sequences():
    for seed in range(500):
        rng = np.random.default_rng(seed)
        lengths = rng.integers(rng.integers(1, 20), rng.integers(20, 101), rng.integers(1, 60))
        run, algorithm = int(rng.integers(2, 12)), rng.choice(["ffd", "tight"])
        plain = lay_out(Sizes(lengths), PackOptions(100, algorithm=algorithm)).plan.num_packs
        plan = lay_out(Sizes(lengths), PackOptions(100, algorithm=algorithm, balance=run)).plan
        rounded = plain + -plain % run
        assert plan.num_packs == (rounded if rounded <= len(lengths) else plain)
        assert sorted(plan.order) == list(range(len(lengths)))
        assert all(0 < lengths[pack].sum() <= 100 for pack in plan.tolist())


def test_runs_cost_alike_and_come_in_random_order():
    plan = lay_out(Sizes(LENGTHS), PackOptions(65_536, balance=8)).plan
    runs = plan.totals(cost(LENGTHS)).reshape(-1, 8)
    assert 1 - runs.mean() / runs.max(axis=1).mean() < 0.005
    assert abs(np.corrcoef(np.arange(len(runs)), runs.mean(axis=1))[0, 1]) < 0.15
    assert np.bincount(runs.argmax(axis=1), minlength=8).max() < len(runs) / 4


def test_rounding_up_leaves_no_step_nearly_empty():
    lengths = np.full(161, 10)  # Sixteen full packs, and one sequence over.
    plan = lay_out(Sizes(lengths), PackOptions(100, balance=8)).plan
    assert plan.totals(lengths).reshape(3, 8).sum(axis=1).min() >= 300


def test_the_estimate_shows_the_idle_share_both_ways():
    plain, balanced = (
        estimate_windows(
            map(Sizes, np.split(LENGTHS, 3)), PackOptions(65_536, balance=k), Job(world_size=8)
        )
        for k in (None, 8)
    )
    assert plain.idle_share == plain.idle_share_unbalanced == balanced.idle_share_unbalanced > 0.2
    assert balanced.idle_share == balanced.idle_share_balanced == plain.idle_share_balanced < 0.02
    assert plain.packs < balanced.packs <= plain.packs * 1.005
    assert f"{plain.idle_share:.1%} without balance, {balanced.idle_share:.1%} with" in str(plain)


def test_windows_that_cannot_end_on_a_whole_run_are_reported():
    result = estimate_windows([Sizes(np.full(10, 9))] * 3, PackOptions(10, balance=4), Job())
    assert any("3 windows had too few sequences" in warning for warning in result.warnings)


def test_a_known_step_count():
    """370,825,938 tokens at 99.9% efficiency, in steps of 2 x 4 packs of 4,096."""
    lengths = np.r_[np.full(181_244, 2_046), 714]
    result = estimate_windows([Sizes(lengths)], PackOptions(4_096), Job(batch_size=2, grad_accum=4))
    assert (result.tokens, round(result.efficiency, 3)) == (370_825_938, 0.999)
    assert result.steps_per_epoch == 11_327
