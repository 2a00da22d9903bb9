"""`SplitTrainer` in one process. tests/examples runs it on two."""

import pyarrow as pa
import pytest
import ray
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

from ray_equal_split import StateError, pack, streaming_split
from ray_equal_split.torch import PackedCollator
from ray_equal_split.torch.huggingface import SplitTrainer

pytestmark = pytest.mark.usefixtures("cluster")

ROWS = 14  # 7 batches of 2, so the fourth step of an epoch accumulates only one.


class Recorder(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.batches = []

    def forward(self, id):
        self.batches.append(id.tolist())
        return {"loss": (torch.nn.functional.dropout(self.weight * id) - 3).square().mean()}


def only_split(*, sized=True, **options):
    ds = ray.data.from_arrow(pa.table({"id": range(ROWS)}))
    return streaming_split(ds if sized else ds.map_batches(lambda batch: batch), 1, **options)[0]


def arguments(folder, **options):
    usual = {
        "num_train_epochs": 2,
        "per_device_train_batch_size": 2,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.1,
        "save_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return TrainingArguments(folder, **usual | options)


def train(split, folder, checkpoint=None, **options):
    trainer = SplitTrainer(Recorder(), arguments(folder, **options), train_dataset=split)
    trainer.train(checkpoint and str(checkpoint))
    return trainer.model


@pytest.mark.parametrize("options", [{}, {"max_steps": 8}], ids=["sized", "unsized"])
def test_a_resume_from_any_step_ends_with_the_same_weights(tmp_path, options):
    split = only_split(sized=not options, deterministic=True)
    assert (split.num_rows() is None) == bool(options)
    whole = train(split, tmp_path, **options)
    assert whole.batches == [[row, row + 1] for row in range(0, ROWS, 2)] * 2
    for step, done in enumerate([2, 4, 6, 7, 9, 11, 13], start=1):
        resumed = train(split, tmp_path / "again", tmp_path / f"checkpoint-{step}", **options)
        assert resumed.batches == whole.batches[done:]
        assert resumed.weight == whole.weight


def test_a_resume_keeps_the_global_batch(tmp_path):
    split, saved = only_split(deterministic=True), tmp_path / "checkpoint-1"
    train(split, tmp_path)
    with pytest.raises(StateError, match="global batch of 4 rows and this job has 2"):
        train(split, tmp_path, saved, gradient_accumulation_steps=1)
    other = {"gradient_accumulation_steps": 1, "per_device_train_batch_size": 4}
    resumed = train(split, tmp_path / "again", saved, **other)
    assert [row for batch in resumed.batches for row in batch] == [*range(4, ROWS), *range(ROWS)]


def test_without_determinism_only_whole_epochs_resume(tmp_path):
    whole = train(only_split(), tmp_path, dataloader_num_workers=1)
    split = only_split()
    with pytest.raises(StateError, match="deterministic=True"):
        train(split, tmp_path / "again", tmp_path / "checkpoint-1")
    assert train(split, tmp_path / "again", tmp_path / "checkpoint-4").batches == whole.batches[7:]


def test_splits_for_another_world_size_are_refused(tmp_path):
    with pytest.raises(ValueError, match="has 2 splits, but the Trainer sees 1"):
        train(streaming_split(ray.data.range(8), 2)[0], tmp_path)


def test_a_hook_that_the_trainer_has_lost_is_an_error(tmp_path, monkeypatch):
    monkeypatch.delattr(Trainer, "_save_rng_state")
    with pytest.raises(RuntimeError, match=r"internals of transformers.*Trainer\._save_rng_state"):
        SplitTrainer(Recorder(), arguments(tmp_path))


def test_evaluation_scores_packs_as_single_sequences(tmp_path):
    sequences = [list(range(length)) for length in (9, 2, 7, 5, 3)]
    ds = pack(ray.data.from_arrow(pa.table({"input_ids": sequences})), 10)
    (split,) = streaming_split(ds, 1, multiple_of=8, remainder="pad", padding_column="repeat")
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=10, num_hidden_layers=1, **sizes))
    alone = [torch.tensor([ids]) for ids in sequences]
    total = sum(model(ids, labels=ids).loss.item() * (ids.numel() - 1) for ids in alone)
    trainer = SplitTrainer(model, arguments(tmp_path), PackedCollator(), eval_dataset=split)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(total / 21, abs=1e-5)
