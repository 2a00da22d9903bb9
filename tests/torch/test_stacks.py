"""Every training stack gives the weights of the sequences run one by one, on 1, 2 and 3 ranks."""

import pytest
import ray
import torch

from tests.torch import stacks
from tests.torch.test_distributed import torchrun

pytestmark = [pytest.mark.job, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def runs(cluster, tmp_path_factory):
    """What each rank has found, by the number of ranks."""
    found, address = {}, ray.get_runtime_context().gcs_address
    for ranks in (1, 2, 3):
        folder = tmp_path_factory.mktemp("stacks")
        torchrun("tests/torch/stacks.py", address, folder, ranks=ranks, path=[stacks.EXAMPLES])
        found[ranks] = [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]
    return found


@pytest.mark.parametrize("family", stacks.CASES)
def test_every_stack_has_the_same_weights(runs, family):
    start, expected = stacks.weights_of(stacks.model_of(family)), stacks.by_hand(family)
    errors = {
        (stack.__name__, ranks): float((rank[family, stack.__name__] - expected).norm())
        for stack in stacks.CASES[family]
        for ranks, found in runs.items()
        for rank in found
    }
    most = 1e-3 * (expected - start).norm()
    assert {case: error for case, error in errors.items() if not error < most} == {}


def test_tabular_rows_give_the_same_weights(runs):
    for found in runs.values():
        torch.testing.assert_close(found[-1]["tabular"], stacks.tabular())


def test_a_rank_that_misbehaves_within_a_step_hangs_nobody(runs):
    alone = runs[1][0]["losses"]
    for first, *_ in runs.values():
        torch.testing.assert_close(first["losses"][1:], alone[1:])
        assert abs(first["losses"][0] - alone[0]) < 0.5  # The mean over the other ranks' tokens.


def test_the_figures_of_each_task_are_those_of_one_rank(runs):
    for found in runs.values():
        torch.testing.assert_close(found[-1]["by task"], runs[1][0]["by task"], rtol=0, atol=1e-5)


def test_ranks_that_make_different_changes_all_get_an_error(runs):
    for rank in runs[2] + runs[3]:
        assert [error[:40] for error in rank["errors"]] == [
            "the ranks have not all made the same cha"
        ] * 2


@pytest.mark.parametrize("size", [2, 3])
def test_counts_are_summed_away_from_the_device_unless_a_rank_cannot_connect(runs, size):
    sums = [[size, sum(range(n, n + size))] for n in range(3)]
    assert [rank["sums"] for rank in runs[size]] == [[(sums, 0, 0), (sums, 3, 1)]] * size
