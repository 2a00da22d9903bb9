"""`Steps` never makes the host wait for the device, unless the loop reads a loss."""

import random

import pyarrow as pa
import pytest
import ray
import torch
from torch.overrides import TorchFunctionMode

from ray_equal_split import pack, streaming_split
from ray_equal_split.torch import PackedCollator, Steps, host_group

READS = {"item", "tolist", "cpu", "numpy", "__bool__", "__int__", "__float__", "__index__"}


class Bigram(torch.nn.Module):
    """A model that never waits for its device, so that any wait is ours."""

    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.zeros(1, 1, 64))

    def forward(self, input_ids, num_items_in_batch, **_):
        logits = self.table * input_ids[..., None]
        return {"loss": logits.sum() / num_items_in_batch, "logits": logits}


def steps_on(device):
    rows = {"input_ids": [[1 + n % 50] * (2 + n % 7) for n in range(60)], "task": ["a", "b"] * 30}
    (split,) = streaming_split(pack(ray.data.from_arrow(pa.table(rows)), 16), 1, global_batch=4)
    model = Bigram().to(device)
    how = {"collate_fn": PackedCollator(), "check_isolation": False, "by": "task", "epochs": 2}
    return Steps(split, model, 2, **how), model


def train(step, model):
    for batch in step:
        step.track(model(**batch)).backward()
    step._loss._own_part()  # What each rank sends, if there are several.
    assert step.tokens == sum(step.tokens_by.values()) > 0


class Waits(TorchFunctionMode):
    """Lists the calls that would make the host wait, if the meta device were a GPU."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        name, kwargs = func.__name__, kwargs or {}
        is_there = bool(args) and getattr(args[0], "is_meta", False)
        if is_there and name in READS:
            self.calls.append(name)
            return torch.ones_like(args[0], device="cpu").tolist()
        result = func(*args, **kwargs)
        is_upload = name in ("to", "tensor") and not is_there and result.is_meta
        has_host_index = is_there and name.endswith("etitem__") and isinstance(args[1], list)
        if has_host_index or (is_upload and not kwargs.get("non_blocking")):
            self.calls.append(name)
        return result


def test_no_call_waits_for_the_device_until_a_loss_is_read(cluster):
    steps, model = steps_on("meta")
    with Waits() as waits:
        for step in steps:
            train(step, model)
        assert step.number > 5 and waits.calls == []
        assert step.loss and waits.calls == ["tolist"]


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
def test_cuda_reports_no_synchronizing_call(cluster):
    steps, model = steps_on("cuda")
    train(next(steps), model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        for step in steps:
            train(step, model)
        with pytest.raises(RuntimeError, match="synchronizing"):
            _ = step.loss
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_the_tree_of_hosts_reaches_each_rank_once_through_few_connections():
    for size in [2, 32, 33, 1024, 1025, *random.Random(0).sample(range(2, 12_000), 5)]:
        levels = [list(host_group.levels_of(rank, size)) for rank in range(size)]
        groups = {group for own in levels for group in own}
        assert all(group in levels[rank] for group in groups for rank in group)
        assert sorted(rank for group in groups for rank in group[1:]) == list(range(1, size))
        assert max(sum(map(len, own)) for own in levels) <= 96
