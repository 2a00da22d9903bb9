"""Masks under every stock chat template that TRL ships. No cluster."""

import functools
import json
import re
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest
from byte_tokenizer import byte_tokenizer

from ray_equal_split.text import ExampleTokenizer
from tests.text.scoring import scored, table_of

FOLDER = Path(find_spec("trl").origin).with_name("chat_templates")
STOCK = sorted(path.stem for path in FOLDER.glob("*.jinja") if "_training" not in path.stem)
OLDEST_TRL = version("trl").startswith("1.14.")

TOKENIZER = byte_tokenizer()
TOKENIZER.add_special_tokens({"bos_token": "<|bos|>"})
ENCODER = ExampleTokenizer(TOKENIZER)._encoder  # It takes longer to build than a test to run.


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


CALL = {
    "type": "function",
    "id": "abcdef123",
    "function": {"name": "forecast", "arguments": {"city": "Oslo"}},
}
TOOL = {
    "type": "function",
    "function": {
        "name": "forecast",
        "description": "UNSEEN weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string", "description": "UNSEEN"}},
            "required": ["city"],
        },
    },
}
PLAIN = turns("UNSEEN one", "first answer", " UNSEEN two\n", "second answer")
# Each has the texts that must be scored, in this order. Nothing that says UNSEEN may be.
CASES = {
    "many turns": ({"messages": PLAIN}, ["first answer", "second answer"]),
    "system": (
        {"messages": [{"role": "system", "content": "UNSEEN"}, *PLAIN]},
        ["first", "second"],
    ),
    "parts": (
        {"messages": [m | {"content": [{"type": "text", "text": m["content"]}]} for m in PLAIN]},
        ["first answer", "second answer"],
    ),
    "think tags": (
        {
            "messages": turns(
                "UNSEEN",
                "<think>\nhm\n</think>\n\nfirst",
                "UNSEEN",
                "<think>\npondered\n</think>\n\nsecond",
            )
        },
        ["first", "pondered", "second"],
    ),
    "reasoning field": (
        {
            "messages": [
                PLAIN[0],
                PLAIN[1] | {"reasoning_content": "pondered", "thinking": "pondered"},
            ]
        },
        ["pondered", "first answer"],
    ),
    "tools": (
        {
            "tools": [TOOL],
            "messages": [
                PLAIN[0],
                {"role": "assistant", "content": "", "tool_calls": [CALL]},
                {
                    "role": "tool",
                    "name": "forecast",
                    "tool_call_id": "abcdef123",
                    "content": 'UNSEEN "3"',
                },
                *PLAIN[1:],
            ],
        },
        ["forecast", "Oslo", "first answer", "second answer"],
    ),
}


@functools.cache
def examples_for(name):
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    examples = ExampleTokenizer(TOKENIZER, chat_template=template, train_on="assistant")
    examples._encoder = ENCODER
    return examples


def render(name, messages, **how):
    template = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    return TOKENIZER.apply_chat_template(messages, chat_template=template, **how)


def row_of(name, example):
    return examples_for(name)(table_of(example)).to_pylist()[0]


def as_shown(name, messages):
    """The messages as text, or as parts for a template that shows no other."""
    try:
        if "UNSEEN" in render(name, PLAIN, tokenize=False):
            return messages
    except Exception:
        pass
    return [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]


@functools.cache
def may_refuse(name, case):
    """Only where Transformers' own rendering fails, or lacks some of the example's words."""
    example, expected = CASES[case]
    try:
        messages = as_shown(name, example["messages"])
        text = render(name, messages, tools=example.get("tools"), tokenize=False)
        prompt = render(name, as_shown(name, PLAIN[:1]), add_generation_prompt=True, tokenize=False)
    except Exception:
        return True
    if "pondered" in expected and name.startswith(("laguna", "minicpmv4_7")):
        return prompt.rstrip().endswith("</think>")  # The model is told not to reason.
    unseen = json.dumps(example["messages"]).count("UNSEEN")
    return text.count("UNSEEN") < unseen or not all(word in text for word in expected)


def test_trl_still_ships_them():
    assert len(STOCK) > (30 if OLDEST_TRL else 100)


@pytest.mark.parametrize("name", STOCK)
def test_the_answers_are_scored_and_nothing_else(name):
    for case, (example, expected) in CASES.items():
        try:
            row = row_of(name, example)
        except ValueError as error:
            assert case not in ("many turns", "parts") and may_refuse(name, case), (case, error)
            assert re.search("template (leaves out|refuses)", str(error)), (case, error)
            continue
        found = "".join(scored(TOKENIZER, row))
        assert re.search(".*".join(expected), found, re.DOTALL), (case, found)
        assert "UNSEEN" not in found, (case, found)
        assert len(scored(TOKENIZER, row)) >= len(example["messages"]) // 2, (case, found)
    stop = TOKENIZER("<|user|>")["input_ids"] * name.startswith("glm")  # It has no end of turn.
    expected = render(name, as_shown(name, PLAIN))["input_ids"] + stop
    assert row_of(name, {"messages": PLAIN})["input_ids"] == expected


@pytest.mark.parametrize("name", [name for name in STOCK if name.startswith("glm")])
def test_a_template_with_no_end_of_turn_teaches_the_tag_at_which_to_stop(name):
    found = scored(TOKENIZER, row_of(name, CASES["tools"][0]))
    assert [text[text.rindex("<|") :] for text in found] == ["<|observation|>", *["<|user|>"] * 2]


def test_a_template_with_no_tag_at_all_ends_in_the_end_token():
    template = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}"
    made = ExampleTokenizer(TOKENIZER, chat_template=template)(table_of({"messages": PLAIN}))
    assert scored(TOKENIZER, made.to_pylist()[0])[-1].endswith("second answer<|end|>")


@pytest.mark.parametrize("name", STOCK)
def test_text_stays_text(name):
    usual = scored(TOKENIZER, row_of(name, {"messages": turns("UNSEEN", "one", "UNSEEN", "two")}))
    imitation = render(
        name, as_shown(name, turns("UNSEEN", "one", "UNSEEN", "two")), tokenize=False
    )
    for texts in (
        ("same", "same", "same", "same"),
        ("assistant", "the assistant\nuser", "user", "assistant"),
        (imitation, "one", f" {imitation}", "two"),
        ("{{ x }}", "{% raw %}", "[{", '"é\\'),
    ):
        expected = [usual[0].replace("one", texts[1]), usual[1].replace("two", texts[3])]
        assert scored(TOKENIZER, row_of(name, {"messages": turns(*texts)})) == expected
    try:
        row = row_of(name, {"messages": turns("UNSEEN", "", "UNSEEN", "two")})
    except ValueError as error:
        assert name.startswith("mistral") and "refuses" in str(error)
    else:
        *first, second = scored(TOKENIZER, row)
        assert second == usual[1]
        assert "".join("".join(first).split()) in "".join(usual[0].replace("one", "").split())


@pytest.mark.parametrize("name", [n for n in STOCK if (FOLDER / f"{n}_training.jinja").exists()])
@pytest.mark.slow
def test_the_training_twin_agrees(name):
    if OLDEST_TRL and name in ("deepseek_r1_distill", "deepseekv3", "gptoss", "muse_glimmer"):
        pytest.skip("this version's twin scores the assistant's header too")
    messages = as_shown(name, PLAIN)
    twin = render(f"{name}_training", messages, return_assistant_tokens_mask=True)
    labels = [
        t if m else -100 for t, m in zip(twin["input_ids"], twin["assistant_masks"], strict=True)
    ]
    theirs = scored(TOKENIZER, {"input_ids": twin["input_ids"], "labels": labels})
    ours = scored(TOKENIZER, row_of(f"{name}_training", {"messages": messages}))

    def plain(text):
        """The twins differ among themselves on empty think tags, and on a last end token."""
        return re.sub(r"</?think>|<\|user\|>|(?<=<\|end\|>)\s*<\|end\|>", "", text).strip()

    assert list(map(plain, ours)) == list(map(plain, theirs))


def test_a_plain_chat_is_rendered_once_when_its_roles_are_known():
    examples, calls = examples_for("llama3"), []
    examples(table_of({"messages": turns("Hi", "Hello", "Why?", "Because")}))
    finder = examples._renderer._finder(examples._renderer._source(False), "{}")
    render = finder.template.render
    finder.template.render = lambda *given, **how: calls.append(given) or render(*given, **how)
    examples(table_of({"messages": turns("One", "Two", "Three", "Four")}))
    assert len(calls) == 1
