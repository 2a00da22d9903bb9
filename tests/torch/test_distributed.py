"""Two real ranks under `torchrun`."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import ray

from ray_equal_split import streaming_split
from tests.helpers import distinct, eventually, live_actors
from tests.torch.ranks import SEQUENCES, STEPS_OF_THREE, labelled_packs, trained

ROOT = Path(__file__).parents[2]

pytestmark = [pytest.mark.job, pytest.mark.usefixtures("cluster")]


def torchrun(script, *args, ranks=2, path=(), python=sys.executable):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", f"--master-port={port}"]
    done = subprocess.run(
        [python, *launch, ROOT / script, *args],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [ROOT, *path]))},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def results(case, folder, ranks=2):
    torchrun(
        "tests/torch/ranks.py", case, ray.get_runtime_context().gcs_address, folder, ranks=ranks
    )
    return [json.loads((folder / f"{rank}.json").read_text()) for rank in range(ranks)]


def test_rank_0_may_leave_first_and_nothing_outlives_the_last(tmp_path):
    before = live_actors("Coordinator")
    first, second = results("rank_0_leaves_first", tmp_path)
    assert distinct([first["rows"][0], second["rows"][0]]) == 40
    assert list(map(len, second["rows"])) == [20, 20]
    assert "remainder must be" in first["error"] == second["error"]
    eventually(lambda: live_actors("Coordinator") <= before)


@pytest.fixture(scope="module")
def ranks(cluster, tmp_path_factory):
    return results("trainers", tmp_path_factory.mktemp("ranks"))


def test_evaluation_counts_each_row_once_and_predictions_are_in_order(ranks):
    for found in (rank["evaluate"] for rank in ranks):
        assert found["losses"] == pytest.approx([found["expected"]] * 2, abs=1e-5)
        assert found["predicted"] == list(map(len, SEQUENCES))


@pytest.mark.gpu
def test_two_trainers_have_the_weights_of_one(ranks, tmp_path):
    (split,) = streaming_split(labelled_packs(), 1, **STEPS_OF_THREE)
    expected = trained(tmp_path, split)
    assert all(rank["train"] == pytest.approx(expected, abs=1e-6) for rank in ranks)


def test_ranks_that_each_make_their_own_splits_are_refused(ranks):
    assert all("their rows overlap" in rank["split_on_each_rank"] for rank in ranks)


def test_the_stages_of_a_pipeline_get_the_same_rows_and_share_a_checkpoint(tmp_path):
    first, second, *later = results("pipeline_mesh", tmp_path, ranks=4)
    assert later == [first, second]
    assert first == {"rows": [[0, 1], [3, 4], [6, 7], [9]], "resumed": [6, 7, 9]}
    assert second == {"rows": [[2], [5], [8], []], "resumed": [8]}


def test_the_example_trains():
    address = ray.get_runtime_context().gcs_address
    output = torchrun("examples/train_torchrun.py", "--address", address)
    first, second = map(float, re.findall(r"mean loss ([\d.]+)", output))
    assert second < first
    assert len(set(re.findall(r"rank \d: (\d+) rows, (\d+) steps", output))) == 1
