"""Finds out what a chat template does, by rendering tiny conversations made of marker strings."""

import datetime
import functools
import json
import re
import secrets
from collections.abc import Callable
from typing import Any, NamedTuple

from ..errors import BadExample
from ..parse.messages import ASSISTANT, Message, is_parts, reasoning_of, texts_of
from ..parse.names import REASONING_KEYS
from ..parse.values import common_length
from .spellings import other_spellings

_SECRET = f"Qz{secrets.token_hex(6)}m"  # No text in the data can hold it.
MARKER = re.compile(rf"{_SECRET}(\d+)x")
_ATOM = re.compile(r"<[^<>\s]+>|\[[^\[\]\s]+\]|\w+|.", re.DOTALL)  # A tag, a word, a character.
_TAG = re.compile(r"\s*(<[^<>\s]+>|\[[^\[\]\s]+\])")
_OPENS = re.compile(r"\s|.*(start|begin).*", re.IGNORECASE)

Render = Callable[..., str]


def marker(number: int) -> str:
    return f"{_SECRET}{number}x"


class Opening(NamedTuple):
    """What stands between the message before an answer and the answer itself."""

    header: str  # Before every answer.
    prompted: str  # What the generation prompt adds to that, such as an opening think tag.


class Closing(NamedTuple):
    """What stands between an answer and the message after it."""

    end_of_turn: str  # Its last tag, or "" if the template has none.
    rest: str  # What follows that.


class Template:
    """A chat template with the Jinja text `source`.

    `render(messages, tools=None, add_generation_prompt=False)` applies it.
    """

    def __init__(self, render: Render, source: str) -> None:
        self.render, self.source = render, source
        self.opening = functools.cache(self._opening)
        self.closing = functools.cache(self._closing)
        self._shows = functools.cache(self._shows_part)
        self.takes_text = self._try([self._probe("user", 0, marker(0))], marker(0)) is not None

    def adapted(self, message: Message) -> Message:
        """The message with its content as text or as parts, whichever the template shows."""
        content, role = message["content"], message["role"]
        if isinstance(content, str) and not self.takes_text and self._shows(role, "text"):
            return message | {"content": [{"type": "text", "text": content}]}
        if not is_parts(content):
            return message
        kinds = {part["type"] for part in content}
        if role == "tool" and "text" not in kinds:  # A result, whose objects have a key "type".
            return message | {"content": json.dumps(content, ensure_ascii=False, default=str)}
        if "thinking" in kinds and not self._shows(role, "thinking"):
            thoughts = (part["thinking"] for part in content if part["type"] == "thinking")
            reasoning = "\n\n".join(
                [*dict.fromkeys(reasoning_of(message | {"content": ""})), *thoughts]
            )
            rest = [part for part in content if part["type"] != "thinking"] or ""
            return self.adapted(
                message | dict.fromkeys(REASONING_KEYS, reasoning) | {"content": rest}
            )
        for kind in kinds - {"text", "thinking"}:
            if not self._shows(role, kind):
                raise BadExample(
                    f"the chat template leaves out parts of type {kind!r}; pass a chat_template= "
                    "that shows them, remove them, or read them as 'text' with rename="
                )
        if kinds == {"text"} and not self._shows(role, "text"):
            return message | {"content": "".join(texts_of(message))}
        return message

    def stop(self, calls: bool, next_role: str | None) -> str:
        """The tag that opens the message after an answer, if there is one."""
        tag = _TAG.match(self.closing(calls, next_role or ("tool" if calls else "user")).rest)
        return tag[0] if tag else ""

    def between_messages(self) -> str:
        """All that it writes around the texts of a conversation."""
        turns = [self._probe("user", 0), self._answer(1, False), self._probe("user", 2)]
        texts = (self._try(lead + turns, marker(1)) for lead in ([], [self._probe("system", 3)]))
        return "".join(filter(None, texts))

    def _shows_part(self, role: str, kind: str) -> bool:
        text = {"type": "text", "text": marker(9)}
        before = {"system": [], "user": [], "tool": self._lead("tool")}.get(
            role, self._lead("user")
        )
        after = [self._probe("user", 8)] if role == "system" else []

        def rendered(*parts: Message) -> str | None:
            return self._try([*before, self._probe(role, 9, list(parts)), *after], marker(9))

        alone = rendered(text)
        if alone is None or re.search(rf"""['"]text['"]: ['"]{marker(9)}""", alone):
            return False
        if kind == "text":
            return True
        with_part = rendered({"type": kind, kind: marker(5)}, text) or alone
        return marker(5) in with_part if kind == "thinking" else with_part != alone

    def _try(self, messages: list[Message], needed: str, **how: Any) -> str | None:
        """The text, if the template takes these messages in some spelling and shows `needed`."""
        for spelling in (messages, *other_spellings(messages)):
            try:
                if needed in (text := self.render(spelling, **how)):
                    return text
            except BadExample:
                pass
        return None

    def _probe(self, role: str, number: int, content: Any = None) -> Message:
        if content is None:
            content = (
                marker(number) if self.takes_text else [{"type": "text", "text": marker(number)}]
            )
        extra = {"name": "probe", "tool_call_id": "probe0123"} if role == "tool" else {}
        return {"role": role, "content": content, **extra}

    def _answer(self, number: int, calls: bool) -> Message:
        if not calls:
            return self._probe(ASSISTANT, number)
        call = {"name": "probe", "arguments": {"value": marker(number)}}
        return {
            "role": ASSISTANT,
            "content": "",
            "tool_calls": [{"type": "function", "id": "probe0123", "function": call}],
        }

    def _lead(self, role: str) -> list[Message]:
        """Messages that end with one of `role`, whose marker is number 0."""
        if role == "user":
            return [self._probe("user", 0)]
        return [self._probe("user", 6), self._answer(7, calls=True), self._probe("tool", 0)]

    def _after(self, messages: list[Message], number: int, **how: Any) -> str | None:
        """The text from a marker up to the next one."""
        text = self._try(messages, marker(number), **how)
        return text and MARKER.split(text.rpartition(marker(number))[2])[0]

    def _opening(self, after_tool: bool, calls: bool) -> Opening:
        lead = self._lead("tool" if after_tool else "user")
        before = self._after([*lead, self._answer(1, calls)], 0) or ""
        plain = self._after([*lead, self._answer(1, False), self._probe("user", 2)], 0) or before
        prompt = self._after(lead, 0, add_generation_prompt=True) or ""
        if prompt == self._after(lead, 0):  # It has no generation prompt of its own.
            prompt = prompt if len(prompt) >= len(plain) else plain
        header = _common_start(_common_start(prompt, plain), before)
        return Opening(header, prompt[len(header) :])

    def _closing(self, calls: bool, next_role: str | None) -> Closing:
        turn = [*self._lead("user"), self._answer(1, calls)]
        last = self._after(turn, 1) or ""
        follows = self._after([*turn, self._probe(next_role or "user", 2)], 1)
        follows = last if follows is None else follows
        own = _ATOM.findall(_common_start(last, follows))
        while own and _OPENS.fullmatch(own[-1]):
            own.pop()
        text = follows if next_role else last
        atoms, others = _ATOM.findall(text), _ATOM.findall(last)
        # A turn may end in one tag if it is the last, and in another if it is not.
        first = next((place for place, atom in enumerate(others) if atom.strip()), None)
        if not own and first is not None:
            own = atoms[: first + 1]
        if calls and (usual := self.closing(False, next_role and "user").end_of_turn):
            follows_the_call = atoms[len(own) : len(own) + 1] == [usual]
            if follows_the_call and own[-1:] != [usual]:
                own.append(usual)
        return Closing(own[-1] if own else "", text[len("".join(own)) :])


def with_date(template: str, today: datetime.date) -> str:
    """The template, with `today` wherever it asks for the current date."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: json.dumps(today.strftime(found[2])), template)


def _common_start(first: str, second: str) -> str:
    """What both begin with, up to the edge of a tag or word."""
    atoms = _ATOM.findall(first)
    return "".join(atoms[: common_length(atoms, _ATOM.findall(second))])


def endings_of(text: str) -> list[str]:
    """`text`, and then ever shorter ends of it, as long as they hold a tag or a word."""
    starts = (atom.start() for atom in _ATOM.finditer(text))
    return [text[start:] for start in starts if re.search(r"\w", text[start:])]
