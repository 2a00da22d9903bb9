"""`Steps`, `validation_loss` and distributed checkpoints in one process."""

import gc
import json
import os
import threading
import weakref
from itertools import islice

import pyarrow as pa
import pytest
import ray
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from ray_equal_split import SplitError, pack, read_corpus, streaming_split
from ray_equal_split.torch import PackedCollator, Steps, data_loader, validation_loss
from tests.corpus.files import write_source
from tests.helpers import eventually, flat, live_actors, splits_of
from tests.released import test_32d2496 as released
from tests.torch.models import tiny
from tests.torch.uneven import uneven_packs

pytestmark = [pytest.mark.usefixtures("cluster"), pytest.mark.filterwarnings("ignore::UserWarning")]

SEQUENCES = [[3 + (n + i * i) % 50 for i in range(2 + n * 5 % 11)] for n in range(22)]


def split_of(**options):
    ds = pack(ray.data.from_arrow(pa.table({"input_ids": SEQUENCES})), 16)
    return streaming_split(ds, 1, **options)[0]


def losses_of(steps, model):
    optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.1), []
    for step in steps:
        for batch in step:
            step.track(model(**batch).loss).backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(step.loss)
    return losses


def mean_alone(model):
    inputs = [torch.tensor([ids]) for ids in SEQUENCES]
    total = sum(model(ids, labels=ids, num_items_in_batch=1).loss.item() for ids in inputs)
    return total / sum(len(ids) - 1 for ids in SEQUENCES)


def test_the_batch_size_changes_no_loss():
    def losses(size):
        return losses_of(
            Steps(split_of(global_batch=4), model := tiny("llama"), size, epochs=2), model
        )

    assert losses(1) == pytest.approx(losses(3), abs=1e-5)
    assert min(losses(4)) > 1  # Also on an epoch's last step, which ends in repeats.


def test_a_step_knows_its_loss_and_counts():
    model = tiny("llama")
    (step,) = Steps(split_of(global_batch=99), model, 7)
    with pytest.raises(RuntimeError, match="known after the loop"):
        _ = step.loss
    for batch in step:
        step.track(model(**batch).loss)
    assert step.loss == pytest.approx(mean_alone(model), abs=1e-5)
    assert (step.sequences, step.tokens) == (22, sum(map(len, SEQUENCES)) - 22)


def test_it_goes_on_from_any_step_and_knows_its_length(tmp_path):
    def steps_from(state=None):
        (split,) = streaming_split(uneven_packs(tmp_path), 1, global_batch=1)
        steps = Steps(split, tiny("llama"), epochs=2)
        if state:
            steps.load_state_dict(json.loads(json.dumps(state)))
        return steps

    def seen(step):
        return step.number, step.epoch, step.tokens

    steps = steps_from()
    whole = [(seen(step), len(steps), steps.state_dict()) for step in steps]
    assert [(at[0], length) for at, length, _ in whole] == [
        (n, len(whole)) for n in range(len(whole))
    ]
    first = sum(at[1] == 0 for at, *_ in whole)
    assert 2 * first != len(whole)
    for done in (1, first, first + 2, len(whole)):
        resumed = steps_from(whole[done - 1][2])
        assert len(resumed) == len(whole)
        assert list(map(seen, resumed)) == [at for at, *_ in whole[done:]]


def test_it_has_no_end_unless_the_data_has_and_survives_a_break():
    steps = Steps(split_of(global_batch=4), tiny("llama"), epochs=None)
    for _ in steps:
        break
    assert [step.number for step in islice(steps, 9)] == list(range(1, 10))
    (empty,) = streaming_split(ray.data.range(0), 1, global_batch=4)
    assert not any(Steps(empty, tiny("llama"), epochs=None))


@pytest.mark.own_process
def test_steps_that_are_dropped_free_their_model_threads_and_coordinator():
    def train():
        model, split = tiny("llama"), split_of(global_batch=1)
        for step in Steps(split, model, epochs=None):
            for batch in step:
                step.track(model(**batch).loss)
            break
        return weakref.ref(model), weakref.ref(split)

    def threads():
        return {t for t in threading.enumerate() if t.name == "ray_equal_split.prefetch"}

    before = live_actors("Coordinator"), threads()
    gc.disable()  # A cycle would be freed at some time that nobody can foresee.
    try:
        held = train()
        eventually(lambda: not any(each() for each in held) and threads() <= before[1], 20)
        eventually(lambda: live_actors("Coordinator") <= before[0], 20)
    finally:
        gc.enable()


@pytest.mark.parametrize("family", ["bert", "mixtral"])
def test_a_loss_that_is_a_batchs_own_mean_is_corrected(family):
    def losses(size, tracks=True):
        model = tiny(family)
        model.config.output_router_logits, model.router_aux_loss_coef = family == "mixtral", 0.5
        ds = pack(ray.data.from_arrow(pa.table({"input_ids": SEQUENCES, "labels": SEQUENCES})), 16)
        steps = Steps(streaming_split(ds, 1, global_batch=4)[0], model, size)
        if tracks:
            return losses_of(steps, model)
        return sum(model(**batch).loss.item() for batch in next(steps))

    assert losses(1) == pytest.approx(whole := losses(4), abs=1e-5)
    assert losses(1, tracks=False) == pytest.approx(whole[0], abs=1e-5)
    assert 3 < whole[0] < 8


@pytest.mark.parametrize("size", [1, 8])
def test_the_batch_size_does_not_change_what_is_refused(size):
    def steps_over(unscored):
        labels = [[-100, -100]] * unscored + [[-100, 4]]
        rows = [{"input_ids": [3, 4], "labels": own, "seq_lengths": [2]} for own in labels]
        (split,) = streaming_split(ray.data.from_items(rows), 1, global_batch=8)
        return [step.tokens for step in Steps(split, tiny("llama"), size)]

    assert steps_over(7) == [1]
    with pytest.raises(ValueError, match="5 steps in a row have no token in the loss"):
        steps_over(40)


@pytest.mark.parametrize("collate_fn", [None, lambda table: {"x": torch.tensor(len(table))}])
def test_rows_that_are_not_tokens_are_counted_as_rows(collate_fn):
    rows = pa.table({"x": [[1.0, 2.0]] * 7, "labels": [0, 1, 2, 0, 1, 2, 0]})
    (split,) = streaming_split(ray.data.from_arrow(rows), 1, global_batch=5)
    how = {"collate_fn": collate_fn}
    steps = [list(step) for step in Steps(split, torch.nn.Linear(2, 3), 2, own_loss=True, **how)]
    counts = [[batch.pop("num_items_in_batch") for batch in step] for step in steps]
    assert counts == [[5, 5, 5], [2]]
    torch.testing.assert_close(flat(steps), list(data_loader(split, 2, **how)))


def test_a_batch_that_is_not_tracked_is_left_out_of_the_mean():
    model = tiny("llama")
    step = next(Steps(split_of(global_batch=2), model))
    for number, batch in enumerate(step):
        if number:
            step.track(model(**batch).loss)
    del batch["num_items_in_batch"]
    assert step.loss == pytest.approx(model(**batch).loss.item(), abs=1e-5)


@pytest.mark.parametrize("options", [{"global_batch": 2}, {}])
def test_validation_reads_the_same_rows_every_time(tmp_path, options):
    (split,) = streaming_split(uneven_packs(tmp_path), 1, epoch_rows=3, **options)
    model = tiny("llama")
    assert len({validation_loss(split, model) for _ in range(3)}) == 1


def test_an_error_does_not_look_like_the_end():
    steps = Steps(split_of(global_batch=4), tiny("llama"), collate_fn=lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        next(steps)
    with pytest.raises(SplitError, match="ended with an error"):
        next(steps)


def test_what_it_refuses():
    with pytest.raises(ValueError, match="pass global_batch="):
        Steps(split_of(), tiny("llama"))
    with pytest.raises(ValueError, match="2 shards, but there are 1 ranks"):
        Steps(streaming_split(ray.data.range(4), 2, global_batch=2)[0], tiny("llama"))
    with pytest.raises(ValueError, match="no packs of tokens; pass own_loss=True"):
        next(Steps(streaming_split(ray.data.range(4), 1, global_batch=2)[0], tiny("llama")))


@pytest.mark.parametrize("options", [{"multiple_of": 4}, {"global_batch": 4}])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_the_validation_loss_counts_each_token_once(family, options):
    expected = mean_alone(model := tiny(family))
    model.train().config.output_router_logits = family == "mixtral"
    assert validation_loss(split_of(**options), model, 3) == pytest.approx(expected, abs=1e-5)
    assert model.training


@pytest.mark.parametrize("kind", ["split", "loader", "steps"])
def test_a_distributed_checkpoint_loads_in_mid_epoch_and_past_an_added_source(tmp_path, kind):
    sources = {
        name: write_source(tmp_path / name, 0, 1, 40, longest=len(name) + 9) for name in ("a", "bb")
    }

    def job(*names):
        packs = pack(read_corpus({name: sources[name] for name in names}), 16)
        (split,) = streaming_split(packs, 1, global_batch=2)
        loader = data_loader(split, 2, collate_fn=PackedCollator())
        steps = Steps(split, tiny("llama"), remix=True)
        return {"split": (split, loader), "loader": (loader, loader), "steps": (steps, steps)}[kind]

    stateful, loop = job("a")
    for _ in islice(loop, 3):
        saved = dcp.async_save({"data": stateful}, checkpoint_id=tmp_path / "c", no_dist=True)
        saved.result()
        (tmp_path / "c").rename(tmp_path / f"{stateful.state_dict()['rows']}")
    resumed, _ = job("a", "bb") if kind == "steps" else job("a")
    dcp.load({"data": resumed}, checkpoint_id=tmp_path / "6", no_dist=True)
    if kind == "steps":
        rest = list(resumed)
        assert rest[0].number == 3 and 40 < sum(step.sequences for step in rest) < 80
    else:
        assert resumed.state_dict()["rows"] == 6


@pytest.mark.parametrize("name", released.RELEASE["states"])
def test_an_older_state_comes_out_of_a_distributed_checkpoint_as_the_changelog_says(tmp_path, name):
    case = released.RELEASE["states"][name]
    dcp.save({"data": case["state"]}, checkpoint_id=tmp_path / "old", no_dist=True)
    dcp_to_torch_save(tmp_path / "old", tmp_path / "old.pt")
    state = torch.load(tmp_path / "old.pt")["data"]
    splits = splits_of(released.dataset(**case["dataset"]), 2, state)
    assert released.two_epochs(splits) == case["digest"]


def test_rows_that_are_augmented_at_random_resume_without_the_check():
    def steps():
        ds = ray.data.range(12).map(lambda row: row | {"noise": os.urandom(1)[0]})
        (split,) = streaming_split(ds, 1, global_batch=4)
        return Steps(split, torch.nn.Identity(), 4, own_loss=True)

    next(first := steps())
    state = first.state_dict()
    (checked := steps()).load_state_dict(state)
    with pytest.raises(SplitError, match="check_stream=False"):
        next(checked)
    (resumed := steps()).load_state_dict(state, check_stream=False)
    found = [(step.number, batch["id"][0]) for step in resumed for batch in step]
    assert found == [(1, 4), (2, 8)]
