"""A program that ends Ray while a split's thread waits for rows. Each runs as a process."""

import os
import subprocess
import sys

import pytest

BEGIN = """
import time
import pytest, ray
from local_ray import local_ray, no_cloud_probe
from ray_equal_split import SplitError, streaming_split

def stall(batch):
    time.sleep(600 if batch["id"][0] else 0)
    return batch

def waiting_loop():
    ds = ray.data.range(20, override_num_blocks=2).map_batches(stall, batch_size=None)
    (split,) = streaming_split(ds, 1)
    loop = iter(split.iter_batches(batch_size=1))
    next(loop)
    time.sleep(1)  # Its thread now asks for the second block.
    return split, loop
"""

ENDINGS = {
    "exit": """
with no_cloud_probe():
    ray.init("local", num_cpus=4, include_dashboard=False)
    split, loop = waiting_loop()
""",
    "shutdown": """
with no_cloud_probe():
    with local_ray():
        split, loop = waiting_loop()
    time.sleep(2)
    for use in (lambda: list(loop), split.schema):
        with pytest.raises(SplitError, match="ray.shutdown"):
            use()
    assert not ray.is_initialized()
""",
    "another cluster": """
with local_ray():
    split, loop = waiting_loop()
with local_ray():
    (fresh,) = streaming_split(ray.data.range(10), 1)
    assert len(list(fresh.iter_rows())) == 10
    for use in (lambda: list(loop), split.schema):
        with pytest.raises(SplitError, match="ray.shutdown"):
            use()
""",
}


@pytest.mark.parametrize(
    "ending", ["exit", pytest.param("shutdown", marks=pytest.mark.quick), "another cluster"]
)
def test_the_process_survives_and_the_split_says_what_happened(pytestconfig, ending):
    environment = {
        "PYTHONPATH": str(pytestconfig.rootpath / "examples"),
        "MALLOC_PERTURB_": "165",  # With glibc, a use of freed memory then crashes.
    }
    done = subprocess.run(
        [sys.executable, "-c", BEGIN + ENDINGS[ending] + "print('the end')"],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode == 0, done.stderr
    assert "the end" in done.stdout  # Ray can raise `SystemExit(0)` in a thread that waits.
