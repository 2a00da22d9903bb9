"""Finds each assistant turn in a rendered conversation, with any template.

First the messages of everyone else are found, by rendering markers in their place. Only the text
between those is then searched for the assistant's header and end of turn, so nothing that a user
or a tool wrote can be taken for an answer.
"""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from .examples import Chat
from .messages import (
    ASSISTANT,
    BadExample,
    Message,
    Refused,
    is_parts,
    other_spellings,
    parsed,
    reasoning_of,
    texts_of,
)
from .template import MARKER, Template, endings_of, marker

TextRange = tuple[int, int]
Slot = tuple[int, Any]  # A message's number, and one text of it.

_OTHER_TEMPLATE = "pass a chat_template= that shows it, or remove it from the data"


class ChatMasks:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._plain_skeleton = functools.lru_cache(1024)(self._render_plain_skeleton)

    def turns(self, chat: Chat, find: bool = True) -> tuple[str, dict[int, TextRange]]:
        """The rendered text, and where each assistant message lies in it, by its number.

        Without `find`, it only checks that the template shows everything.
        """
        messages = list(map(self._template.adapted, chat.messages))
        errors = []
        for spelling in itertools.chain([messages], other_spellings(messages)):
            try:
                return self._turns(spelling, chat.tools, find)
            except BadExample as error:
                errors.append(error)
        raise min(
            errors, key=lambda error: isinstance(error, Refused)
        )  # The one that got furthest.

    def _turns(
        self, messages: list[Message], tools: Any, find: bool
    ) -> tuple[str, dict[int, TextRange]]:
        text = self._template.render(messages, tools)
        others = self._others(text, messages, tools)
        starts = sorted(start for found in others.values() for start, _ in found)
        turns: dict[int, TextRange] = {}
        groups = itertools.groupby(range(len(messages)), lambda i: messages[i]["role"] == ASSISTANT)
        for numbers in (list(numbers) for is_answer, numbers in groups if is_answer):
            begin = max(
                (others[i][-1][1] for i in range(numbers[0])[-1:] if i in others), default=0
            )
            end = next((start for start in starts if start >= begin and start > 0), len(text))
            if end == begin:  # The message before is empty, and so starts here too.
                end = next((start for start in starts if start > begin), len(text))
            turns.update(
                self._cut(text, begin, end, messages, numbers)
                if find
                else ((n, (begin, end)) for n in numbers)
            )
        for number, (start, stop) in turns.items():
            _check_shown(text[start:stop], messages, number)
        for tool in tools or ():
            name = tool.get("function", tool).get("name", "") if isinstance(tool, dict) else ""
            if name and text.count(name) <= sum(text[a:b].count(name) for a, b in turns.values()):
                raise BadExample(f"the chat template leaves out the tools; {_OTHER_TEMPLATE}")
        return text, turns

    # Where the messages of others are

    def _others(self, text: str, messages: list[Message], tools: Any) -> dict[int, list[TextRange]]:
        """For each message that is not the assistant's, the ranges that hold its texts."""
        numbers = [i for i, message in enumerate(messages) if message["role"] != ASSISTANT]
        found = None
        if not tools and all(len(m) == 2 and isinstance(m["content"], str) for m in messages):
            skeleton = self._plain_skeleton(tuple(message["role"] for message in messages))
            found = _align(text, skeleton, [(i, m["content"]) for i, m in enumerate(messages)])
        if found is None:
            marked, slots = _marked(messages, numbers)
            found = _align(text, MARKER.split(self._template.render(marked, tools)), slots)
        if found is None:  # The template rewrites some content, so compare one message at a time.
            found = {i: self._by_difference(text, messages, tools, i) for i in numbers}
        for number in numbers:
            message = messages[number]
            if len(found.get(number, ())) < max(1, len(texts_of(message))) and (
                message["content"] or message["role"] != "system"
            ):
                raise BadExample(
                    f"the chat template leaves out message {number}, of the role "
                    f"{message['role']!r}; {_OTHER_TEMPLATE}"
                )
        return {number: found[number] for number in numbers if found.get(number)}

    def _render_plain_skeleton(self, roles: tuple[str, ...]) -> list[str]:
        messages = [{"role": role, "content": marker(i)} for i, role in enumerate(roles)]
        return MARKER.split(self._template.render(messages))

    def _by_difference(
        self, text: str, messages: list[Message], tools: Any, number: int
    ) -> list[TextRange]:
        marked, slots = _marked(messages, [number])
        pieces = MARKER.split(self._template.render(marked, tools))
        if len(set(pieces[1::2])) < len(slots):
            return []
        start = _common_length(text, pieces[0])
        stop = len(text) - _common_length(text[start:][::-1], pieces[-1][::-1])
        return [(start, stop)] * len(slots)

    # Where the answers are, in the text between those

    def _cut(
        self, text: str, begin: int, end: int, messages: list[Message], numbers: list[int]
    ) -> Iterator[tuple[int, TextRange]]:
        """The turns of consecutive assistant messages, which lie between `begin` and `end`."""
        for number in numbers:
            calls = "tool_calls" in messages[number]
            after_tool = number > 0 and messages[number - 1]["role"] in ("tool", "ipython")
            header, prompted = self._template.opening(after_tool, calls)
            start = _end_of_first(text, endings_of(header), begin, end)
            if start is None and (header.strip() or not text.startswith(header, begin)):
                raise _unclear(number, "starts")
            start = begin + len(header) if start is None else start
            start += len(prompted) * text.startswith(prompted, start, end)

            role = messages[number + 1]["role"] if number + 1 < len(messages) else None
            end_of_turn, rest = self._template.closing(calls, role)
            if role == ASSISTANT:
                stop = _end_of_first(text, [end_of_turn] if end_of_turn else [], start, end)
                stop = text.find(rest, start, end) if stop is None and rest else stop
            elif text.endswith(end_of_turn + rest, start, end):
                stop = end - len(rest)
            else:
                stop = (
                    text.rfind(end_of_turn, start, end) + len(end_of_turn) if end_of_turn else None
                )
            if stop is None or stop < start + len(end_of_turn):
                _check_shown(text[begin:end], messages, number)
                raise _unclear(number, "ends")
            yield number, (start, stop)
            begin = stop - len(end_of_turn)


def _marked(messages: list[Message], numbers: list[int]) -> tuple[list[Message], list[Slot]]:
    """The messages with a marker in place of each text of some, and what each marker stands for."""
    marked, slots = list(messages), list[Slot]()

    def mark(number: int, content: Any) -> str:
        slots.append((number, content))
        return marker(len(slots) - 1)

    for number in numbers:
        content = messages[number]["content"]
        if is_parts(content):
            parts = content if texts_of(messages[number]) else [*content, {"type": "text"}]
            content = [
                part | {"text": mark(number, part.get("text", ""))}
                if part["type"] == "text"
                else part
                for part in parts
            ]
        else:
            content = mark(number, content)
        marked[number] = messages[number] | {"content": content}
    return marked, slots


def _align(text: str, skeleton: list[str], slots: list[Slot]) -> dict[int, list[TextRange]] | None:
    """Where each slot lies, if `text` is the skeleton with the slots' own contents filled in."""
    found: dict[int, list[TextRange]] = {}
    if not text.startswith(skeleton[0]):
        return None
    at = len(skeleton[0])
    for slot, following in zip(skeleton[1::2], skeleton[2::2], strict=True):
        number, content = slots[int(slot)] if int(slot) < len(slots) else (0, None)
        for form in _forms(content):
            if text.startswith(form, at) and text.startswith(following, at + len(form)):
                found.setdefault(number, []).append((at, at + len(form)))
                at += len(form) + len(following)
                break
        else:
            return None
    return found if at == len(text) else None


def _forms(content: Any) -> Iterator[str]:
    if isinstance(content, str):
        yield content
        yield content.strip()
        yield json.dumps(content, ensure_ascii=False)[1:-1]


def _common_length(first: str, second: str) -> int:
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        low, high = (middle, high) if first[:middle] == second[:middle] else (low, middle - 1)
    return low


def _end_of_first(text: str, choices: list[str], begin: int, end: int) -> int | None:
    found = ((text.find(choice, begin, end), choice) for choice in choices)
    return next((at + len(choice) for at, choice in found if at >= 0), None)


def _unclear(number: int, edge: str) -> BadExample:
    return BadExample(
        f"cannot tell where message {number} {edge} in the chat template's text; pass another "
        'chat_template=, or train_on="all"'
    )


def _check_shown(turn: str, messages: list[Message], number: int) -> None:
    """Raise if the template has left out a part of an assistant's message."""
    message = messages[number]
    expected = {"the text": [t.rpartition("</think>")[2].strip() for t in texts_of(message)]}
    # Templates drop the reasoning of earlier turns on purpose: the model never sees it again.
    if all(later["role"] != ASSISTANT for later in messages[number + 1 :]):
        expected["the reasoning"] = [reasoning_of(message)]
    for call in message.get("tool_calls", ()):
        function = call["function"]
        words = re.findall(r"[A-Za-z]{3,}", " ".join(_strings(parsed(function["arguments"]))))
        expected.setdefault("a tool call", []).extend([function["name"], *words[:8]])
    for what, texts in expected.items():
        if not all(text in turn for text in texts):
            raise BadExample(
                f"the chat template leaves out {what} of message {number}; {_OTHER_TEMPLATE}"
            )


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _strings(item)
    elif isinstance(value, str):
        yield value
