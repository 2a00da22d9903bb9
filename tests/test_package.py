"""What importing the package costs, and what its docstrings promise."""

import doctest
import importlib
import pkgutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
import ray

import ray_equal_split

ROOT = Path(__file__).parents[1]


@pytest.mark.parametrize(
    ("names", "absent"),
    [
        (
            "streaming_split, SplitIterator, EqualSplitConfig",
            {"torch", "numba", "ray_equal_split._ray.operators", "ray_equal_split._ray.steering"},
        ),
        ("pack, estimate, plan_packs", {"torch", "ray_equal_split.split"}),
        ("Packer, Estimate, plan_packs, __version__", {"ray", "torch"}),
        ("text; text.tokenize", {"torch"}),
        ("torch", {"numba"}),
        ("cli", {"ray", "torch"}),
    ],
)
@pytest.mark.slow
def test_each_part_imports_only_what_it_needs(names, absent):
    code = f"from ray_equal_split import {names}; import sys; print(*sys.modules)"
    assert not absent & set(
        subprocess.check_output([sys.executable, "-c", code], text=True).split()
    )


def test_every_public_name_resolves():
    assert all(callable(getattr(ray_equal_split, name)) for name in ray_equal_split.__all__)
    assert not hasattr(ray_equal_split, "split_evenly")


def test_the_version_is_that_of_the_installed_package():
    assert ray_equal_split.__version__ == version("ray-equal-split")


def test_docstring_examples_run(cluster):
    found = pkgutil.walk_packages(ray_equal_split.__path__, "ray_equal_split.")
    names = {"ray": ray, "streaming_split": ray_equal_split.streaming_split}
    modules = (importlib.import_module(module.name) for module in found)
    results = [doctest.testmod(module, extraglobs=names) for module in modules]
    assert sum(result.failed for result in results) == 0
    assert sum(result.attempted for result in results) > 10
