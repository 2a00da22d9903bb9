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


def test_the_mark_that_accelerate_reads(monkeypatch):
    _compat.check_accelerate_leaves_loaders()
    monkeypatch.setattr(accelerate.Accelerator, "prepare_data_loader", lambda self, loader: loader)
    with pytest.raises(RuntimeError, match=r"internals of accelerate .*_is_accelerate_prepared"):
        _compat.check_accelerate_leaves_loaders()


def test_a_caller_in_lightning_that_leads_to_no_loop():
    def sampler():
        return _compat.calling_fit_loop()

    assert (lambda: sampler())() is None
    with pytest.raises(RuntimeError, match=r"internals of lightning .*fit_loop"):
        exec("sampler()", {"__name__": "lightning.pytorch.loops.renamed", "sampler": sampler})
