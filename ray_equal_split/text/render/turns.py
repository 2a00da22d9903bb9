"""Finds each assistant turn in a rendered conversation, with any template.

First the messages of everyone else are found, by rendering markers in their place. Only the text
between those is then searched for the assistant's header and end of turn, so nothing that a user
or a tool wrote can be taken for an answer.
"""

import bisect
import functools
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ..errors import BadExample, Refused
from ..parse.messages import ASSISTANT, Message, is_parts, texts_of
from ..parse.values import common_length
from .shown import check_answer, check_rewritten, check_tools, left_out
from .spellings import other_spellings, tool_spellings
from .template import MARKER, Template, endings_of, marker

TextRange = tuple[int, int]
Slot = tuple[int, Any]  # A message's number, and one text of it.

_EDGE = 64
_TOOLS = ("tool", "ipython")


class ChatText(NamedTuple):
    """A rendered conversation."""

    text: str
    turns: dict[int, TextRange]  # Where each assistant message lies, by its number.
    lost: list[str]  # Keys of the tools whose values the template leaves out.


class _Frame(NamedTuple):
    """What a template puts around the texts of plain messages with certain roles."""

    between: list[str]  # Before each text, and after the last.
    margins: dict[int, tuple[int, int]]  # How far each answer's turn reaches beyond its text.
    prompted: tuple[str, ...]  # An answer that begins so may begin with the generation prompt.


class TurnFinder:
    """Renders conversations with one template, and checks that nothing of them is lost."""

    def __init__(self, template: Template) -> None:
        self.template = template

        self._frame = functools.lru_cache(1024)(self._find_frame)

    def lay_out(self, messages: list[Message], tools: Any, find: bool = True) -> ChatText:
        """Without `find`, a turn's range is all that lies between the other messages."""
        if not tools and self.template.takes_text and is_plain(messages):
            text = self.template.render(messages)
            frame = self._frame(tuple([message["role"] for message in messages]))
            if frame and (turns := _in_frame(text, messages, frame)):
                return ChatText(text, turns, [])
        messages = list(map(self.template.adapted, messages))
        errors = []
        for spelled_tools in tool_spellings(tools):
            for spelling in itertools.chain([messages], other_spellings(messages)):
                try:
                    return self._lay_out(spelling, spelled_tools, find)
                except BadExample as error:
                    errors.append(error)
        # A spelling that the template took got further than one that it refused.
        raise min(errors, key=lambda error: isinstance(error, Refused))

    def _lay_out(self, messages: list[Message], tools: Any, find: bool) -> ChatText:
        text = self.template.render(messages, tools)
        others = self._others(text, messages, tools)
        starts = sorted(start for found in others.values() for start, _ in found)
        turns: dict[int, TextRange] = {}
        groups = itertools.groupby(range(len(messages)), lambda i: messages[i]["role"] == ASSISTANT)
        for numbers in (list(numbers) for is_answer, numbers in groups if is_answer):
            begin = others[numbers[0] - 1][-1][1] if numbers[0] - 1 in others else 0
            # The message before may be empty, and so start at `begin` too.
            after = bisect.bisect_right(starts, begin)
            end = starts[after] if after < len(starts) else len(text)
            turns.update(
                self._cut(text, begin, end, messages, numbers)
                if find
                else ((n, (begin, end)) for n in numbers)
            )
        for number, (start, stop) in turns.items():
            check_answer(text[start:stop], messages, number)
        answers = (text[start:stop] for start, stop in set(turns.values()))
        return ChatText(text, turns, check_tools(text, answers, tools) if tools else [])

    def _find_frame(self, roles: tuple[str, ...]) -> _Frame | None:
        """The frame, if the template shows each text once, in order. It saves a search."""
        if any(first == second == ASSISTANT for first, second in itertools.pairwise(roles)):
            return None
        # In upper case, so that the search for the turns does not take them for its own markers.
        words = [marker(number).upper() for number in range(len(roles))]
        probes = [{"role": role, "content": word} for role, word in zip(roles, words, strict=True)]
        try:
            text, turns, _ = self._lay_out(probes, None, find=True)
        except BadExample:
            return None
        skeleton = re.split(MARKER.pattern, text, flags=re.IGNORECASE)
        if skeleton[1::2] != list(map(str, range(len(roles)))):
            return None
        margins, prompted = {}, set()
        for number, (start, stop) in turns.items():
            before, _, after = text[start:stop].partition(words[number])
            margins[number] = len(before), len(after)
            after_tool = number > 0 and roles[number - 1] in _TOOLS
            prompted.add(self.template.opening(after_tool, False).prompted[:1])
        return _Frame(skeleton[::2], margins, tuple(prompted - {""}))

    # Where the messages of others are

    def _others(self, text: str, messages: list[Message], tools: Any) -> dict[int, list[TextRange]]:
        """For each message that is not the assistant's, the ranges that hold its texts."""
        numbers = [i for i, message in enumerate(messages) if message["role"] != ASSISTANT]
        marked, slots = _marked(messages, numbers)
        found = _align(text, MARKER.split(self.template.render(marked, tools)), slots)
        rewritten = found is None
        if found is None:  # The template rewrites some content, so compare one message at a time.
            found = {i: self._by_difference(text, messages, tools, i) for i in numbers}
        for number in numbers:
            message, ranges = messages[number], found.get(number, [])
            needed = max(1, len(texts_of(message)))
            if len(ranges) < needed and (message["content"] or message["role"] != "system"):
                raise left_out(f"message {number}, of the role {message['role']!r}")
            if rewritten and ranges:
                # The comparison can take some of a content's own edges for the template's.
                shown = text[max(0, ranges[0][0] - _EDGE) : ranges[0][1] + _EDGE]
                check_rewritten(shown, message, number, self.template.source)
        return {number: found[number] for number in numbers if found.get(number)}

    def _by_difference(
        self, text: str, messages: list[Message], tools: Any, number: int
    ) -> list[TextRange]:
        marked, slots = _marked(messages, [number])
        pieces = MARKER.split(self.template.render(marked, tools))
        if len(set(pieces[1::2])) < len(slots):
            return []
        start = common_length(text, pieces[0])
        stop = len(text) - common_length(text[start:][::-1], pieces[-1][::-1])
        return [(start, stop)] * len(slots)

    # Where the answers are, in the text between those

    def _cut(
        self, text: str, begin: int, end: int, messages: list[Message], numbers: list[int]
    ) -> Iterator[tuple[int, TextRange]]:
        """The turns of consecutive assistant messages, which lie between `begin` and `end`."""
        for number in numbers:
            calls = "tool_calls" in messages[number]
            after_tool = number > 0 and messages[number - 1]["role"] in _TOOLS
            header, prompted = self.template.opening(after_tool, calls)
            start = _end_of_first(text, endings_of(header), begin, end)
            if start is None and (header.strip() or not text.startswith(header, begin)):
                raise _unclear(number, "starts")
            start = begin + len(header) if start is None else start
            start += len(prompted) * text.startswith(prompted, start, end)

            role = messages[number + 1]["role"] if number + 1 < len(messages) else None
            end_of_turn, rest = self.template.closing(calls, role)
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
                check_answer(text[begin:end], messages, number)
                raise _unclear(number, "ends")
            yield number, (start, stop)
            begin = stop - len(end_of_turn)


def is_plain(messages: list[Message]) -> bool:
    """Whether each message is a role and a text, and nothing else."""
    return all(len(m) == 2 and type(m["content"]) is str for m in messages)


def _in_frame(text: str, messages: list[Message], frame: _Frame) -> dict[int, TextRange] | None:
    """The turns, if `text` is the frame filled with the texts, all whole or all trimmed."""
    pieces = [""] * (2 * len(messages) + 1)
    pieces[::2], pieces[1::2] = frame.between, [message["content"] for message in messages]
    if "".join(pieces) != text:
        pieces[1::2] = map(str.strip, pieces[1::2])
        if "".join(pieces) != text:
            return None
    ends = list(itertools.accumulate(map(len, pieces)))
    turns = {}
    for number, (before, after) in frame.margins.items():
        answer = pieces[2 * number + 1]
        if not answer or answer.startswith(frame.prompted):
            return None
        turns[number] = ends[2 * number] - before, ends[2 * number + 1] + after
    return turns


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


def _end_of_first(text: str, choices: list[str], begin: int, end: int) -> int | None:
    found = ((text.find(choice, begin, end), choice) for choice in choices)
    return next((at + len(choice) for at, choice in found if at >= 0), None)


def _unclear(number: int, edge: str) -> BadExample:
    return BadExample(
        f"cannot tell where message {number} {edge} in the chat template's text; pass another "
        'chat_template=, or train_on="all"'
    )
