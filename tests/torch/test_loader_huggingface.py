"""`SplitTrainer` in one process. test_distributed.py and tests/examples run it on two."""

from types import SimpleNamespace

import pyarrow as pa
import pytest
import ray
import torch
from byte_tokenizer import byte_tokenizer
from fine_tuning import tiny_llama
from ray.data.collate_fn import ArrowBatchCollateFn
from transformers import LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

from ray_equal_split import StateError, pack, read_corpus, streaming_split
from ray_equal_split.text import tokenize
from ray_equal_split.torch import PackedCollator, data_loader
from ray_equal_split.torch.huggingface import SplitTrainer
from tests.corpus.files import write_source
from tests.helpers import flat
from tests.torch.models import WINDOW, tiny
from tests.torch.sharing import groups, table_of
from tests.torch.uneven import first_tokens, uneven_packs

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
    if options and not hasattr(Trainer, "get_resumed_dataloader"):
        pytest.skip("this older Trainer carries an epoch's odd batch into the next epoch's step")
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


def packs(**options):
    sequences = [list(range(3, 3 + length)) for length in (9, 2, 7, 5, 3)]
    ds = pack(ray.data.from_arrow(pa.table({"input_ids": sequences})), 10)
    return streaming_split(ds, 1, **options)[0], [torch.tensor([ids]) for ids in sequences]


@pytest.mark.parametrize("batch_size", [1, 2, 8])
@pytest.mark.parametrize("marks", [{}, {"padding_column": "repeat"}])
def test_eval_loss_is_the_mean_over_scored_tokens(tmp_path, marks, batch_size):
    (split, alone), model = packs(multiple_of=8, remainder="pad", **marks), tiny("llama")
    total = sum(model(ids, labels=ids, num_items_in_batch=1).loss.item() for ids in alone)
    args = arguments(tmp_path, per_device_eval_batch_size=batch_size)
    trainer = SplitTrainer(model, args, eval_dataset=split)
    assert trainer.evaluate()["eval_loss"] == pytest.approx(total / 21, abs=1e-5)


def test_metrics_can_be_computed_batch_by_batch(tmp_path):
    seen = []

    def count(outputs, compute_result):
        seen.append(len(outputs.label_ids))
        return {"packs": sum(seen)} if compute_result else None

    split, _ = packs(multiple_of=8, remainder="pad")
    args = arguments(tmp_path, per_device_eval_batch_size=2, batch_eval_metrics=True)
    trainer = SplitTrainer(tiny("llama"), args, eval_dataset=split, compute_metrics=count)
    assert trainer.evaluate()["eval_packs"] == 3


def test_evaluation_and_prediction_drop_no_remainder(tmp_path):
    trainer = SplitTrainer(tiny("llama"), arguments(tmp_path))
    dropping = packs(multiple_of=2)[0]
    assert trainer.evaluate(dropping)["eval_loss"] == trainer.evaluate(packs()[0])["eval_loss"]
    assert len(trainer.predict(dropping).predictions) == 3


def test_repeats_of_unpacked_rows_are_not_trained_on(tmp_path):
    trained = train(only_split(remainder="pad", multiple_of=8), tmp_path, num_train_epochs=1)
    unpadded = train(only_split(), tmp_path, num_train_epochs=1)
    assert trained.batches[:7] == unpadded.batches
    assert trained.weight == unpadded.weight


def test_epochs_of_unequal_length_are_whole_and_resume(tmp_path):
    class Firsts(ArrowBatchCollateFn):
        def __call__(self, batch):
            return first_tokens(batch)

    def run(folder, checkpoint=None):
        ds = uneven_packs(tmp_path)
        (split,) = streaming_split(ds, 1, deterministic=True, epoch_rows="count")
        args = arguments(folder, per_device_train_batch_size=1, gradient_accumulation_steps=1)
        trainer = SplitTrainer(Recorder(), args, Firsts(), split)
        trainer.train(checkpoint and str(checkpoint))
        assert trainer.state.max_steps == trainer.state.global_step
        return trainer.model.batches, [split.num_rows(epoch) for epoch in range(2)]

    whole, (first, second) = run(tmp_path)
    assert first != second and sorted(flat(whole)) == sorted([*range(60)] * 2)
    for step in (first, first + 3):
        assert run(tmp_path / "again", tmp_path / f"checkpoint-{step}")[0] == whole[step:]


@pytest.mark.parametrize("family", ["bert", "mixtral"])
def test_accumulation_changes_no_loss(tmp_path, family):
    def loss(batch_size):
        model = tiny(family)
        model.config.output_router_logits, model.router_aux_loss_coef = family == "mixtral", 1.0
        model.train = lambda *_: model  # No dropout.
        rows = pa.table({"input_ids": [[3, 4, 5, 6]] * 4, "labels": [[3, 4, 5, 6]] * 4})
        (split,) = streaming_split(pack(ray.data.from_arrow(rows), 4), 1)
        sizes = {"per_device_train_batch_size": batch_size}
        args = arguments(
            tmp_path, max_steps=1, gradient_accumulation_steps=4 // batch_size, **sizes
        )
        return SplitTrainer(model, args, train_dataset=split).train().training_loss

    assert loss(1) == pytest.approx(loss(4), rel=1e-5)


def test_a_global_batch_sets_the_accumulation_and_any_batch_size_resumes(tmp_path):
    def run(folder, size, checkpoint=None, accumulation=1):
        how = {"per_device_train_batch_size": size, "gradient_accumulation_steps": accumulation}
        return train(only_split(sized=False, global_batch=5), folder, checkpoint, **how).batches

    assert run(tmp_path, 2)[:4] == [[0, 1], [2, 3], [4], [5, 6]]
    resumed = run(tmp_path / "again", 5, tmp_path / "checkpoint-2")
    assert flat(resumed) == [*range(10, ROWS), *range(ROWS)]
    with pytest.raises(ValueError, match="gradient_accumulation_steps=2 contradicts"):
        run(tmp_path, 2, accumulation=2)


def test_a_short_last_step_without_a_length_ends_its_epoch(tmp_path):
    def weight(**options):
        model, split = Recorder(), only_split(sized=False, global_batch=6)
        model.forward = lambda id: {"loss": (model.weight * id - 3).square().mean()}
        args = arguments(tmp_path, gradient_accumulation_steps=1, **options)
        SplitTrainer(model, args, train_dataset=split).train()
        return model.weight.item()

    assert weight(max_steps=6) == pytest.approx(weight(num_train_epochs=2))


def test_the_tokens_seen_leave_out_padding(tmp_path):
    args = arguments(tmp_path, include_num_input_tokens_seen="non_padding", num_train_epochs=1)
    split, _ = packs(multiple_of=8, remainder="pad", epoch_rows="count")
    trainer = SplitTrainer(tiny("llama"), args, train_dataset=split)
    trainer.train()
    assert trainer.state.num_input_tokens_seen == 26


def test_after_a_remix_the_schedule_runs_to_its_true_end(tmp_path):
    sources = {n: write_source(tmp_path / n, 100 * i, 1, 20) for i, n in enumerate("ab")}

    def run(names, checkpoint=None, **options):
        ds = read_corpus({name: sources[name] for name in names}, columns=["id"])
        args = arguments(tmp_path / "out" / names, gradient_accumulation_steps=1)
        (split,) = streaming_split(ds, 1, global_batch=2)
        trainer = SplitTrainer(Recorder(), args, train_dataset=split, **options)
        trainer.train(checkpoint and str(checkpoint))
        return trainer

    run("a")
    with pytest.raises(StateError, match="pass remix=True to the trainer"):
        run("ab", tmp_path / "out/a/checkpoint-2")
    remixed = run("ab", tmp_path / "out/a/checkpoint-2", remix=True)
    assert len(flat(remixed.model.batches)) == 80 - 4
    assert remixed.state.max_steps == remixed.state.global_step == 40


def test_pairs_are_refused(tmp_path):
    pairs = ray.data.from_items([{"prompt": "Hi", "chosen": " you", "rejected": " no"}])
    rows, model = tokenize(pairs, byte_tokenizer()), LlamaForCausalLM(tiny_llama())
    for ds in (rows, pack(rows, 64)):
        args, (split,) = arguments(tmp_path, max_steps=1), streaming_split(ds, 1)
        with pytest.raises(ValueError, match='train_on="chosen"'):
            SplitTrainer(model, args, train_dataset=split).train()


def test_a_mask_of_unpacked_rows_is_applied(tmp_path):
    model, ids = tiny("llama"), torch.tensor([[5, 6, 7, 8]])
    rows = pa.table({"input_ids": ids.tolist(), "completion_mask": [[0, 0, 0, 1]]})
    (split,) = streaming_split(ray.data.from_arrow(rows), 1)
    expected = model(ids, labels=torch.tensor([[-100, -100, -100, 8]])).loss.item()
    found = SplitTrainer(model, arguments(tmp_path)).evaluate(split)["eval_loss"]
    assert found == pytest.approx(expected)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_second_training_and_a_retry_read_whole_epochs(tmp_path, deterministic):
    class Small(Recorder):
        def forward(self, id):
            if len(id) > 2:
                raise RuntimeError("CUDA out of memory.")
            return super().forward(id)

    args = arguments(tmp_path, per_device_train_batch_size=3, auto_find_batch_size=True)
    trainer = SplitTrainer(Small(), args, train_dataset=only_split(deterministic=deterministic))
    trainer.train()
    trainer.train()
    assert [row for batch in trainer.model.batches for row in batch] == [*range(ROWS)] * 4


@pytest.mark.parametrize("collator", [None, PackedCollator()])
def test_packs_reach_the_model_with_positions_and_plain_scalars(tmp_path, collator):
    model, batches = tiny("llama"), []
    model.register_forward_pre_hook(
        lambda module, _, batch: batches.append(batch) if torch.is_grad_enabled() else None,
        with_kwargs=True,
    )
    SplitTrainer(model, arguments(tmp_path), collator, packs(epoch_rows="count")[0]).train()
    assert sum(int((batch["labels"] != -100).sum()) for batch in batches) == 2 * 21
    assert all("position_ids" in b and type(b["max_length_q"]) is int for b in batches)


def test_a_leak_gets_an_error_that_can_be_switched_off(tmp_path):
    def train_bloom(collator=None, **options):
        args = arguments(tmp_path, max_steps=1)
        SplitTrainer(tiny("bloom"), args, collator, packs()[0], **options).train()

    with pytest.raises(ValueError, match=r"BloomForCausalLM lets .*unpack=True"):
        train_bloom(PackedCollator())
    train_bloom(PackedCollator(), check_isolation=False)
    train_bloom()
    train_bloom(PackedCollator(unpack=True))


def test_a_collator_that_mixes_the_sequences_is_refused(tmp_path):
    def collator(rows):
        return dict.fromkeys(("input_ids", "labels"), torch.tensor([rows[0]["input_ids"]]))

    args = arguments(tmp_path, per_device_eval_batch_size=1)
    with pytest.raises(ValueError, match="no position_ids for packs"):
        SplitTrainer(tiny("llama"), args, collator).evaluate(packs()[0])


@pytest.mark.parametrize("size", ["get_tp_size", "get_cp_size"])
def test_ranks_that_share_a_batch_need_replicas(tmp_path, monkeypatch, size):
    monkeypatch.setattr(Trainer, size, lambda _: 2)
    with pytest.raises(ValueError, match="replicas=1; split with replicas=2"):
        train(only_split(), tmp_path)


def test_context_parallelism_takes_no_packs(tmp_path, monkeypatch):
    monkeypatch.setattr(Trainer, "get_cp_size", lambda _: 2)
    trainer = SplitTrainer(tiny("llama"), arguments(tmp_path))
    batch = trainer._table_collator()(pa.Table.from_pylist(packs()[0].peek()))
    assert "position_ids" not in batch and batch["input_ids"].shape[1] % 4 == 0
    trainer.data_collator = PackedCollator()
    with pytest.raises(ValueError, match=r"context parallelism drops the mask.*unpack=True"):
        trainer._table_collator()
    state = trainer.accelerator.state._shared_state
    monkeypatch.setitem(state, "parallelism_config", SimpleNamespace(cp_enabled=True))
    with pytest.raises(ValueError, match="context parallelism drops the mask"):
        iter(data_loader(packs()[0], 1, collate_fn=PackedCollator()))


def test_a_resume_takes_the_count_from_the_checkpoint(tmp_path):
    whole = train(only_split(sized=False, deterministic=True, epoch_rows="count"), tmp_path)
    runs = tmp_path / "runs"
    ds = ray.data.from_arrow(pa.table({"id": range(ROWS)})).map_batches(
        lambda batch: (runs.write_text(runs.read_text() + "x"), batch)[1]
    )
    runs.write_text("")
    (split,) = streaming_split(ds, 1, deterministic=True, epoch_rows="count")
    assert train(split, tmp_path / "again", tmp_path / "checkpoint-5").weight == whole.weight
    assert runs.read_text() == "x"


def test_a_training_after_a_resumed_one_starts_at_the_first_row(tmp_path):
    train(only_split(deterministic=True), tmp_path)
    args = arguments(tmp_path / "again", max_steps=2)
    trainer = SplitTrainer(Recorder(), args, train_dataset=only_split(deterministic=True))
    trainer.train(str(tmp_path / "checkpoint-1"))
    trainer.train()
    assert [row for batch in trainer.model.batches for row in batch] == [*range(4, 8), *range(8)]


@pytest.mark.parametrize("event", ["on_step_begin", "on_pre_optimizer_step", "on_step_end"])
@pytest.mark.parametrize("step", [2, 4])  # The second is the first of an epoch.
def test_a_checkpoint_within_a_step_skips_no_row(tmp_path, event, step):
    def interrupt(self, args, state, control, **_):
        if state.global_step == step:
            trainer._save_checkpoint(trainer.model, None)  # As `enable_jit_checkpoint` does.

    args = arguments(tmp_path, save_strategy="no")
    callback = type("Interrupt", (TrainerCallback,), {event: interrupt})
    split = only_split(deterministic=True)
    trainer = SplitTrainer(Recorder(), args, train_dataset=split, callbacks=[callback])
    trainer.train()
    resumed = train(only_split(deterministic=True), tmp_path / "b", tmp_path / f"checkpoint-{step}")
    assert resumed.batches == trainer.model.batches[{2: 4, 4: 7}[step] :]


@pytest.mark.parametrize("family", ["gemma3_text", "olmo"])
def test_packs_with_shared_prefixes_need_no_collator(tmp_path, family):
    model, parts = tiny(family, WINDOW), [part for group in groups() for part in group]
    alone = (
        model(torch.tensor([ids]), labels=torch.tensor([labels]), num_items_in_batch=1)
        for ids, labels in parts
    )
    expected = sum(each.loss.item() for each in alone) / sum(
        n != -100 for _, labels in parts for n in labels
    )
    ds = pack(ray.data.from_arrow(table_of(groups())), 90, share_prefix=True)
    (split,) = streaming_split(ds, 1)
    args = arguments(
        tmp_path, max_steps=1, per_device_train_batch_size=8, gradient_accumulation_steps=1
    )
    trainer = SplitTrainer(model, args, train_dataset=split)
    assert trainer.evaluate(split)["eval_loss"] == pytest.approx(expected, abs=1e-4)
    assert trainer.train().training_loss == pytest.approx(expected, abs=1e-4)
    with pytest.raises(ValueError, match="which the data_collator cannot honour"):
        SplitTrainer(model, args, lambda rows: rows).evaluate(split)


def test_data_parallel_is_given_no_bounds(tmp_path):
    table = pa.Table.from_pylist(packs()[0].peek(2))
    trainer = SplitTrainer(tiny("llama"), arguments(tmp_path))
    trainer.args._n_gpu = 2
    assert set(trainer._table_collator()(table)) == {"input_ids", "attention_mask", "labels"}
    batch = PackedCollator()(table)
    assert set(trainer._prepare_inputs(batch)) == {
        "input_ids",
        "position_ids",
        "labels",
        "use_cache",
    }
    trainer.model.config._attn_implementation = "flash_attention_2"
    with pytest.raises(ValueError, match=r"nn.DataParallel cuts every tensor"):
        trainer._prepare_inputs(batch)


@pytest.mark.parametrize("collator", [None, PackedCollator()])
def test_ulysses_is_refused_by_name(tmp_path, monkeypatch, collator):
    trainer = SplitTrainer(tiny("llama"), arguments(tmp_path), collator)
    config = SimpleNamespace(sp_enabled=True, sp_backend="deepspeed", cp_size=1, cp_enabled=False)
    monkeypatch.setattr(type(trainer.accelerator), "parallelism_config", config)
    with pytest.raises(ValueError, match="DeepSpeed's Ulysses"):
        trainer._table_collator()(pa.Table.from_pylist(packs()[0].peek()))
