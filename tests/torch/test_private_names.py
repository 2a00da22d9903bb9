"""A private name of a training stack that has gone is an error that names it."""

from types import SimpleNamespace

import accelerate
import pytest
from transformers import Trainer, TrainingArguments

from ray_equal_split.torch import _compat
from ray_equal_split.torch.huggingface import SplitTrainer
from ray_equal_split.torch.trainer.base import _HOOKS
from ray_equal_split.torch.trl import SplitSFTTrainer
from tests.torch.models import tiny


@pytest.mark.parametrize("hook", _HOOKS)
def test_a_hook_of_the_trainer(hook, tmp_path, monkeypatch):
    model, args = tiny("llama"), TrainingArguments(tmp_path, use_cpu=True)
    monkeypatch.delattr(Trainer, hook)
    with pytest.raises(RuntimeError, match=f"internals of transformers .* lacks Trainer.{hook}"):
        SplitTrainer(model, args)


def test_an_attribute_of_trls_trainer():
    with pytest.raises(RuntimeError, match=r"internals of trl .*\._metrics"):
        SplitSFTTrainer._weigh_own_metrics(SimpleNamespace(), None)


def test_a_caller_is_known_by_its_function_and_not_by_its_name(monkeypatch):
    def asks():
        return _compat.is_called_by("accelerate.checkpointing:save_accelerator_state")

    names = {"__name__": "accelerate.checkpointing", "asks": asks}
    exec("def save_accelerator_state(): return asks()", names)
    assert not names["save_accelerator_state"]()
    monkeypatch.delattr(accelerate.checkpointing, "save_accelerator_state")
    with pytest.raises(RuntimeError, match=r"internals of accelerate .*save_accelerator_state"):
        asks()
