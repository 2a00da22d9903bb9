"""Each kind of example, and each way in which one can be wrong. No cluster."""

import datetime
import json
import pickle

import pyarrow as pa
import pytest
from byte_tokenizer import byte_tokenizer
from tokenizers import processors

from ray_equal_split.text import ExampleTokenizer
from tests.text.scoring import scored, table_of

END = "<|end|>"
TOKENIZER = byte_tokenizer()
BASE = byte_tokenizer()  # As a base model's: no template, and a start token.
BASE.chat_template = None
BASE.add_special_tokens({"bos_token": "<s>"})
BASE.backend_tokenizer.post_processor = processors.TemplateProcessing(
    "<s> $A", special_tokens=[("<s>", BASE.bos_token_id)]
)
NO_TOOLS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}<|end|>{% endfor %}"


def user(text):
    return {"role": "user", "content": text}


def assistant(text, **more):
    return {"role": "assistant", "content": text, **more}


def one(example, tokenizer=TOKENIZER, **options):
    return ExampleTokenizer(tokenizer, **options)(table_of(example)).to_pylist()[0]


CHAT = [user("q1"), assistant("a1"), user("q2"), assistant("a2")]
CALL = {"name": "add", "arguments": {"x": 1}}
SHARE_GPT = [
    {"from": "system", "value": "be brief"},
    {"from": "human", "value": "q"},
    {"from": "gpt", "value": "let me see"},
    {"from": "function_call", "value": json.dumps(CALL)},
    {"from": "observation", "value": "2"},
    {"from": "gpt", "value": "two"},
]
ROUND = "<|turn|>user\nq<|end|><|turn|>assistant\n"
KINDS = [
    ({"text": "a doc", "id": 7}, {}, ["a doc"], "a doc"),
    ({"text": f"ended{END}"}, {}, ["ended"], "ended"),
    ({"body": "a doc"}, {"column": "body"}, ["a doc"], "a doc"),
    ({"messages": CHAT, "prompt": "q1"}, {}, ["a1", "a2"], None),
    ({"messages": json.dumps(CHAT)}, {"train_on": "last"}, ["a2"], None),
    ({"dialog": CHAT}, {"column": "dialog"}, ["a1", "a2"], None),
    ({"messages": [user("q"), assistant("a1", weight=0), *CHAT[2:]]}, {}, ["a2"], None),
    ({"messages": [assistant("hello"), *CHAT[2:]]}, {}, ["hello", "a2"], None),
    ({"conversations": SHARE_GPT}, {}, ["let me see", json.dumps(CALL), "two"], None),
    ({"prompt": "2+2=", "completion": 4}, {}, ["4"], "2+2=4"),
    ({"prompt": "2+2=", "completion": ""}, {}, [""], "2+2="),
    ({"prompt": CHAT[:3], "completion": CHAT[3:]}, {}, ["a2"], None),
    ({"instruction": "q", "input": "", "output": "a"}, {}, ["a"], f"{ROUND}a"),
    ({"input": "q", "output": "a"}, {}, ["a"], f"{ROUND}a"),
    ({"question": "q", "answer": "a", "history": [["h", "old"]]}, {}, ["a"], None),
    ({"input": "q", "output": "a", "text": "q a"}, {"column": "output"}, ["a"], f"{ROUND}a"),
    ({"prompt": "q:", "chosen": "yes", "rejected": "no"}, {}, ["yes", "no"], f"q:yes{END}q:no"),
    ({"chosen": "The sky is blue", "rejected": "The sky is black"}, {}, [" blue", " black"], None),
    ({"chosen": CHAT, "rejected": [*CHAT[:3], assistant("no")]}, {}, ["a2", "no"], None),
    (
        {
            "prompt": "q",
            "chosen": [user("q"), assistant("y")],
            "rejected": [user("q"), assistant("n")],
        },
        {},
        ["y", "n"],
        f"{ROUND}y{END}{ROUND}n",
    ),
    (
        {"conversations": SHARE_GPT[1:2], "chosen": SHARE_GPT[2], "rejected": SHARE_GPT[5]},
        {},
        ["let me see", "two"],
        f"{ROUND}let me see{END}{ROUND}two",
    ),
]


@pytest.mark.parametrize(("example", "options", "answers", "text"), KINDS)
def test_only_the_answers_and_their_end_tokens_are_scored(example, options, answers, text):
    row = one(example, **options, join_prompt=True)
    assert scored(TOKENIZER, row) == [answer + END for answer in answers]
    assert text is None or TOKENIZER.decode(row["input_ids"]) == text + END
    if "chosen" in example:
        first, second = row["part_lengths"]
        assert first + second == len(row["input_ids"])
        assert row["input_ids"][first - 1] == TOKENIZER.eos_token_id


def test_a_table_may_mix_kinds_in_arrows_own_types():
    call = assistant(None, tool_calls=[{"function": CALL}])
    rows = [
        {"text": "doc"},
        {"messages": CHAT},
        {"messages": [user("q"), call]},
        {"chosen": "a b", "rejected": "a c"},
    ]
    table = pa.Table.from_struct_array(pa.array([row | {"id": n} for n, row in enumerate(rows)]))
    examples = pickle.loads(pickle.dumps(ExampleTokenizer(TOKENIZER, keep=["id"])))
    found = examples(pa.concat_tables([table] * 100))
    assert found.column_names == ["input_ids", "labels", "part_lengths", "id"]
    assert found["input_ids"].to_pylist() == [one(row)["input_ids"] for row in rows] * 100
    assert examples(table[:0]).schema == found.schema


def test_train_on_all_scores_the_templates_text():
    row = one({"messages": CHAT}, train_on="all")
    assert row["labels"] == row["input_ids"] == TOKENIZER.apply_chat_template(CHAT)["input_ids"]


def test_a_start_token_is_never_doubled():
    with_start = "{{ bos_token }}" + NO_TOOLS
    for example, options in (
        ({"text": "a"}, {}),
        ({"text": "<s>a"}, {}),
        ({"prompt": "<s>q", "completion": "a"}, {}),
        ({"messages": CHAT}, {"chat_template": with_start}),
    ):
        ids = one(example, BASE, **options)["input_ids"]
        assert ids[0] == BASE.bos_token_id not in ids[1:]
    row = one({"instruction": "Add.", "input": "1 1", "output": "2"}, BASE)
    assert BASE.decode(row["input_ids"]) == f"<s>Add.\n\n1 1\n\n2{END}"
    assert scored(BASE, row) == [f"2{END}"]


def test_the_date_and_the_options_of_a_template():
    template = "{{ strftime_now('%d %b %Y') }} {{ mood }}" + NO_TOOLS
    example = {"messages": CHAT, "chat_template_kwargs": {"mood": "calm"}}
    row = one(example, chat_template=template, today=datetime.date(2020, 2, 3))
    assert TOKENIZER.decode(row["input_ids"]).startswith("03 Feb 2020 calm<user>")


IMAGE = user([{"type": "image"}, {"type": "text", "text": "q"}])
BAD = [
    ({"messages": CHAT[:1]}, {}, "no assistant turn to train on.*train_on"),
    ({"messages": []}, {}, "conversation is empty"),
    (
        {"messages": [{"role": "narrator", "content": "x"}]},
        {},
        "role 'narrator' is unknown; rename",
    ),
    ({"messages": [user(None)]}, {}, "has no content"),
    ({"messages": ["hello"]}, {}, "must be a list of messages"),
    ({"title": "x"}, {}, r"\['title'\] fit no kind.*column="),
    ({"text": "x", "messages": CHAT}, {}, "several kinds.*column='text' or column='messages'"),
    (
        {"conversations": SHARE_GPT},
        {"chat_template": NO_TOOLS},
        "leaves out a tool call of message 3",
    ),
    ({"messages": CHAT, "tools": [CALL]}, {"chat_template": NO_TOOLS}, "leaves out the tools"),
    (
        {"messages": [user("q"), assistant("a", reasoning_content="hm")]},
        {"chat_template": NO_TOOLS},
        "leaves out the reasoning.*chat_template=",
    ),
    ({"messages": [IMAGE, assistant("a")]}, {}, "leaves out parts of type 'image'"),
    (
        {"messages": CHAT, "system": "be brief"},
        {"chat_template": NO_TOOLS.replace("messages", "messages if m.role != 'system'")},
        "leaves out message 0, of the role 'system'",
    ),
    ({"messages": CHAT}, {"chat_template": "{{ raise_exception('no') }}"}, "refuses it.*no"),
    ({"messages": CHAT}, {"tokenizer": BASE}, "has no chat template; pass chat_template="),
]


@pytest.mark.parametrize(("example", "options", "message"), BAD)
def test_a_bad_example_names_its_row_or_is_dropped_and_counted(example, options, message, warned):
    table, options = (
        table_of({"text": "fine", "id": 0}, example | {"id": 1}),
        {"tokenizer": TOKENIZER} | options,
    )
    with pytest.raises(ValueError, match=f'^row 1 .*{message}.*invalid="drop"'):
        ExampleTokenizer(**options)(table.drop_columns("id"))
    dropping = ExampleTokenizer(**options, invalid="drop", keep=["id"])
    assert (dropping(table)["id"].to_pylist(), dropping.dropped) == (["0"], 1)
    assert "left out 1 of 2 examples" in warned.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_on": "user"}, "train_on must be one of"),
        ({"keep": "id"}, "keep takes a list"),
        ({"keep": ["id"]}, r"keep names \['id'\], but the columns are"),
        ({"keep": ["labels"]}, "which tokenize writes itself"),
        ({"chat_template": "chatml"}, "the template's text, not a name"),
        ({"tokenizer": str.split}, "fast tokenizers"),
        ({"trian_on": "all"}, "trian_on"),
    ],
)
def test_a_bad_option_is_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        one({"text": "a"}, **options)
