"""Accelerate's own checkpoints of a `data_loader`. tests/examples runs it on two processes."""

import pytest
import ray
import torch
from accelerate import Accelerator

from ray_equal_split import StateError, streaming_split
from ray_equal_split.torch import data_loader


@pytest.mark.parametrize("registered", [False, True])
def test_a_prepared_loader_resumes(cluster, tmp_path, registered):
    accelerator = Accelerator(cpu=True)
    (split,) = streaming_split(ray.data.range(6), 1, deterministic=True)
    loader = accelerator.prepare(data_loader(split, 2))
    if registered:
        accelerator.register_for_checkpointing(loader)
    for step, _ in enumerate(loader):
        accelerator.save_state(tmp_path / str(step))
    accelerator.load_state(tmp_path / "0")
    assert [batch["id"].tolist() for batch in loader] == [[2, 3], [4, 5]]


def test_a_loader_without_a_state_resumes_only_between_epochs(cluster, tmp_path):
    accelerator = Accelerator(cpu=True)
    loader = accelerator.prepare(data_loader(streaming_split(ray.data.range(6), 1)[0], 2))
    for step, _ in enumerate(loader):
        accelerator.save_state(tmp_path / str(step))
    accelerator.save_state(tmp_path / "end")
    with pytest.raises(StateError, match="deterministic=True"):
        accelerator.load_state(tmp_path / "0")
    accelerator.load_state(tmp_path / "end")
    assert sorted(row for batch in loader for row in batch["id"].tolist()) == list(range(6))


def test_a_state_behind_prepare_data_loader_names_what_the_loop_was_given(cluster):
    from ray.train.torch.train_loop_utils import _WrappedDataLoader

    (split,) = streaming_split(ray.data.range(6), 1, deterministic=True)
    loader = data_loader(split, 2)
    wrapped = _WrappedDataLoader(loader, torch.device("cpu"), auto_transfer=False)
    states = [loader.state_dict() for _ in wrapped]
    for done, state in enumerate(states[:-1], start=1):
        assert (state["epoch"], state["rows"]) == (0, 2 * done)
    assert (states[-1]["epoch"], states[-1]["rows"]) in ((0, 6), (1, 0))


def test_a_short_last_step_ends_accelerates_accumulation(cluster, monkeypatch):
    accelerator, model = Accelerator(cpu=True), torch.nn.Linear(1, 1)
    monkeypatch.setitem(accelerator.gradient_state.plugin_kwargs, "num_steps", 3)
    (split,) = streaming_split(ray.data.range(9), 1, global_batch=6)
    loader, ends = accelerator.prepare(data_loader(split, 2)), []
    for batch in (batch for _ in range(2) for batch in loader):
        with accelerator.accumulate(model):
            ends += batch["id"][-1:].tolist() * accelerator.sync_gradients
    assert ends == [5, 8, 5, 8]
