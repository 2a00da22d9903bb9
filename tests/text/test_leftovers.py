"""What an example leaves over is harmless, or is refused."""

import ast
import re

import pyarrow as pa
import pytest

from ray_equal_split.text import ExampleTokenizer
from tests.text.scoring import scored
from tests.text.test_dialects import QWEN, A, U, assistant, chat, one, user
from tests.text.test_templates import TOKENIZER

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PROSE = "This is a whole sentence, with more than a few words in it."
NO = assistant("No")
PAIR = {"chosen": [U, A], "rejected": [U, NO]}


@pytest.mark.parametrize("invalid", ["error", "drop"])
@pytest.mark.parametrize(
    ("example", "names"),
    [
        ({"text": "a", "label": 1}, ["label"]),
        ({"prompt": "a", "completion": " b", "context": "c"}, ["context"]),
        (chat(U, A, weight=0), ["weight"]),
        (chat(U, A | {"weight": 0.5}), ["weight"]),
        (chat(U, A, images=["a.png"], hint=PROSE, score=1), ["images"]),
        (chat(U, A, rejected_response="No"), ["rejected_response"]),
        ({"query": "a", "answer": "b", "n": "这句话比几个词要长得多，所以是内容。"}, ["n"]),  # noqa: RUF001
        (chat(U, A, U, answer="Yes"), ["answer"]),
        (chat(U, A, reasoning=PROSE), ["reasoning"]),
        (chat(U, A | {"masked": True}), ["masked"]),
        (chat(U, A | {"skip": 1}), ["skip"]),
        (chat(U, A | {"aside": PROSE}), ["aside"]),
        ({"question": "a", "answer": "1", "choices": ["x", "y"]}, ["choices"]),
        ({"text": "What is 2+2?", "response": "Four"}, ["response"]),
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
    for pair in (PAIR, PAIR | chat(U, A, prompt="Ping"), chat(U, A)):
        assert one(pair, train_on="chosen") == one(chat(U, A))


@pytest.mark.parametrize("question", ["", " "])
def test_an_answer_needs_its_question(question):
    with pytest.raises(ValueError, match="column 'question' is empty"):
        one({"question": question, "answer": "Pong"})
    with pytest.raises(ValueError, match="message 0 is empty"):
        one(chat(user(question), A))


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
