"""The pack counts and idle shares that must hold. `LENGTHS` names the folder of histograms."""

import numpy as np
import pytest
from local_ray import local_ray

from ray_equal_split import plan_packs
from release_tests.bench_balance import NAME, read_epoch
from release_tests.lengths import folder_from_environment, load

FOLDER = folder_from_environment()


@pytest.fixture(scope="module")
def cluster():
    with local_ray():
        yield


@pytest.mark.skipif(FOLDER is None, reason="needs the real lengths")
@pytest.mark.parametrize(
    ("name", "max_length", "ffd", "tight"),
    [
        ("wikipedia-512", 512, 8_138_483, 8_135_727),
        ("gsm8k", 512, 2_255, 2_212),
        ("squad-384", 512, 30_085, 29_785),
        ("squad-384", 384, 40_631, 40_631),
        ("openchat", 2_048, 4_673, 4_673),
    ],
)
def test_pack_counts(name, max_length, ffd, tight):
    lengths = load(name, FOLDER)
    assert plan_packs(lengths, max_length).num_packs == ffd
    assert plan_packs(lengths, max_length, algorithm="tight").num_packs <= tight


@pytest.mark.parametrize("max_length", [32_768, 131_072])
@pytest.mark.parametrize(("ranks", "window", "idle"), [(8, 10_000, 0.02), (64, 20_000, 0.06)])
def test_balanced_steps(cluster, max_length, ranks, window, idle):
    lengths = load(NAME, FOLDER)
    epoch = read_epoch(lengths, max_length, ranks, window, balance=ranks)
    assert epoch.idle_share <= idle
    assert sorted(epoch.ids) == list(range(len(lengths)))

    windows = np.split(lengths.clip(max=max_length), range(window, len(lengths), window))
    unbalanced = np.array([plan_packs(part, max_length).num_packs for part in windows])
    assert epoch.packs == (unbalanced + -unbalanced % ranks).sum()

    step_costs = epoch.costs.max(axis=0)
    assert 0.25 < (np.diff(step_costs) > 0).mean() < 0.75  # Neither rising nor falling.
