"""Conversations as people save them, turned into the one form that chat templates take.

In that form a message has a `role` and a `content`, which is text or a list of parts. An
assistant's may have `tool_calls` and reasoning. Keys that we do not know stay on their message,
since the template may read them, and are listed so that the caller can find out if it did.
"""

import ast
import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from itertools import cycle
from typing import Any, NamedTuple

from ..errors import BadExample
from . import names
from .fields import Fields
from .leftovers import Beside, is_harmless, matters
from .names import REASONING_KEYS, Names
from .values import as_text, parsed

Message = dict[str, Any]

ASSISTANT = "assistant"
_TOOLS = ("tool", "ipython")
_FLAGS = {"0": False, "0.0": False, "false": False, "1": True, "1.0": True, "true": True}
_LISTED_MESSAGES = re.compile(
    r"""\s*\[\s*\{.*['"](role|from)['"]: ?['"].*\}\s*\]\s*""", re.I | re.S
)


class Key(NamedTuple):
    """A key that the parser does not know."""

    name: str
    role: str
    of: str  # "message", "part" or "call".
    matters: bool = True


@dataclass(slots=True)
class Turn:
    """One message, and what the parser knows of it that the template is not told."""

    message: Message
    scored: bool = True  # If it is the assistant's.
    unknown: list[Key] = field(default_factory=list)

    @property
    def role(self) -> str:
        return self.message["role"]

    def pass_on(self, fields: Fields, of: str) -> dict[str, Any]:
        """Record the keys that are left in `fields`, and return them for the template."""
        for name, value in fields.left_over().items():
            self.unknown.append(Key(name, self.role, of, matters(name, value, Beside.MESSAGE)))
        return fields.rest()


class MessageParser:
    """Reads conversations under the names of all dialects that we know, and the user's own."""

    def __init__(self, rename: Mapping[str, str], ignore: Iterable[str]) -> None:
        self._keys = Names(names.MESSAGE_KEYS, rename, ignore, "role", "content")
        self._part_keys = Names(names.PART_KEYS, rename, ignore, *names.PART_KEYS)
        self._call_keys = Names(names.CALL_KEYS, rename, ignore, *names.CALL_KEYS)
        self._roles = Names(names.ROLES, rename, ())
        self._part_types = Names(names.PART_TYPES, rename, ())
        # Most messages are a role and a text. What their keys and role stand for is found once.
        self._plain: dict[tuple[Any, ...], tuple[str, str] | None] = {}

    def is_chat(self, value: Any) -> bool:
        """Whether `value` is a message or a list of them, also if it is written out as text."""
        found = self._listed(value)
        first = parsed(found[0]) if isinstance(found, list) and found else found
        if not isinstance(first, dict):
            return False
        fields = Fields(first, self._keys)
        if "role" not in fields or not isinstance(value, str):
            return "role" in fields
        # An answer may well be JSON with a key "from" or "role", so text needs more of a likeness.
        is_known = bool(self._roles.get(str(fields.peek("role"))))
        has_content = "content" in fields or "tool_calls" in fields
        return is_known + has_content + isinstance(found, list) >= 2

    def could_be_chat(self, value: Any) -> bool:
        """Whether a column of conversations could hold this value."""
        return self.is_chat(value) or (bool(value) and _are_exchanges(value))

    def turns(self, value: Any, column: str) -> list[Turn]:
        """The messages in a column's `value`."""
        found = self._listed(value)
        if _are_exchanges(found):
            found = [{"role": r, "content": c} for r, c in zip(cycle(("user", ASSISTANT)), found)]
        turns: list[Turn] = []
        for given in found if isinstance(found, list) else [found]:
            given = parsed(given)
            if plain := isinstance(given, dict) and self._plain_turn(given):
                turns.append(plain)
                continue
            fields = Fields(given if isinstance(given, dict) else {}, self._keys)
            if "role" in fields:
                self._add(fields, turns)
            elif exchange := self._exchange(fields):
                for message in exchange:
                    self._add(Fields(message, self._keys), turns)
            else:
                raise BadExample(
                    f"column {column!r} must be a list of messages, each with role and content, "
                    f"not {given!r:.80}; rename= reads other keys as those"
                )
        return turns

    def _exchange(self, fields: Fields) -> list[Message]:
        """The messages of an object whose keys are roles, such as `human` and `assistant`."""
        roles = Fields(fields.given, self._roles)
        said = {role: roles.take(role) for role in ("system", "user", ASSISTANT) if role in roles}
        if any(not is_harmless(name) for name in roles.left_over() if name in fields.rest()):
            return []
        if not said.get("system"):
            said.pop("system", None)
        return [{"role": role, "content": content} for role, content in said.items()]

    def _listed(self, value: Any) -> Any:
        """Messages that were saved as JSON text, or as the Python that pandas writes into CSV."""
        value = parsed(value)
        if not (isinstance(value, str) and _looks_like_messages(value)):
            return value
        try:
            return ast.literal_eval(value.strip().replace("}\n {", "}, {"))  # NumPy has no commas.
        except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            raise BadExample(
                f"{value!r:.60} looks like messages, but is neither JSON nor plain Python; save "
                "the file as JSON Lines or Parquet"
            ) from None

    def _plain_turn(self, given: Message) -> Turn | None:
        if len(given) != 2:
            return None
        (first, one), (second, other) = given.items()
        if not (type(one) is str and type(other) is str):
            return None
        if (first, second) not in self._plain:
            found = self._keys.match(given)
            is_plain = found.keys() == {"role", "content"}
            self._plain[first, second] = (found["role"], found["content"]) if is_plain else None
        if not (keys := self._plain[first, second]):
            return None
        role = self._roles.get(given[keys[0]])
        if role in (None, "function_call", "tool_call"):
            return None
        return Turn({"role": role, "content": given[keys[1]]})

    def _add(self, fields: Fields, turns: list[Turn]) -> None:
        """Append what one message of the file stands for, which may be several turns, or none."""
        given = fields.take("role")
        if not (role := self._roles.get(str(given))):
            raise BadExample(
                f"the role {given!r} is unknown; rename it to one of {', '.join(names.ROLES)}, as "
                f"in rename={{{given!r}: 'user'}}"
            )
        is_call = role in ("function_call", "tool_call")
        turn = Turn({"role": ASSISTANT if is_call else role, "content": None})
        message, content = turn.message, fields.take("content")
        turn.scored = _take_flags(fields, self._keys, turn.role)
        if is_call:
            message["content"] = ""
            self._add_calls(turn, content)
        elif content is not None:
            self._add_content(turn, content, turns)
        if turn.role == ASSISTANT:
            self._add_calls(turn, fields.take("tool_calls") or [])
            reasoning = (key for key in REASONING_KEYS if isinstance(fields.peek(key), str))
            message |= {key: fields.take(key) for key in reasoning}
        # Which call a result answers is bookkeeping, whether the template shows it or not.
        known = ("name", "tool_call_id") if turn.role in _TOOLS else ("tool_call_id",)
        message |= {key: fields.take(key) for key in known if key in fields}
        if "name" in fields and "name" not in message:
            message["name"] = fields.take("name")
            turn.unknown += [Key("name", turn.role, "message")] * bool(message["name"])
        # Some templates take the key "tool_calls" alone for a call, so it is there only for calls.
        message |= {k: v for k, v in turn.pass_on(fields, "message").items() if k not in _OURS}

        if message["content"] is None and not ("tool_calls" in message or reasoning_of(message)):
            if content is None:
                raise BadExample(
                    f"a message of {given!r} has no content, only {list(fields.given)}; rename= "
                    "reads another key as 'content'"
                )
            turns[-1].unknown += turn.unknown  # It held only results, which are turns of their own.
        elif role == "tool_call" and turns and _continues(turns[-1], turn):
            turns[-1].message.setdefault("tool_calls", []).extend(message["tool_calls"])
            turns[-1].unknown += turn.unknown
        else:
            turns.append(turn)

    def _add_content(self, turn: Turn, content: Any, turns: list[Turn]) -> None:
        if isinstance(content, bool):
            turn.message["content"] = json.dumps(content)
        elif not isinstance(content, list | dict):
            turn.message["content"] = as_text(content, f"a message of {turn.role!r}")
        elif turn.role in _TOOLS and not self._has_known_parts(content):
            turn.message["content"] = content  # A tool's result may be any JSON.
        else:
            given = content if isinstance(content, list) else [content]
            parts = [part for each in given if (part := self._part(each, turn, turns))]
            turn.message["content"] = parts or (None if given else "")

    def _has_known_parts(self, content: Any) -> bool:
        return is_parts(content) and any(self._part_types.get(str(p["type"])) for p in content)

    def _part(self, given: Any, turn: Turn, turns: list[Turn]) -> Message | None:
        """A part as templates take it. A call joins its `turn`, and a result goes before it."""
        fields = Fields(given if isinstance(given, dict) else {}, self._part_keys)
        kind = fields.take("type") or ("text" if "text" in fields.given else None)
        if not isinstance(kind, str):
            raise BadExample(
                f"a message of {turn.role!r} holds {given!r:.60}, which is neither text nor a "
                "part with a type; save it as text"
            )
        ours = self._part_types.get(kind)
        if ours is None:  # Such as an image. It is for the template to show.
            return {"type": kind} | turn.pass_on(fields, "part")
        if ours != "text" and (turn.role == ASSISTANT) == (ours == "tool_result"):
            raise BadExample(f"a message of {turn.role!r} cannot hold a part of type {kind!r}")
        if ours == "tool_call":
            call = fields.rest()
            if "name" not in Fields(call, self._call_keys) and "content" in fields:
                call = fields.take("content")
                turn.pass_on(fields, "part")
            self._add_calls(turn, call)
            return None
        if ours == "tool_result":
            result = {"role": "tool", "content": ""} | fields.rest()
            if "tool_use_id" in result:
                result["tool_call_id"] = result.pop("tool_use_id")
            result["content"] = result.pop(fields.spelling.get("content", "content"))
            self._add(Fields(result, self._keys), turns)
            return None
        if "content" not in fields:
            raise BadExample(
                f"a part of type {kind!r} has no text, only {list(fields.given)}; rename= reads "
                "another key as 'text'"
            )
        text = as_text(fields.take("content"), f"a part of type {kind!r}")
        return turn.pass_on(fields, "part") | {"type": ours, ours: text}

    def _add_calls(self, turn: Turn, value: Any) -> None:
        found = parsed(value)
        for given in map(parsed, found if isinstance(found, list) else [found]):
            outer = inner = Fields(given if isinstance(given, dict) else {}, self._call_keys)
            if isinstance(nested := parsed(outer.peek("function")), dict):
                inner = Fields(nested, self._call_keys)
                outer.take("function")
            if not isinstance(name := inner.take("name"), str):
                raise BadExample(
                    f"a tool call must be JSON with a name and arguments: {value!r:.80}"
                )
            arguments = parsed(inner.take("arguments")) if "arguments" in inner else {}
            function = {"name": name, "arguments": arguments}
            outer.taken.add("type")  # It says that this is a call.
            call = {"type": "function"} | turn.pass_on(outer, "call")
            if inner is not outer:
                function |= turn.pass_on(inner, "call")
                function = {key: function[key] for key in (*nested, *function) if key in function}
            turn.message.setdefault("tool_calls", []).append(call | {"function": function})


_OURS = ("role", "content", "tool_calls")


def _are_exchanges(found: Any) -> bool:
    """Whether it is a list of bare texts, in which each question is followed by its answer."""
    is_even = isinstance(found, list) and len(found) % 2 == 0
    return is_even and all(isinstance(parsed(text), str) for text in found)


def _looks_like_messages(text: str) -> bool:
    return text.rstrip().endswith("]") and bool(_LISTED_MESSAGES.fullmatch(text[:4000] + "}]"))


def _take_flags(fields: Fields, keys: Names, role: str) -> bool:
    """Whether the message is to be scored. A flag that asks for more than we do is not taken."""
    scored = True
    for name, value in fields.given.items():
        flag = _FLAGS.get(str(value).lower()) if keys.get(name) == "weight" else None
        if flag is False or (flag and role == ASSISTANT):
            fields.taken.add(name)
            scored = scored and flag
    return scored


def _continues(last: Turn, call: Turn) -> bool:
    """Whether a message of the role `tool_call` is only one more call of the turn before it."""
    is_bare = call.message.keys() == {"role", "content", "tool_calls"}
    return last.role == ASSISTANT and last.scored == call.scored and is_bare


def is_parts(content: Any) -> bool:
    is_list = isinstance(content, list) and bool(content)
    return is_list and all(isinstance(part, dict) and "type" in part for part in content)


def texts_of(message: Message) -> list[str]:
    content = message["content"]
    if is_parts(content):
        return [part.get("text", "") for part in content if part["type"] == "text"]
    return [content] if isinstance(content, str) else []


def reasoning_of(message: Message) -> list[str]:
    """The reasoning in a message's own keys and parts. Its text may hold more, in think tags."""
    parts = message["content"] if is_parts(message["content"]) else []
    found = [message.get(key) for key in REASONING_KEYS]
    found += (part["thinking"] for part in parts if part["type"] == "thinking")
    return [text.strip() for text in found if isinstance(text, str) and text.strip()]
