"""Checks that a rendered text shows all that was parsed, since a template can drop anything."""

import json
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from ..errors import BadExample, LostReasoning
from ..parse.messages import ASSISTANT, Message, reasoning_of, texts_of
from .spellings import is_object

_SCALAR = re.compile(r"(?<![A-Za-z_\d.])(?:-?\d+(?:\.\d+)?(?:e[-+]?\d+)?|true|false)", re.I)
_THINK_TAG = re.compile(r"</?think>")
_WORD = re.compile(r"\w+")


def left_out(what: str) -> BadExample:
    return BadExample(
        f"the chat template leaves out {what}; pass a chat_template= that shows it, or remove it "
        "from the data"
    )


def _said_and_thought(message: Message) -> tuple[list[str], list[str]]:
    texts, reasoning = list[str](), list(set(reasoning_of(message)))
    for text in texts_of(message):
        thought, _, said = text.rpartition("</think>")
        before, _, thought = (
            thought.partition("<think>") if "<think>" in thought else ("", "", thought)
        )
        texts += before, said
        reasoning += _THINK_TAG.split(thought)
    return [text.strip() for text in texts], [text.strip() for text in reasoning]


def shows_reasoning(turn: str, message: Message) -> bool:
    content = message["content"]
    is_bare = len(message) == 2 and isinstance(content, str) and "</think>" not in content
    return is_bare or _shows(turn, _said_and_thought(message)[1])


def check_answer(turn: str, messages: list[Message], number: int) -> None:
    """Raise if `turn` lacks a part of the assistant's message with this number."""
    message = messages[number]
    if not _shows(turn, _said_and_thought(message)[0]):
        raise left_out(f"the text of message {number}")
    # Templates drop the reasoning of earlier turns on purpose: the model never sees it again.
    if not shows_reasoning(turn, message):
        later = (messages[n]["role"] for n in range(number + 1, len(messages)))
        if ASSISTANT not in later:
            raise LostReasoning(*left_out(f"the reasoning of message {number}").args)
    if functions := [call["function"] for call in message.get("tool_calls", ())]:
        values = [[function["name"], function["arguments"]] for function in functions]
        as_python = any(_is_python(turn, arguments) for _, arguments in values)
        if as_python or not _shows(turn, _leaves(values)):
            raise left_out(f"a tool call of message {number}, or one of its arguments")


def check_rewritten(shown: str, message: Message, number: int, template: str) -> None:
    """Raise if a message that the template has rewritten into `shown` has lost something.

    A word that the template itself holds, such as `/no_think`, is one that it means to take out.
    """
    content = message["content"]
    if is_object(content):
        is_whole = _shows(shown, _leaves(content)) and not _is_python(shown, content)
    else:
        words = set(_WORD.findall(" ".join(texts_of(message)))) - set(_WORD.findall(shown))
        is_whole = _shows(shown, (word for word in words if word not in template))
    if not is_whole:
        raise left_out(f"some of message {number}, of the role {message['role']!r}")


def check_tools(text: str, answers: Iterable[str], tools: list[Any]) -> list[str]:
    """Raise if a tool is not named outside the `answers`. Returns the keys of lost descriptions."""
    answers = list(answers)
    for tool in tools:
        function = tool["function"] if isinstance(tool.get("function"), dict) else tool
        name = str(function.get("name", ""))
        if name and _count(text, name) <= sum(_count(answer, name) for answer in answers):
            raise left_out("the tools")
    described = {line.strip() for found in _descriptions(tools) for line in found.splitlines()}
    return [] if _shows(text, described) else ["description"]


def _descriptions(value: Any) -> Iterator[str]:
    if isinstance(value, dict) and isinstance(value.get("description"), str):
        yield value["description"]
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _descriptions(item)


def _leaves(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _leaves(item)
    elif value is not None:
        yield value


def _is_python(text: str, value: Any) -> bool:
    """Whether the template has printed JSON as Python does, with other quotes and `True`."""
    printed = str(value) if isinstance(value, dict | list) else ""
    return bool(printed) and printed in text and printed != json.dumps(value, default=str)


def _shows(text: str, values: Iterable[Any]) -> bool:
    """Whether each of the strings, numbers and booleans is in `text` as often as it is given."""
    strings, scalars = Counter[str](), Counter[str]()
    for value in values:
        if isinstance(value, int | float) and _SCALAR.fullmatch(str(value)):
            scalars[str(value).lower()] += 1
        elif value != "":
            strings[str(value)] += 1
    if scalars and scalars - Counter(map(str.lower, _SCALAR.findall(text))):
        return False
    at = 0  # Values mostly come in order, so going on from the last one keeps the search linear.
    for value, times in strings.items():
        if times == 1 and (found := text.find(value, at)) >= 0:
            at = found
        elif _count(text, value) < times:
            return False
    return True


def _count(text: str, value: str) -> int:
    """How often `value` is in `text`: as it is, or escaped as some template does it."""
    escaped = json.dumps(value, ensure_ascii=False)[1:-1]
    plain = json.dumps(value)[1:-1]
    twice = json.dumps(escaped, ensure_ascii=False)[1:-1]
    in_single_quotes = escaped.replace('\\"', '"').replace("'", "\\'")
    forms = {value, escaped, plain, twice, repr(value)[1:-1], in_single_quotes}
    return max(text.count(form) for form in forms)
