"""`tokenize` on a cluster, behind a corpus and behind any other Dataset."""

import json
from collections import Counter

import pytest
import ray
from byte_tokenizer import byte_tokenizer

from ray_equal_split import StateError, estimate, pack, read_corpus
from ray_equal_split.text import tokenize
from tests.helpers import record, splits_of
from tests.text.scoring import scored

pytestmark = pytest.mark.usefixtures("cluster")

TOKENIZER = byte_tokenizer()


def chat(question, answer, **more):
    return {
        "messages": [
            {"role": "user", "content": question},
            {"role": "assistant", "content": answer, **more},
        ]
    }


def write(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def sources(tmp_path):
    return {
        "chat": write(
            tmp_path / "chat.jsonl", (chat("q" * (n % 30), f"a{n}") for n in range(1500))
        ),
        "web": write(tmp_path / "web.jsonl", ({"text": "é" * (1 + n % 50)} for n in range(900))),
    }


def test_behind_any_dataset():
    ds = ray.data.from_items([chat("q", f"a{n}") | {"id": n} for n in range(4)])
    rows = tokenize(ds, TOKENIZER, keep=["id"]).take_all()
    assert sorted((row["id"], *scored(TOKENIZER, row)) for row in rows) == [
        (n, f"a{n}<|end|>") for n in range(4)
    ]


def test_on_a_corpus_weights_are_tokens_and_a_resume_seeks(sources):
    def tokens(**options):
        weights = {"chat": 0.3, "web": 0.7}
        corpus = read_corpus(sources, weights=weights, chunk_bytes=60_000, provenance=True)
        return tokenize(corpus, TOKENIZER, **options)

    packs = pack(examples := tokens(), 512)
    steps, states = record(splits_of(packs, 1), 32)
    shares = Counter()
    for row in (row for (batch,) in steps for row in batch):
        for source, length in zip(row["source"], row["seq_lengths"], strict=True):
            shares[source] += length
    assert shares["chat"] / shares.total() == pytest.approx(0.3, abs=0.02)
    assert estimate(examples, 512).tokens == shares.total()
    assert states[-2]["seek"]["chunk"] > 1
    assert record(splits_of(packs, 1, states[-2]), 32)[0] == steps[-1:]
    with pytest.raises(StateError, match="tokenize's train_on is 'all'"):
        splits_of(pack(tokens(train_on="all"), 512), 1, states[-2])


def test_json_reaches_the_template_as_it_was_written(tmp_path):
    arguments = [{"b": 1, "a": None}, {"a": "x", "b": 1.5, "c": []}]
    rows = [
        chat("q", "", tool_calls=[{"function": {"name": "f", "arguments": a}}]) for a in arguments
    ]
    found = tokenize(read_corpus(write(tmp_path / "a.jsonl", rows), shuffle=False), TOKENIZER)
    expected = [TOKENIZER.apply_chat_template(row["messages"])["input_ids"] for row in rows]
    assert [row["input_ids"] for row in found.take_all()] == expected


def test_a_bad_example_is_named_by_its_file_and_row(tmp_path):
    rows = [chat("q", "a") | {"source": "mine"}] * 400
    rows[321] = {"messages": rows[0]["messages"][:1]}
    corpus = read_corpus(write(tmp_path / "a.jsonl", rows), chunk_bytes=20_000)
    with pytest.raises(Exception, match=r"a\.jsonl: row 321: it has no assistant turn"):
        tokenize(corpus, TOKENIZER).take_all()
    assert tokenize(corpus, TOKENIZER, invalid="drop").count() == 399
    with pytest.warns(UserWarning, match="today's date.*today="):
        tokenize(corpus, TOKENIZER, chat_template="{{ strftime_now('%Y') }}")
