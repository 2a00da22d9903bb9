import contextlib
import gzip
import json
import re
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import ray
import torch
import torch.distributed as dist
import train_packed
from byte_tokenizer import byte_tokenizer
from launch import fit
from tiny_lm import TinyLM
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.nn.functional import cross_entropy
from train_packed import loss_of, make_model
from transformers import PreTrainedTokenizerFast

from ray_equal_split import Packer
from ray_equal_split.torch import PackedCollator, optimizer_steps

ray.cloudpickle.register_pickle_by_value(train_packed)


def test_the_demo_trains_and_is_brief(run_example):
    output = run_example("train_packed.py", "--documents", "100", "--max-length", "256")
    unpacked, packed = map(float, re.findall(r"([\d.]+)% padding", output))
    assert packed < unpacked / 3
    ranks = re.findall(r"rank \d: (\d+ rows, \d+ steps)", output)
    assert len(ranks) == 4 and len(set(ranks)) == 1
    first, second = map(float, re.findall(r"mean loss ([\d.]+)", output))
    assert second < first and "tokens/s" in output
    assert len(output.splitlines()) < 20


@pytest.mark.job
def test_two_ranks_give_the_gradient_of_one(cluster):
    sequences = [torch.randint(50, (n,), generator=torch.manual_seed(n)) for n in (9, 4, 3, 2)]
    table = pa.table({"input_ids": [ids.tolist() for ids in sequences]})
    packs = Packer(16, shuffle=False)(table)
    assert packs["seq_lengths"].to_pylist() == [[9, 4, 3], [2]]  # 13 scored tokens against 1

    def gradient():
        model, _ = make_model(50, 16)
        ((batch,),) = optimizer_steps([PackedCollator()(packs.slice(dist.get_rank(), 1))])
        (loss := loss_of(model, batch)).backward()
        dist.all_reduce(loss := loss.detach() / 2)
        return loss.item(), torch.cat(
            [weight.grad.flatten() for weight in model.parameters()]
        ).tolist()

    loss, found = fit(gradient, 2)
    torch.manual_seed(0)
    model = TinyLM(50, 16)
    logits = torch.cat([model(ids[None])[0, :-1] for ids in sequences])
    expected = cross_entropy(logits, torch.cat([ids[1:] for ids in sequences]))
    expected.backward()
    assert loss == pytest.approx(expected.item(), abs=1e-5)
    gradients = torch.cat([weight.grad.flatten() for weight in model.parameters()])
    torch.testing.assert_close(torch.tensor(found), gradients)


@pytest.fixture
def command_line(monkeypatch):
    return lambda *args: monkeypatch.setattr(sys, "argv", ["demo", *map(str, args)])


@pytest.fixture
def load(cluster, command_line):
    def load(*args):
        command_line(*args)
        return train_packed.load(train_packed.parse_args()).to_pydict()

    return load


def test_text_tokens_and_a_named_column(load, tmp_path):
    end = byte_tokenizer().eos_token_id
    (file := tmp_path / "a.jsonl.gz").write_bytes(gzip.compress(b'{"body": "ab"}\n' * 3))
    assert (
        load("--data", file, "--column", "body", "--documents", 2)["input_ids"]
        == [[*byte_tokenizer().encode("ab"), end]] * 2
    )
    pq.write_table(pa.table({"input_ids": [[7, 200]]}), file := tmp_path / "b.parquet")
    assert load("--data", file)["input_ids"] == [[7, 200]]


def test_chats_and_the_chosen_side_of_pairs_get_labels(load, tmp_path):
    turns = [{"from": "human", "value": "hi"}, {"from": "gpt", "value": "hello"}]
    rows = [{"conversations": turns}, {"prompt": "a ", "chosen": "b", "rejected": "cc"}]
    (file := tmp_path / "my-chats.json").write_text(json.dumps(rows))
    assert [sum(n >= 0 for n in labels) for labels in load("--data", file)["labels"]] == [6, 2]


def test_a_tokenizer(load, tmp_path):
    words = Tokenizer(models.WordLevel({"?": 0, "to": 1, "be": 2}, unk_token="?"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "words")
    (file := tmp_path / "a.jsonl").write_text('{"text": "to be or"}')
    assert load("--data", file, "--tokenizer", tmp_path / "words")["input_ids"] == [[1, 2, 0]]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "no such file"),
        (b"", "has no rows"),
        (b'{"text": "a"}\n\n{"text": ', "line 3: not JSON Lines"),
        (b'{"body": "a"}', "column="),
        (b'{"text": "\xe9"}', "UTF-8"),
    ],
)
def test_bad_data_is_one_line(cluster, command_line, monkeypatch, tmp_path, content, message):
    if content is not None:
        (tmp_path / "a.jsonl").write_bytes(content)
    command_line("--data", tmp_path / "a.jsonl")
    monkeypatch.setattr(train_packed, "local_ray", lambda *_, **__: contextlib.nullcontext())
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        train_packed.main()
