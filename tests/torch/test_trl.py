"""`SplitSFTTrainer` in one process. tests/examples runs it on two, with a restart."""

import pyarrow as pa
import pytest
import ray
import torch
from byte_tokenizer import byte_tokenizer
from peft import LoraConfig
from trl import SFTConfig

from ray_equal_split import pack, streaming_split
from ray_equal_split.torch.trl import SplitSFTTrainer
from tests.torch.models import tiny
from tests.torch.sharing import groups, table_of

pytestmark = pytest.mark.usefixtures("cluster")

SEQUENCES = [[(3 + n * i) % 60 for i in range(n)] for n in (9, 2, 7, 5, 3, 10, 4, 8)]


def split(**options):
    ds = pack(ray.data.from_arrow(pa.table({"input_ids": SEQUENCES})), 10)
    return streaming_split(ds, 1, **options)[0]


def trainer_of(folder, model=None, **options):
    usual = {"per_device_train_batch_size": 1, "learning_rate": 0.01, "num_train_epochs": 2}
    args = SFTConfig(folder, use_cpu=True, bf16=False, save_steps=3, **usual | options)
    return SplitSFTTrainer(
        model or tiny("llama"),
        args,
        train_dataset=split(deterministic=True, epoch_rows="count"),
        eval_dataset=split(multiple_of=8, remainder="pad"),
        processing_class=byte_tokenizer(),
        peft_config=LoraConfig(task_type="CAUSAL_LM"),
    )


@pytest.mark.parametrize("batch_size", [1, 3])
def test_evaluation_gives_means_over_scored_tokens(tmp_path, batch_size):
    model, loss, entropy = tiny("llama"), 0, 0
    for ids in (torch.tensor([ids]) for ids in SEQUENCES):
        output = model(ids, labels=ids, num_items_in_batch=1)
        loss += output.loss.item()
        entropy += torch.distributions.Categorical(logits=output.logits[0, :-1]).entropy().sum()
    trainer = trainer_of(tmp_path, model, per_device_eval_batch_size=batch_size)
    for metrics in (trainer.evaluate(), trainer.evaluate(split())):
        assert metrics["eval_loss"] == pytest.approx(loss / 40, abs=1e-5)
    assert trainer.state.log_history[0]["eval_entropy"] == pytest.approx(entropy.item() / 40, 1e-5)


def test_lora_resumes_mid_epoch(tmp_path):
    whole, resumed = trainer_of(tmp_path), trainer_of(tmp_path / "again")
    whole.train()
    resumed.train(str(tmp_path / "checkpoint-3"))
    weights = whole.model.state_dict()
    assert any(value.any() for name, value in weights.items() if "lora_B" in name)
    torch.testing.assert_close(resumed.model.state_dict(), weights)


@pytest.mark.parametrize("option", ["packing", "assistant_only_loss"])
def test_options_that_would_do_nothing_are_refused(tmp_path, option):
    with pytest.raises(ValueError, match=f"{option} is not applied to splits"):
        trainer_of(tmp_path, **{option: True})


def test_the_tokens_of_packs_with_shared_prefixes_are_counted(tmp_path):
    ds = pack(ray.data.from_arrow(table_of(groups())), 90, share_prefix=True)
    args = SFTConfig(tmp_path, use_cpu=True, bf16=False, max_steps=1, logging_steps=1)
    how = {"train_dataset": streaming_split(ds, 1)[0], "processing_class": byte_tokenizer()}
    trainer = SplitSFTTrainer(tiny("llama"), args, **how)
    trainer.train()
    stored = sum(len(row["input_ids"]) for row in ds.iter_rows())
    assert trainer.state.log_history[0]["num_tokens"] == stored


def test_the_width_follows_pad_to_multiple_of(tmp_path):
    batch = next(iter(trainer_of(tmp_path, pad_to_multiple_of=16).get_train_dataloader()))
    assert batch["input_ids"].shape == (1, 16)


def test_no_bytecode_is_printed(tmp_path, monkeypatch):
    """Ray Train logs all that goes through `print`, also where `sys.stdout` is redirected."""
    printed = []
    monkeypatch.setattr("builtins.print", lambda *values, **_: printed.append(str(values)))
    trainer_of(tmp_path)
    assert "LOAD_" not in "".join(printed)
