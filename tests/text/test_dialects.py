"""Examples in other tools' formats: everything is used, or named. No cluster."""

import copy
import json
import random
from dataclasses import replace

import pyarrow as pa
import pytest

from ray_equal_split.cli import main
from ray_equal_split.text import ExampleTokenizer
from tests.corpus.files import corpus_of, rows_of, tokenized
from tests.text.scoring import scored, table_of
from tests.text.test_templates import FOLDER, STOCK, TOKENIZER, TOOL, examples_for, may_refuse

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

QWEN = (FOLDER / "qwen3.jinja").read_text(encoding="utf-8")


def user(content, **more):
    return {"role": "user", "content": content, **more}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def chat(*messages, **more):
    return {"messages": list(messages), **more}


def call(arguments):
    return {"type": "function", "function": {"name": "f", "arguments": arguments}}


def one(example, **options):
    return ExampleTokenizer(TOKENIZER, **options)(table_of(example)).to_pylist()[0]


U, A = user("Ping"), assistant("Pong")
CALLED = [U, assistant("", tool_calls=[call({"x": 1})]), {"role": "tool", "content": "2"}, A]
CALL_TEXT = '{"name": "f", "arguments": {"x": 1}}'
GO_ON = [user("Tell"), assistant("Once"), user("Go on")]
SIDES = {side: [assistant("So"), user("Go on"), assistant(side)] for side in ("chosen", "rejected")}
SAME = {
    "exchanges": (
        {"conversation": [{"assistant": "Pong", "human": "Ping", "system": "", "id": 1}] * 2},
        chat(U, A, U, A),
    ),
    "value parts": (chat(user([{"type": "text", "value": "Ping"}]), A), chat(U, A)),
    "content parts": (chat(U, assistant([{"type": "text", "content": "Pong"}])), chat(U, A)),
    "reasoning part": (
        chat(
            U, assistant([{"type": "reasoning", "value": "hm"}, {"type": "text", "text": "Pong"}])
        ),
        chat(U, assistant("Pong", reasoning_content="hm")),
    ),
    "call part": (
        chat(U, assistant([{"type": "tool_call", "value": CALL_TEXT}]), *CALLED[2:]),
        chat(*CALLED),
    ),
    "use and result parts": (
        chat(
            U,
            assistant([{"type": "tool_use", "id": "a", "name": "f", "input": {"x": 1}}]),
            user([{"type": "tool_result", "tool_use_id": "a", "content": "2"}]),
            A,
        ),
        chat(*CALLED),
    ),
    "call roles": (
        chat(
            U, {"role": "tool_call", "content": CALL_TEXT}, CALLED[2] | {"role": "tool_response"}, A
        ),
        chat(*CALLED),
    ),
    **{
        flag: (chat(U, A | {flag: value}, U, A), chat(U, A | {"weight": 0}, U, A))
        for flag, value in {"loss": False, "loss_mask": 0, "train": False, "loss_weight": 0}.items()
    },
    "functions": (chat(U, A, functions=[TOOL["function"]]), chat(U, A, tools=[TOOL])),
    "context": (
        {"question": "Who?", "context": "Ada.", "answer": "Ada"},
        chat(user("Who?\n\nAda."), assistant("Ada")),
    ),
    "letter case": ({"Question": "Ping", "ANSWER": "Pong"}, chat(U, A)),
    "not a number": ({"instruction": "Ping", "input": float("nan"), "output": "Pong"}, chat(U, A)),
    "repeated prompt": (
        {"prompt": "Q: 2+2? A:", "chosen": "Q: 2+2? A: 4", "rejected": "Q: 2+2? A: 5"},
        {"prompt": "Q: 2+2? A:", "chosen": " 4", "rejected": " 5"},
    ),
    "lists as Python": (
        {"chosen": str([U, A]), "rejected": str([U, assistant("No")])},
        {"chosen": [U, A], "rejected": [U, assistant("No")]},
    ),
    "end token and line break": ({"text": "a<|end|>\n"}, {"text": "a"}),
    "bookkeeping": (chat(U, A, id=7, source="web", prompt="Ping"), chat(U, A)),
}


@pytest.mark.parametrize("case", SAME)
def test_another_spelling_gives_the_same_tokens(case):
    given, usual = SAME[case]
    assert one(given, chat_template=QWEN) == one(usual, chat_template=QWEN)


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gptoss"])
def test_arguments_as_json_text_give_the_tokens_of_the_object(name):
    rows = (chat(U, assistant("", tool_calls=[call(a)])) for a in ('{"x": "é"}', {"x": "é"}))
    as_text, as_object = examples_for(name)(table_of(*rows)).to_pylist()
    assert as_text == as_object


def test_a_prompt_is_kept_although_the_sides_repeat_its_last_words():
    row = one({"prompt": GO_ON, **SIDES})
    assert TOKENIZER.decode(row["input_ids"]).count("Once") == 2


def test_a_completion_goes_on_with_the_turn_that_its_prompt_began():
    row = one({"prompt": [U, assistant("It is")], "completion": [assistant(" blue.")]})
    assert row["input_ids"] == one(chat(U, assistant("It is blue.")))["input_ids"]
    assert scored(TOKENIZER, row) == [" blue.<|end|>"]


def test_an_answer_that_is_json_is_text():
    row = one({"question": "Where?", "answer": '{"from": "Oslo"}'})
    assert scored(TOKENIZER, row) == ['{"from": "Oslo"}<|end|>']


def test_rename_meets_a_dialect():
    pair = {"chosen": " b", "rejected": " c"}
    assert one({"query": "a", **pair}, rename={"query": "prompt"}) == one({"prompt": "a", **pair})
    dialog = [{"who": "me", "says": "Ping"}, {"who": "assistant", "says": "Pong"}]
    rename = {"dialog": "messages", "who": "role", "says": "content", "me": "user"}
    assert one({"dialog": dialog}, rename=rename) == one(chat(U, A))


def test_split_special_tokens_is_for_documents():
    end = TOKENIZER.eos_token_id
    assert one({"text": "a<|end|>b"})["input_ids"].count(end) == 2
    assert one({"text": "a<|end|>b"}, split_special_tokens=True)["input_ids"].count(end) == 1
    with pytest.raises(ValueError, match="split_special_tokens is for documents"):
        one(chat(U, A), split_special_tokens=True)


def test_advice_keeps_the_data():
    with pytest.raises(ValueError, match="pass column='text' or column='output'") as raised:
        one({"text": "a", "instruction": "b", "output": "c"})
    assert "drop" not in str(raised.value)


def test_messages_whose_items_are_json():
    items = pa.array(map(json.dumps, (U, A)), pa.json_())
    table = pa.table({"messages": pa.ListArray.from_arrays([0, 2], items)})
    assert ExampleTokenizer(TOKENIZER)(table).to_pylist() == [one(chat(U, A))]


ANSWERS = ["4", "0.5", "3.10", "1e3", "true", "18446744073709551616"]
LINES = [f'{{"question": "q", "answer": {answer}}}' for answer in ANSWERS]
AS_WRITTEN = {
    "a.jsonl": ("\n".join(LINES), ANSWERS),
    "a.json": (f"[{', '.join(LINES[:3])}]", ANSWERS[:3]),
    "whole.jsonl": (LINES[0], ["4"]),
    "a.csv": ("Question,Answer\nq,4\nq,3.10\n", ["4", "3.10"]),
    "b.csv": ("question,answer\nq,TRUE\nq,false\n", ["TRUE", "false"]),
    "c.csv": ("question,answer\nq,4.0\nq,5\n", ["4.0", "5"]),
}


@pytest.mark.parametrize("name", AS_WRITTEN)
def test_a_job_and_plan_learn_a_value_as_the_file_spells_it(name, tmp_path, capsys):
    content, answers = AS_WRITTEN[name]
    (path := tmp_path / name).write_text(content)
    rows = rows_of(tokenized(corpus_of(path, shuffle=False), TOKENIZER))
    assert [scored(TOKENIZER, row) for row in rows] == [[f"{a}<|end|>"] for a in answers]
    TOKENIZER.save_pretrained(tmp_path / "model")
    flags = ["--tokenizer", str(tmp_path / "model"), "--max-length", "99", "--show", "9"]
    assert main(["plan", str(path), *flags]) == 0
    shown = capsys.readouterr().out
    assert all(f"[[{answer}<|end|>]]" in shown for answer in answers)


def test_files_that_differ_in_their_numbers_keep_them(tmp_path):
    for number, line in enumerate(LINES[:2]):
        (tmp_path / f"{number}.jsonl").write_text(line)
    rows = rows_of(tokenized(corpus_of(tmp_path, shuffle=False), TOKENIZER))
    assert [scored(TOKENIZER, row) for row in rows] == [["4<|end|>"], ["0.5<|end|>"]]


def test_half_a_character_is_one_bad_example(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"text": "a"}\n{"text": "\\ud83d"}\n{"text": "b"}')
    corpus = corpus_of(path, shuffle=False)
    with pytest.warns(match="left out 1 of 3"):
        assert len(rows_of(tokenized(corpus, TOKENIZER, invalid="drop"))) == 2
    with pytest.raises(ValueError, match=r"a\.jsonl: row 1: its text has half of a character"):
        rows_of(tokenized(corpus, TOKENIZER))


class Words:
    """Makes a conversation with a word of its own in every field, and records where each is."""

    def __init__(self, seed):
        self.rng, self.fields = random.Random(seed), {}

    def __call__(self, field):
        count = len(self.fields)
        word = self.rng.choice([f"w{count}x", f"слово{count}я", f"词{count}语"])
        self.fields[word] = field
        return word

    def number(self, field):
        self.fields[str(number := 770_001 + 1010 * len(self.fields))] = field
        return number

    def maybe(self, share=0.15):
        return self.rng.random() < share

    def content(self):
        if not self.maybe(0.3):
            return self("content")
        key = self.rng.choice(["text", "value", "content"])
        parts = [{"type": "text", key: self("content")} for _ in range(self.rng.randint(1, 3))]
        if self.maybe():
            parts[0]["note"] = [self("note")]
        if self.maybe(0.1):
            parts.append({"type": "poem", "verse": [self("verse")]})
        return parts

    def message(self, role):
        return {"role": role, "content": self.content()} | self.extra("mood")

    def extra(self, name):
        return {name: f"It is {self(name)}."} if self.maybe() else {}

    def calls(self):
        def made():
            arguments = {"a": self("argument"), "n": self.number("argument")}
            text = json.dumps(arguments) if self.maybe(0.5) else arguments
            function = {"name": f"f{self.number('call')}", "arguments": text}
            return {"type": "function", "id": "abcdef123", "function": function} | self.extra("why")

        found = [made() for _ in range(self.rng.randint(1, 3))]
        said = self("content") if self.maybe(0.3) else ""
        results = ({"role": "tool", "tool_call_id": "abcdef123"} for _ in found)
        return [assistant(said, tool_calls=found), *(r | {"content": self("r")} for r in results)]

    def example(self):
        messages = [self.message("system")] if self.maybe(0.3) else []
        for _ in range(self.rng.randint(1, 2)):
            messages += [self.message("user"), *(self.calls() if self.maybe(0.3) else ())]
            messages.append(self.message("assistant"))
        messages[-1] |= self.extra("reasoning_content")
        return {"messages": messages} | self.extra("options") | self.extra("system")


def is_beyond(name, example):
    """Whether the example has something that this template may have no way to show."""
    messages = example["messages"]
    calls = [message for message in messages if "tool_calls" in message]
    has = {
        "system": "system" in example or messages[0]["role"] == "system",
        "reasoning field": "reasoning_content" in messages[-1],
        "tools": calls,
    }
    is_rare = any(call["content"] or len(call["tool_calls"]) > 1 for call in calls)
    is_rare |= '"poem"' in json.dumps(example)
    if name.startswith(("gemma3", "llava_next")):  # They may show only one part of a message.
        is_rare |= any(isinstance(m["content"], list) and m["content"][1:] for m in messages)
    return is_rare or any(has[case] and may_refuse(name, case) for case in has)


@pytest.mark.parametrize("name", STOCK)
@pytest.mark.slow
def test_each_word_is_in_the_tokens_or_its_field_is_named(name):
    examples, valid = examples_for(name), 0
    for seed in range(30):
        words = Words(f"{name}/{seed}")
        example, said = words.example(), ""
        try:
            try:
                (row,) = examples(table_of(example)).to_pylist()
            except ValueError as error:
                if not examples.leftovers.names:
                    raise
                said, told = str(error), copy.copy(examples)
                vars(told).update(
                    vars(examples),
                    options=replace(examples.options, ignore=examples.leftovers.names),
                )
                (row,) = told(table_of(example)).to_pylist()
        except ValueError as error:
            assert "template" in str(error) and is_beyond(name, example), (seed, error)
            continue
        valid += 1
        text = TOKENIZER.decode(row["input_ids"])
        for word, field in words.fields.items():
            is_shown = word in text or json.dumps(word)[1:-1] in text
            assert is_shown or repr(field) in said, (seed, word, field)
    assert valid >= 3


def test_an_exchange_is_read_whole_or_refused():
    exchange = {"system": "Be kind", "input": "Ping", "output": "Pong"}
    names = {"input": "user", "output": "assistant"}
    expected = one(chat({"role": "system", "content": "Be kind"}, U, A))
    assert one(chat(exchange), rename=names) == expected
    assert one(chat(exchange | {"hint": "x"}), rename=names, ignore=["hint"]) == expected
    for other, rename in [({}, {}), ({"hint": "x"}, names), ({"gpt": "x"}, names)]:
        with pytest.raises(ValueError, match="each with role and content"):
            one(chat(exchange | other), rename=rename)


def test_rows_that_are_single_messages_are_told_so():
    with pytest.raises(ValueError, match="it is one message, and a row must hold a whole"):
        one(U)
