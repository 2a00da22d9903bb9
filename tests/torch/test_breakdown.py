"""`by=`, the counts of tokens, and phases, as `Steps` and `validation_loss` give them."""

import json
from collections import Counter
from itertools import islice

import pyarrow as pa
import pytest
import ray
import torch
import torch.distributed.checkpoint as dcp
from byte_tokenizer import byte_tokenizer

from ray_equal_split import pack, read_corpus, streaming_split
from ray_equal_split.corpus.formats.base import Reader
from ray_equal_split.text import tokenize
from ray_equal_split.torch import PackedCollator, Steps, validation_loss
from tests.torch.models import tiny
from tests.torch.sharing import groups, table_of
from tests.torch.test_steps import SEQUENCES, split_of

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("ignore::UserWarning")]

TASKS = [("sums", "code", None)[n % 3] for n in range(len(SEQUENCES))]
TABLE = pa.table({"input_ids": SEQUENCES, "labels": SEQUENCES, "task": TASKS})


def split(table=TABLE, length=16, global_batch=99, **packing):
    ds = pack(ray.data.from_arrow(table), length, **packing)
    return streaming_split(ds, 1, global_batch=global_batch)[0]


def alone(model, sequences, shift=1):
    """From (value, ids, labels): the targets and the mean loss of each value."""
    targets, sums = Counter(), Counter()
    for value, ids, labels in sequences:
        count = sum(label != -100 for label in labels[shift:])
        targets[value] += count
        sums[value] += model(torch.tensor([ids]), labels=torch.tensor([labels])).loss.item() * count
    return targets, pytest.approx({value: sums[value] / targets[value] for value in sums}, abs=1e-4)


def one_step(split, model, size=3, **options):
    steps = Steps(split, model, size, by="task", **options)
    step = next(steps)
    for batch in step:
        assert "task" not in batch and not any(name.startswith("__") for name in batch)
        step.track(model(**batch)).backward()
    return steps, step


@pytest.mark.parametrize("layout", [{}, {"flatten": True}, {"unpack": True}])
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_each_value_has_the_figures_of_its_sequences_alone(family, layout):
    model = tiny(family)
    targets, losses = alone(model, zip(TASKS, SEQUENCES, SEQUENCES, strict=True), family != "bert")
    how = {"collate_fn": PackedCollator.for_model(model, **layout)}
    steps, step = one_step(split(align=4), model, **how)
    assert (step.tokens_by, step.loss_by) == (targets, losses)
    inputs = Counter(task for task, ids in zip(TASKS, SEQUENCES, strict=True) for _ in ids)
    assert steps.tokens_seen_by == inputs
    assert step.input_tokens == steps.tokens_seen == inputs.total()
    assert validation_loss(split(), model, 3, by="task", **how) == losses


def test_groups_that_share_a_prefix_have_the_value_of_their_row():
    model, given = tiny("llama"), groups()
    table = table_of(given).append_column("task", [[n % 2 for n in range(len(given))]])
    targets, losses = alone(model, ((n % 2, *part) for n, own in enumerate(given) for part in own))
    own = split(table, 90, share_prefix=True)
    stored = sum(len(row["input_ids"]) for row in own.peek(99))
    _, step = one_step(own, model)
    assert (step.tokens_by, step.loss_by, step.input_tokens) == (targets, losses, stored)


def test_padding_that_came_with_the_rows_is_no_input():
    rows = {"input_ids": [[0, 5, 6], [7, 8, 9]], "attention_mask": [[0, 1, 1], [1, 1, 1]]}
    steps, step = one_step(split(pa.table(rows | {"task": ["a", "b"]})), tiny("llama"))
    assert (steps.tokens_seen_by, step.tokens_by) == ({"a": 2, "b": 3}, {"a": 1, "b": 2})


def test_rows_that_are_no_packs_under_a_collator_of_ones_own():
    def collate(rows):
        assert "task" not in rows.column_names
        ids = [torch.tensor(each) for each in rows["input_ids"].to_pylist()]
        labels = torch.nn.utils.rnn.pad_sequence(ids, True, -100)
        return {"input_ids": labels.clamp(0), "labels": labels}

    (own,), model = streaming_split(ray.data.from_arrow(TABLE), 1, global_batch=99), tiny("llama")
    _, step = one_step(own, model, collate_fn=collate)
    expected = alone(model, zip(TASKS, SEQUENCES, SEQUENCES, strict=True))
    assert (step.tokens_by, step.loss_by) == expected


def test_what_is_missing_is_named():
    model = tiny("llama")
    step = next(Steps(split(), model, 99, by="task"))
    for batch in step:
        step.track(model(**batch).loss)
    with pytest.raises(RuntimeError, match="needs the model's logits"):
        _ = step.loss_by
    with pytest.raises(RuntimeError, match='such as by="source"'):
        _ = next(Steps(split(), model)).tokens_by
    with pytest.raises(ValueError, match='pass provenance="source"'):
        next(Steps(split(), model, by="source"))
    with pytest.raises(ValueError, match="one text or whole number for each sequence"):
        next(Steps(split(), model, by="labels"))


def test_a_distributed_checkpoint_keeps_the_counts_and_the_phases(tmp_path):
    def steps():
        how = {"by": "task", "max_steps": 9, "phases": {1: {"global_batch": 3}}}
        return Steps(split(global_batch=2), tiny("llama"), **how)

    first, second = steps(), steps()
    list(islice(first, 2))
    first.change(global_batch=1)
    dcp.save({"steps": first}, checkpoint_id=tmp_path, no_dist=True)
    dcp.load({"steps": second}, checkpoint_id=tmp_path, no_dist=True)
    assert second.phases == {"1": {"global_batch": 3}, "2": {"global_batch": 1}}
    assert json.loads(json.dumps(second.phases)) == first.phases and len(second) == 9
    assert [step.tokens_by for step in second] == [step.tokens_by for step in first]
    assert (second.tokens_seen, second.tokens_seen_by) == (first.tokens_seen, first.tokens_seen_by)
    assert sum(second.tokens_seen_by.values()) == second.tokens_seen > 0


def test_max_steps_counts_no_epoch():
    own = split_of(global_batch=4)
    assert len(steps := Steps(own, tiny("llama"), max_steps=5)) == 5
    assert json.loads(steps.state_dict()["content"])["lengths"] == []
    assert [step.epoch for step in steps] == [0, 0, 0, 1, 1]


def test_provenance_of_the_source_alone_passes_tokenize_and_numbers_no_row(tmp_path, monkeypatch):
    for name in ("web", "code"):
        (tmp_path / f"{name}.jsonl").write_text('{"text": "some words"}\n' * 3)
    for kind in (Reader, *Reader.__subclasses__()):
        monkeypatch.setattr(kind, "first_rows", None, raising=False)
    sources = {path.stem: path for path in tmp_path.glob("*.jsonl")}
    rows = tokenize(read_corpus(sources, provenance="source"), byte_tokenizer()).take_all()
    assert {name for row in rows for name in row} == {"input_ids", "labels", "source"}
    assert Counter(row["source"] for row in rows) == {"web": 3, "code": 3}
