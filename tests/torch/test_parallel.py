"""`shard_batch` and `optimizer_steps` give many ranks the loss and the gradients of one."""

import multiprocessing

import pyarrow as pa
import pytest
import torch

from ray_equal_split import EqualSplitConfig, Packer
from ray_equal_split.torch import PackedCollator, optimizer_steps, scored_tokens, shard_batch
from tests.torch import parallel, sharded
from tests.torch.models import tiny

TABLE = pa.table({"input_ids": parallel.SEQUENCES, "weight": parallel.SEQUENCES})
PACKS = Packer(64, align=8)(TABLE)


def start(ranks, folder):
    multiprocessing.get_context("forkserver").set_forkserver_preload([ranks.__name__])
    torch.multiprocessing.start_processes(
        ranks.run, (folder / "store",), ranks.RANKS, start_method="forkserver"
    )


@pytest.mark.job
def test_four_gloo_ranks_have_the_loss_and_gradients_of_one(tmp_path):
    start(parallel, tmp_path)


@pytest.mark.job
@pytest.mark.gpu
def test_ddp_fsdp_and_mixed_precision_have_the_weights_of_one_process(tmp_path):
    start(sharded, tmp_path)


@pytest.mark.parametrize("layout", ["contiguous", "zigzag"])
def test_the_shards_score_each_token_once_and_keep_their_other_columns(layout):
    batch = PackedCollator(extra_columns=["weight"], plain_scalars=True)(PACKS)
    shards = [shard_batch(batch, rank, 4, layout) for rank in range(4)]
    assert sum(map(scored_tokens, shards)) == scored_tokens(batch)
    assert all(torch.equal(shard["weight"], shard["input_ids"]) for shard in shards)


def test_transformers_takes_a_shard():
    model, batch = tiny("llama"), PackedCollator()(PACKS)
    torch.testing.assert_close(model(**shard_batch(batch, 0, 1)).loss, model(**batch).loss)


@pytest.mark.parametrize(
    ("options", "how", "message"),
    [
        ({"pad_to": 66}, (0, 4), "pad_to_multiple_of=4"),
        ({}, (0, 8, "zigzag"), "align=16"),
        ({"unpack": True}, (0, 2), "rules out unpack=True"),
        ({}, (2, 2), "rank must be at most 1"),
        ({}, (0, 2, "ring"), "layout must be one of"),
    ],
)
def test_what_cannot_be_cut_is_refused(options, how, message):
    with pytest.raises(ValueError, match=message):
        shard_batch(PackedCollator(**options)(PACKS), *how)


def test_accumulation_is_token_exact_and_reads_no_batch_ahead():
    model, read = tiny("llama"), []

    def batches():
        for number in range(len(PACKS)):
            read.append(number)
            yield PackedCollator()(PACKS[number : number + 1])

    steps = optimizer_steps(batches(), 3)
    loss = sum(model(**batch).loss for batch in next(steps))
    assert read == [0, 1, 2]
    torch.testing.assert_close(loss, model(**PackedCollator()(PACKS[:3])).loss)
    assert [len(step) for step in steps] == [len(PACKS) - 3]


def test_a_step_of_repeats_has_the_loss_0():
    batch = PackedCollator(padding_column="repeat")(PACKS[:1].append_column("repeat", [[True]]))
    ((batch,),) = optimizer_steps([batch])
    assert tiny("llama")(**batch).loss == 0
    with pytest.raises(ValueError, match="call shard_batch first"):
        shard_batch(batch, 0, 2)


def test_for_training_has_the_five_options_unless_told_otherwise():
    config = EqualSplitConfig.for_training(2, 4, per_dataset={"val": {"remainder": "drop"}})
    five = {"epoch_rows": "count", "multiple_of": 8, "remainder": "pad", "deterministic": True}
    assert config._options == five | {"padding_column": "repeat"}
    assert config._per_dataset == {"val": five | {"remainder": "drop", "padding_column": None}}
    options = EqualSplitConfig.for_training(2, rows_per_split=4, datasets_to_split=["a"])._options
    assert (options["epoch_rows"], options["rows_per_split"]) == (None, 4)
