"""`tokenize` on a cluster, behind a corpus and behind any other Dataset."""

import json
import warnings
from collections import Counter

import pyarrow as pa
import pytest
import ray
from byte_tokenizer import byte_tokenizer

from ray_equal_split import StateError, estimate, pack, read_corpus
from ray_equal_split.corpus.stage import corpus_in
from ray_equal_split.text import tokenize
from tests.helpers import load, record, splits_of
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


def caught_in(run):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = run()
    return result, [str(w.message) for w in caught if w.category is UserWarning]


@pytest.mark.parametrize("transform", [None, lambda table: table])
def test_an_unused_column_is_named_at_the_call_and_a_key_once_a_job(tmp_path, transform):
    rows = [chat("q", f"a{n}") for n in range(3000)]
    rows[-1] |= {"hint": "x"}
    rows[1111] = rows[2222] = chat("q", "a", mood="glad")
    path = write(tmp_path / "a.jsonl", rows)
    corpus = read_corpus(path, chunk_bytes=60_000, transform=transform)
    ds, (said,) = caught_in(lambda: tokenize(corpus, TOKENIZER))
    assert "the column 'hint', so" in said
    splits = splits_of(ds, 2)
    _, (said,) = caught_in(lambda: [record(splits, 500) for _ in range(2)])
    assert "the key 'mood', so" in said
    assert caught_in(ds.count) == (3000, [said])
    assert caught_in(lambda: tokenize(corpus, TOKENIZER, ignore=["hint", "mood"]).count()) == (
        3000,
        [],
    )


def test_behind_any_dataset_the_warning_comes_once():
    ds = ray.data.from_items([chat("q", "a") | {"hint": "x"}] * 8, override_num_blocks=4)
    _, (said,) = caught_in(tokenize(ds, TOKENIZER).count)
    assert "column 'hint'" in said


def test_numbers_that_a_transform_respells_are_named(tmp_path):
    path = write(tmp_path / "a.jsonl", ({"question": "q", "answer": a} for a in (4, 0.5)))
    with pytest.warns(UserWarning, match=r"\['answer'\].*4 as 4\.0"):
        tokenize(read_corpus(path, transform=lambda table: table), TOKENIZER)


def test_the_name_of_a_corpus_is_kept(sources):
    (corpus := read_corpus(sources["web"])).set_name("web")
    assert pack(tokenize(corpus, TOKENIZER), 512).name == "web"


def test_tokenizing_window_by_window_gives_the_packs_of_the_whole_chunk(sources):
    corpus = read_corpus(sources, provenance=True)
    packs = pack(tokenize(corpus, TOKENIZER), 512, window=500)
    packs.context.execution_options.preserve_order = True
    (chunk,) = corpus_in(packs).chunks(0, 0)
    first_order = chunk._replace(sizing=chunk.sizing._replace(order=1))  # It tokenizes first.
    at_once = pa.concat_tables(corpus_in(packs).recipe.make(first_order))
    assert packs.take_all() == at_once.to_pylist()
    (split,) = splits_of(packs, 1)
    assert len(record([split], 1)[0]) == split.progress().packing["packs"]


@pytest.mark.parametrize("hole", [range(0), range(100, 210), range(100)])
def test_first_batches_do_not_wait_for_the_rest_of_their_chunk(tmp_path, hole):
    """The bad last row is reached late. Rows in the `hole` leave some blocks empty."""
    rows = [{"text": "" if n in hole else f"{n}." * (1 + n % 9), "id": n} for n in range(400)]
    path = write(tmp_path / "a.jsonl", [*rows, {"id": 400}])

    def packs(**options):
        tokens = tokenize(read_corpus(path, shuffle=False), TOKENIZER, keep=["id"], **options)
        return pack(tokens, 128, window=100)

    steps, states = record(splits_of(packs(invalid="drop"), 2), 4)
    assert len({state["seek"]["block"] for state in states}) >= 3
    resumed = splits_of(packs(invalid="drop"), 2)
    for step, state in enumerate(states):
        load(resumed, state)
        assert record(resumed, 4) == (steps[step:], states[step:])
    if not hole:
        corpus = corpus_in(packs())
        blocks = corpus.recipe.make(next(corpus.chunks(0, 0)))
        assert len(next(blocks))
        with pytest.raises(ValueError, match="row 400"):
            list(blocks)
