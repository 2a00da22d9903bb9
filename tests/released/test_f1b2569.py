"""What commit f1b2569 released. Never regenerate the JSON or the folder of files beside it.

Under `global_batch` that release promises the rows of each step, and not which rank gets which of
them. So a digest covers the real rows of each step, sorted.
"""

import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp

from ray_equal_split import streaming_split
from ray_equal_split.torch import PackedCollator, Steps
from tests.helpers import blocks_of, flat, load, record
from tests.released.test_32d2496 import dataset, order_of
from tests.released.test_fbfdd3e import digest

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

FOLDER = Path(__file__).with_name("f1b2569")
RELEASE = json.loads(FOLDER.with_suffix(".json").read_text())


def job(case, n):
    given = case["dataset"]
    ds = blocks_of(given["blocks"]) if "blocks" in given else dataset(**given)
    return streaming_split(ds, n, **case["options"])


def real_rows(step):
    return sorted(json.dumps(row) for row in flat(step) if not row["repeat"])


def two_epochs(splits):
    """The steps of the rest of this epoch, and of the next."""
    return digest([real_rows(step) for _ in range(2) for step in record(splits, None)[0]])


def steps_of(case):
    (split,) = job(case, 1)
    return Steps(split, torch.nn.Linear(1, 1), 2, epochs=2, **OWN)


OWN = {"collate_fn": PackedCollator(), "own_loss": True}


def counts_of(steps):
    return [[step.number, step.epoch, step.tokens, step.sequences] for step in steps]


@pytest.mark.parametrize("name", RELEASE["orders"])
def test_a_new_corpus_has_the_same_order(name):
    case = RELEASE["orders"][name]
    assert order_of(**case["corpus"]) == case["digest"]


@pytest.mark.parametrize("n", [2, 3])  # The states were saved on three ranks.
@pytest.mark.parametrize("name", RELEASE["states"])
def test_a_state_gives_the_same_steps(name, n, cluster):
    case = RELEASE["states"][name]
    splits = job(case, n)
    load(splits, case["state"])
    later = splits[0].state_dict()
    assert two_epochs(splits) == case["digest"]
    load(splits, later)
    assert two_epochs(splits) == case["digest"]


def test_a_distributed_checkpoint_gives_the_same_steps(cluster):
    case = RELEASE["checkpoint"]
    steps = steps_of(case)
    dcp.load({"steps": steps}, checkpoint_id=FOLDER / "checkpoint", no_dist=True)
    assert len(steps) == case["length"]
    assert counts_of(steps) == case["steps"]
