"""The package works when installed as users install it. These tests need a package index."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from local_ray import no_cloud_probe

from tests.manual import ROOT, blocks, commands

SOURCES = ["wheel", "git"]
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


def runner(folder):
    def run(*command):
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


def wheel(folder):
    runner(folder)(sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT)
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with a `venv` for each source. They are installed side by side."""
    folders = {source: tmp_path_factory.mktemp(source) for source in SOURCES}

    def install(source):
        run = runner(folders[source])
        target = wheel(folders[source]) if source == "wheel" else f"git+{ROOT.as_uri()}"
        run(sys.executable, "-m", "venv", "venv")
        run("venv/bin/pip", "install", "--no-compile", target)

    with ThreadPoolExecutor() as pool:
        list(pool.map(install, SOURCES))
    yield folders
    for folder in folders.values():
        shutil.rmtree(folder / "venv")


@pytest.mark.quick
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("source", SOURCES)
def test_a_fresh_install_packs_and_splits(installed, source):
    run = runner(installed[source])
    shutil.copy(ROOT / "examples/local_ray.py", installed[source])
    assert "rows: [4, 4, 4]" in run("venv/bin/python", "-c", JOB)
    assert "--max-length" in run("venv/bin/ray-equal-split", "plan", "--help")


@pytest.mark.timeout(3600)
def test_the_tutorials_run_from_a_wheel(tmp_path):
    """With the real model, and with the first line that they advise for a small machine."""
    run = runner(tmp_path)
    run(sys.executable, "-m", "venv", "venv")
    run(
        "venv/bin/pip",
        "install",
        f"{wheel(tmp_path)}[trl]",
        f"torch=={torch.__version__.partition('+')[0]}",
    )
    for page, result in (
        ("fine-tuning", "the adapter is in"),
        ("pretraining", "trained to step 140"),
    ):
        page = ROOT / f"docs/tutorial-{page}.md"
        script = ["import ray; ray.init(num_cpus=8)", *blocks(page, "python")]
        (tmp_path / "job.py").write_text("\n".join(script))
        with no_cloud_probe():
            print(output := run("venv/bin/python", "job.py"))
        assert result in output
        for line in commands(page, "ray-equal-split"):
            assert "[[After 0 comes 1." in run(*f"venv/bin/{line}".split())
