import subprocess
import sys
from pathlib import Path

import pytest
import ray

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.fixture
def run_example(cluster, tmp_path):
    """Run a script of `examples/` on the tests' cluster, and return all that it printed."""

    def run(name, *args):
        address = ray.get_runtime_context().gcs_address
        command = [sys.executable, EXAMPLES / name, "--address", address, *args]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=280)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run
