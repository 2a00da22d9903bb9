import os
import shutil
import subprocess
import sys
import tracemalloc
from pathlib import Path

import numpy as np
import pytest

import ray_equal_split
from ray_equal_split import plan_packs


def textbook_ffd(lengths, max_length, max_sequences):
    packs = []
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        for pack in packs:
            fits = sum(lengths[i] for i in pack) + lengths[index] <= max_length
            if fits and len(pack) != max_sequences:
                pack.append(index)
                break
        else:
            packs.append([index])
    return packs


def problems(count):
    """Lengths with many ties or few, on both sides of the limits where the planner changes gear."""
    for seed in range(count):
        rng = np.random.default_rng(seed)
        max_length = int(rng.choice([1, 7, 64, 200, 5_000, 200_000, 10**12]))
        low, high = np.sort(rng.integers(0, max_length + 1, 2))
        kinds = rng.integers(low // rng.choice([1, 10]), high + 1, rng.choice([1, 4, 100]))
        lengths = rng.choice(kinds, rng.integers(0, 120)).tolist()
        yield lengths, max_length, [None, None, 1, 3, 5][seed % 5]


def test_ffd_is_not_best_fit():
    assert plan_packs([12, 9, 9, 2], 20).tolist() == [[0, 3], [1, 2]]


def test_ffd_is_the_textbook_algorithm():
    for lengths, max_length, max_sequences in problems(600):
        plan = plan_packs(lengths, max_length, max_sequences=max_sequences)
        assert plan.tolist() == textbook_ffd(lengths, max_length, max_sequences)


def test_tight_is_valid_and_never_worse():
    better = 0
    for lengths, max_length, max_sequences in problems(1500):
        ffd = plan_packs(lengths, max_length, max_sequences=max_sequences)
        tight = plan_packs(lengths, max_length, algorithm="tight", max_sequences=max_sequences)
        assert sorted(tight.order) == list(range(len(lengths)))
        for pack in tight.tolist():
            assert 0 < len(pack) <= (max_sequences or len(lengths))
            assert sum(lengths[i] for i in pack) <= max_length
        assert tight.num_packs <= ffd.num_packs
        better += tight.num_packs < ffd.num_packs
    assert better > 10


@pytest.mark.parametrize("max_length", [512, 4_000])
def test_tight_nears_the_bound_where_ffd_leaves_room(max_length):
    lengths = np.random.default_rng(0).integers(max_length // 8, max_length // 2, 5_000)
    bound = -(-lengths.sum() // max_length)
    tight = plan_packs(lengths, max_length, algorithm="tight").num_packs
    assert tight < bound * 1.01
    assert plan_packs(lengths, max_length).num_packs > bound * 1.02


def test_efficiency():
    plan = plan_packs([6, 6, 3], 10)
    assert (plan.num_packs, plan.efficiency) == (2, 0.75)
    assert plan_packs([], 10).num_packs == 0


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int64, np.uint64])
def test_any_integer_array_is_taken(dtype):
    lengths = np.array([12, 0, 9, 0, 9, 0, 2], dtype)[::2]
    lengths.flags.writeable = False
    assert plan_packs(lengths, np.int32(20)).tolist() == [[0, 3], [1, 2]]


@pytest.mark.parametrize("algorithm", ["ffd", "tight"])
def test_a_huge_max_length_costs_no_huge_table(algorithm):
    lengths = [6 * 10**11 + i for i in range(5)] + [3, 2]
    plan_packs(lengths, 10**12, algorithm=algorithm)
    tracemalloc.start()
    plan = plan_packs(lengths, 10**12, algorithm=algorithm)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert plan.num_packs == 5
    assert peak < 2**20


@pytest.mark.parametrize(
    ("lengths", "options", "error", "message"),
    [
        ([3, 11], {}, ValueError, r"lengths\[1\] is 11, outside 0 to max_length=10"),
        ([3, -1], {}, ValueError, r"lengths\[1\] is -1"),
        ([1.5], {}, TypeError, "integers"),
        ([[1, 2]], {}, TypeError, "flat"),
        ([1], {"algorithm": "bfd"}, ValueError, "'ffd', 'tight'"),
        ([1], {"max_sequences": 0}, ValueError, "max_sequences must be at least 1"),
    ],
)
def test_bad_input(lengths, options, error, message):
    with pytest.raises(error, match=message):
        plan_packs(lengths, 10, **options)


@pytest.mark.slow
def test_it_works_with_nowhere_to_cache(tmp_path):
    """Files stand where the cache folders would go, which stops even the superuser."""
    package = tmp_path / "ray_equal_split"
    source = Path(ray_equal_split.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    (package / "packing" / "planning" / "__pycache__").touch()
    blocked = tmp_path / "home"
    blocked.touch()
    names = ("HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR")
    script = "import ray_equal_split as r; print(r.__file__, r.plan_packs([3, 2, 1], 3).num_packs)"
    output = subprocess.check_output(
        [sys.executable, "-c", script],
        cwd=tmp_path,
        env=os.environ | dict.fromkeys(names, str(blocked)),
        text=True,
    )
    assert output.split() == [str(package / "__init__.py"), "2"]
    assert not list(tmp_path.rglob("*.nbi"))
