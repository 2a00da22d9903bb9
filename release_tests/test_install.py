"""The package works when installed as users install it. These tests need a package index."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

JOB = """
import importlib.util, pathlib, sys
from local_ray import local_ray

with local_ray():
    import ray
    import ray_equal_split
    from ray_equal_split import pack, streaming_split

    package = pathlib.Path(ray_equal_split.__file__).parent
    assert package.is_relative_to(sys.prefix) and (package / "py.typed").exists()
    assert importlib.util.find_spec("torch") is None
    ds = ray.data.from_items([{"input_ids": [1] * 4}] * 24)
    print("rows:", [len(list(split.iter_rows())) for split in streaming_split(pack(ds, 8), 3)])
"""


@pytest.mark.quick
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_a_fresh_install_packs_and_splits(source, tmp_path):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    target = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run(sys.executable, "-m", "build", "--wheel", "--outdir", tmp_path, ROOT)
        (target,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", "venv")
    run("venv/bin/pip", "install", "--no-compile", target)

    shutil.copy(ROOT / "examples/local_ray.py", tmp_path)
    assert "rows: [4, 4, 4]" in run("venv/bin/python", "-c", JOB)
    assert "--max-length" in run("venv/bin/ray-equal-split", "plan", "--help")
    shutil.rmtree(tmp_path / "venv")
