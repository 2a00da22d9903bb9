"""What an example leaves over is harmless or refused, and ordinary data needs no option."""

import ast
import re

import pyarrow as pa
import pytest

from ray_equal_split.text import ExampleTokenizer
from tests.text.scoring import scored, table_of
from tests.text.test_dialects import QWEN, A, U, assistant, chat, one, user
from tests.text.test_templates import TOKENIZER

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PROSE = "This is a whole sentence, with more than a few words in it."
URL, DATE = "https://example.org/a/long/path?with=a-query", "2024-05-01T10:00:00Z"
NO = assistant("No")
SHAREGPT = [{"from": "human", "value": "Ping"}, {"from": "gpt", "value": "Pong"}]
ALPACA = {"instruction": "Ping", "input": "", "output": "Pong"}
PAIR = {"chosen": [U, A], "rejected": [U, NO]}
CRAWL = {"text": "Pong", "id": "<urn:uuid:1>", "dump": "CC-MAIN-2024-10", "url": URL, "date": DATE}
VISITOR = {"country": "United Arab Emirates", "header": {"user-agent": PROSE}, "toxic": False}
# The columns of public datasets, with made-up values.
PUBLIC = {
    "allenai/c4": {"text": "Pong", "timestamp": DATE, "url": URL},
    "HuggingFaceFW/fineweb-edu": CRAWL
    | {"file_path": "s3://a/b.warc.gz", "language": "en", "language_score": 0.9}
    | {"token_count": 1, "score": 3.1, "int_score": 3},
    "wikimedia/wikipedia": {"id": "1", "url": URL, "title": PROSE, "text": "Pong"},
    "cerebras/SlimPajama-627B": {"text": "Pong", "meta": {"redpajama_set_name": "RedPajamaC4"}},
    "allenai/dolma": {"id": "1", "text": "Pong", "source": "cc", "added": DATE, "created": DATE}
    | {"version": "v1", "metadata": {"length": 1}},
    "open-web-math/open-web-math": {
        "url": URL,
        "text": "Pong",
        "date": DATE,
        "metadata": '{"a": 1}',
    },
    "roneneldan/TinyStories": {"text": "Pong"},
    "tatsu-lab/alpaca": ALPACA | {"text": "### Instruction:\nPing\n\n### Response:\nPong"},
    "databricks/databricks-dolly-15k": {"instruction": "Ping", "context": PROSE}
    | {"response": "Pong", "category": "closed_qa"},
    "openai/gsm8k": {"question": "Ping", "answer": "Pong"},
    "Open-Orca/OpenOrca": {
        "id": "t0.1",
        "system_prompt": PROSE,
        "question": "Ping",
        "response": "Pong",
    },
    "garage-bAInd/Open-Platypus": ALPACA | {"data_source": "MATH/PRM-800K"},
    "HuggingFaceH4/ultrachat_200k": chat(U, A, prompt="Ping", prompt_id="f0e3"),
    "HuggingFaceH4/no_robots": chat(U, A, prompt="Ping", prompt_id="f0e3", category="Open QA"),
    "HuggingFaceTB/smoltalk": chat(U, A, source="smol-magpie-ultra"),
    "allenai/tulu-3-sft-mixture": chat(
        U, A, id="oasst1_1", source="ai2-adapt-dev/oasst1_converted"
    ),
    "teknium/OpenHermes-2.5": {"conversations": [turn | {"weight": None} for turn in SHAREGPT]}
    | {"source": "airoboros2.2", "category": "orca", "skip_prompt_formatting": False, "views": 3}
    | {"topic": PROSE, "model_name": "gpt-4", "hash": [1, 2], "language": "English", "idx": "1"},
    "lmsys/lmsys-chat-1m": {"conversation_id": "1", "model": "vicuna-13b", "conversation": [U, A]}
    | {
        "turn": 1,
        "language": "English",
        "openai_moderation": [{"flagged": False}],
        "redacted": False,
    },
    "allenai/WildChat-1M": {"conversation_hash": "1", "model": "gpt-4", "timestamp": DATE}
    | {"conversation": [U | VISITOR, A | {"turn_identifier": 1}], "turn": 1, **VISITOR}
    | {"detoxify_moderation": [{"insult": 0.1}], "state": "Texas", "hashed_ip": "22fd"},
    "Magpie-Align/Magpie-Pro-300K-Filtered": {"conversations": SHAREGPT, "uuid": "1"},
    "mlabonne/FineTome-100k": {
        "conversations": SHAREGPT,
        "source": "infini-instruct",
        "score": 5.2,
    },
    "HuggingFaceH4/ultrafeedback_binarized": PAIR
    | chat(U, A, prompt="Ping", prompt_id="1", score_chosen=8.0, score_rejected=3.0),
    "Anthropic/hh-rlhf": {
        side: f"\n\nHuman: Ping\n\nAssistant: {said}"
        for side, said in (("chosen", "Pong"), ("rejected", "No"))
    },
    "Intel/orca_dpo_pairs": {
        "system": PROSE,
        "question": "Ping",
        "chosen": "Pong",
        "rejected": "No",
    },
}


@pytest.mark.parametrize("make", [table_of, lambda row: pa.Table.from_pylist([row])])
@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_dataset_needs_no_option(name, make):
    (row,) = ExampleTokenizer(TOKENIZER)(make(PUBLIC[name])).to_pylist()
    expected = ["Pong<|end|>", "No<|end|>"][: 1 + ("chosen" in PUBLIC[name])]
    assert [text.strip() for text in scored(TOKENIZER, row)] == expected


@pytest.mark.parametrize("invalid", ["error", "drop"])
@pytest.mark.parametrize(
    ("example", "names"),
    [
        ({"prompt": "a", "completion": "b", "label": False}, ["label"]),
        ({"prompt": "a", "completion": "b", "context": "c"}, ["context"]),
        (chat(U, A, weight=0), ["weight"]),
        (chat(U, A | {"weight": 0.5}), ["weight"]),
        (chat(U, A, images=["a.png"], hint=PROSE, score=1), ["images", "hint"]),
        (chat(U, A, rejected_response="No"), ["rejected_response"]),
        (chat(U, A, note="这句话比几个词要长得多，所以它可能是内容。"), ["note"]),  # noqa: RUF001
        (chat(U, A | {"aside": PROSE}), ["aside"]),
        ({"question": "a", "answer": "1", "choices": ["x", "y"]}, ["choices"]),
        ({"text": "What is 2+2?", "response": "Four"}, ["response"]),
        ({"text": "a", "summary": PROSE}, ["summary"]),
        ({"text": "a", "input_ids": [1], "labels": [-100]}, ["input_ids", "labels"]),
        ({"input_ids": [1, 2], "action_mask": [0, 1], "body": PROSE}, ["action_mask"]),
    ],
)
def test_what_may_matter_is_refused_with_advice_that_works(example, names, invalid):
    table = pa.Table.from_pylist([example])
    with pytest.raises(ValueError, match=r"row 0 .*tokenize does not use") as error:
        ExampleTokenizer(TOKENIZER, invalid=invalid, ignore=["mine"])(table)
    ignore = ast.literal_eval(re.search(r"ignore=(\[.*?\])", str(error.value))[1])
    assert ignore == ["mine", *names]
    assert len(ExampleTokenizer(TOKENIZER, ignore=ignore)(table)) == 1


def test_choosing_a_kind_leaves_the_others_out():
    example = chat(U, A, text="Something else", instruction="Do", output="Done")
    with pytest.raises(ValueError, match="several kinds of example; pass column='text' or"):
        one(example)
    for column, expected in (("text", "Something else"), ("messages", "Pong"), ("output", "Done")):
        assert scored(TOKENIZER, one(example, column=column)) == [f"{expected}<|end|>"]


def test_the_columns_of_ms_swift_are_an_exchange():
    example = {"system": "Be kind", "query": "Ping", "response": "Pong", "history": [["Hi", "Yo"]]}
    system = {"role": "system", "content": "Be kind"}
    assert one(example) == one(chat(system, user("Hi"), assistant("Yo", weight=0), U, A))


def test_a_pair_can_give_its_chosen_side_alone():
    for pair in (PAIR, PUBLIC["HuggingFaceH4/ultrafeedback_binarized"], chat(U, A)):
        assert one(pair, train_on="chosen") == one(chat(U, A))


@pytest.mark.parametrize("question", ["", " "])
def test_an_answer_needs_its_question(question):
    with pytest.raises(ValueError, match="column 'question' is empty"):
        one({"question": question, "answer": "Pong"})


@pytest.mark.parametrize(
    "thought", [A | {"reasoning_content": "hm"}, assistant("<think>hm</think>Pong")]
)
def test_reasoning_that_the_template_drops_needs_train_on(thought):
    example = chat(U, thought, U, thought)
    with pytest.raises(ValueError, match=r'reasoning of message 1.*train_on="each"'):
        one(example, chat_template=QWEN, invalid="drop")
    for train_on, times in (("each", 2), ("assistant", 1), ("last", 1)):
        row = one(example, chat_template=QWEN, train_on=train_on)
        assert "".join(scored(TOKENIZER, row)).count("hm") == times
    assert one(chat(U, A, U, thought), chat_template=QWEN)
