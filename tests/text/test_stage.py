"""`tokenize` on a cluster, behind a corpus and behind any other Dataset."""

import datetime
import json
import pickle
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pyarrow as pa
import pytest
import ray
from byte_tokenizer import byte_tokenizer

from ray_equal_split import StateError, estimate, pack, read_corpus
from ray_equal_split.corpus.chunk.making import make_chunk
from ray_equal_split.corpus.rules import BY_VERSION
from ray_equal_split.corpus.stage import corpus_in
from ray_equal_split.packing import stage as packing_stage
from ray_equal_split.split.resume.migrations import content_of
from ray_equal_split.split.resume.state import State
from ray_equal_split.text import stage, tokenize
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
            tmp_path / "chat.jsonl", (chat("q" * (1 + n % 30), f"a{n}") for n in range(1500))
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
    assert content_of(states[-2])["seek"]["chunk"] > 1
    assert b"ray_equal_split" not in pickle.dumps(states[-2])  # Or `torch.load` would refuse it.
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


@pytest.mark.parametrize("transform", [None, lambda table: table])
def test_what_is_left_over_is_refused_at_the_call(tmp_path, transform):
    rows = [chat("q", f"a{n}") for n in range(3000)]
    rows[-1] |= {"label": 2}
    corpus = read_corpus(write(tmp_path / "a.jsonl", rows), chunk_bytes=60_000, transform=transform)
    with pytest.raises(ValueError, match=r"a\.jsonl.*the column 'label'.*ignore=\['label'\]"):
        tokenize(corpus, TOKENIZER)
    assert tokenize(corpus, TOKENIZER, ignore=["label"]).count() == 3000


def test_behind_any_dataset_it_is_refused_by_the_job():
    ds = ray.data.from_items([chat("q", "a") | {"images": ["x"]}])
    with pytest.raises(Exception, match=r"ignore=\['images'\]"):
        tokenize(ds, TOKENIZER).count()


@pytest.mark.parametrize(
    ("late", "text", "packing"),
    [
        (chat("q", "a", mask=[0]), {"ignore": ["mask"]}, {}),
        (chat("q", "a" * 600), {}, {"overlong": "truncate"}),
    ],
)
def test_the_argument_of_a_refusal_in_mid_job_can_be_added_at_the_resume(
    tmp_path, late, text, packing, monkeypatch
):
    rows = [chat("q", f"a{n}") for n in range(1200)]
    rows[1111] = late
    monkeypatch.setattr(packing_stage, "longest_rows", lambda *_: ())  # As in a far larger file.
    corpus = read_corpus(write(tmp_path / "a.jsonl", rows), chunk_bytes=20_000, shuffle=False)
    advised = pack(tokenize(corpus, TOKENIZER, **text), 512, **packing)
    steps, states = record(splits_of(advised, 1), 4)
    plain = pack(tokenize(corpus, TOKENIZER), 512)
    with pytest.raises(Exception, match=f"{next(iter(text | packing))}="):
        plain.count()
    options = corpus_in(plain).stream_options()
    state = State.from_dict(states[2])
    state = replace(
        state, seek=state.seek._replace(stream=state.seek.stream | {"options": options})
    )
    assert record(splits_of(advised, 1, state.to_dict()), 4)[0] == steps[2:]


def test_a_state_keeps_the_templates_date_and_knows_the_end_token(sources, monkeypatch):
    template = "{{ strftime_now('%d %b %Y') }}" + TOKENIZER.chat_template

    def packs(tokenizer=TOKENIZER):
        corpus = read_corpus(sources["chat"], chunk_bytes=60_000)
        return pack(tokenize(corpus, tokenizer, chat_template=template), 2048)

    steps, states = record(splits_of(packs(), 1), 8)

    class Later(datetime.date):
        today = classmethod(lambda _: datetime.date(2040, 1, 1))

    monkeypatch.setattr(stage, "datetime", SimpleNamespace(date=Later))
    assert "01 Jan 2040" in TOKENIZER.decode(packs().take(1)[0]["input_ids"])
    assert record(splits_of(packs(), 1, states[2]), 8) == (steps[2:], states[2:])
    (other := byte_tokenizer()).eos_token = "<|turn|>"
    with pytest.raises(StateError, match=r"end token is '<\|turn\|>'.* had '<\|end\|>'"):
        splits_of(packs(other), 1, states[2])


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl"])
def test_numbers_keep_their_spelling_behind_a_transform(name, tmp_path):
    form = '{{"question": "q", "{}": {}}}\n' if name == "a.jsonl" else "q,{1}\n"

    def corpus(column, transform):
        header = f"question,{column}\n" * (name == "a.csv")
        (tmp_path / name).write_text(header + "".join(form.format(column, n) for n in ("3.10", 4)))
        return read_corpus(tmp_path / name, transform=transform, shuffle=False)

    rows = tokenize(corpus("answer", lambda table: table), TOKENIZER).take_all()
    assert [scored(TOKENIZER, row) for row in rows] == [["3.10<|end|>"], ["4<|end|>"]]
    renamed = corpus("gold", lambda table: table.rename_columns({"gold": "answer"}))
    with pytest.raises(ValueError, match=r"'answer' as numbers.*rename="):
        tokenize(renamed, TOKENIZER)


def test_text_that_was_never_tokenized_is_neither_weighted_nor_packed(sources, tmp_path):
    mixed = {
        "web": sources["web"],
        "ids": write(tmp_path / "ids.jsonl", [{"input_ids": [1]}] * 900),
    }
    with pytest.raises(ValueError, match=r"source 'web' has no column 'input_ids'.*tokenize"):
        pack(read_corpus(mixed), 64)
    weights = {"weights": {"web": 1, "ids": 1}, "tokens": 5000}
    for run in (lambda ds: ds.count(), lambda ds: splits_of(ds, 1)):
        with pytest.raises(ValueError, match=r"\['web'\] have none.*unit=\"bytes\""):
            run(read_corpus(mixed, **weights))
    assert read_corpus(mixed, **weights, unit="bytes").count()
    both = write(tmp_path / "both.jsonl", [{"input_ids": [1]}, {"text": "Never tokenized"}])
    with pytest.raises(Exception, match=r"'text' and no tokens.*tokenize"):
        pack(read_corpus(both), 64).count()


def test_an_estimate_is_exact_where_examples_are_dropped(tmp_path):
    rows = [
        {"text": "" if n % 3 == 0 or 300 < n < 900 else "a" * (n % 40 + 1)} for n in range(1500)
    ]
    corpus = read_corpus(write(tmp_path / "a.jsonl", rows), chunk_bytes=4000, shuffle=False)
    tokens = tokenize(corpus, TOKENIZER, invalid="drop")
    assert estimate(tokens, 128, window=30).packs == pack(tokens, 128, window=30).count()


def test_the_name_of_a_corpus_is_kept(sources):
    (corpus := read_corpus(sources["web"])).set_name("web")
    assert pack(tokenize(corpus, TOKENIZER), 512).name == "web"


def test_tokenizing_window_by_window_gives_the_packs_of_the_whole_chunk(sources):
    corpus = read_corpus(sources, provenance=True)
    packs = pack(tokenize(corpus, TOKENIZER), 512, window=500)
    packs.context.execution_options.preserve_order = True
    (chunk,) = corpus_in(packs).chunks(0, 0)
    first_order = chunk._replace(
        sizing=chunk.sizing._replace(rules=BY_VERSION[1])
    )  # It tokenizes first.
    at_once = pa.concat_tables(make_chunk(corpus_in(packs).recipe, first_order))
    assert packs.take_all() == at_once.to_pylist()
    (split,) = splits_of(packs, 1)
    assert len(record([split], 1)[0]) == split.progress().packing["packs"]


@pytest.mark.parametrize("hole", [range(0), range(100, 210), range(100)])
def test_first_batches_do_not_wait_for_the_rest_of_their_chunk(tmp_path, hole):
    """The bad last row is reached late. Rows in the `hole` leave some blocks empty."""
    rows = [{"text": "" if n in hole else f"{n}." * (1 + n % 9), "id": n} for n in range(400)]
    path = write(tmp_path / "a.jsonl", [*rows, {"id": 400, "by": "x"}])

    def packs(**options):
        tokens = tokenize(read_corpus(path, shuffle=False), TOKENIZER, keep=["id"], **options)
        return pack(tokens, 128, window=100)

    steps, states = record(splits_of(packs(invalid="drop"), 2), 4)
    assert len({content_of(state)["seek"]["block"] for state in states}) >= 3
    resumed = splits_of(packs(invalid="drop"), 2)
    for step, state in enumerate(states):
        load(resumed, state)
        assert record(resumed, 4) == (steps[step:], states[step:])
    if not hole:
        corpus = corpus_in(packs())
        blocks = make_chunk(corpus.recipe, next(corpus.chunks(0, 0)))
        assert len(next(blocks))
        with pytest.raises(ValueError, match="row 400"):
            list(blocks)
