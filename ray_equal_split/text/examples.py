"""Finds the kind of an example from its columns, and says what of it is prompt and what answer."""

from itertools import takewhile
from typing import Any, NamedTuple

from .messages import ASSISTANT, BadExample, Message, conversation, is_chat, parsed, texts_of

_CHATS = ("messages", "conversations", "conversation")
_ANSWERED = (
    ("prompt", "completion"),
    ("instruction", "output"),
    ("input", "output"),
    ("prompt", "response"),
    ("instruction", "response"),
    ("question", "answer"),
)
_PAIR = ("chosen", "rejected")
_PROMPTS = ("prompt", "instruction", "question", "input")
_EXTRAS = ("tools", "chat_template_kwargs", "system", "history", "context")

NESTED_COLUMNS = (*_CHATS, *_PAIR, "prompt", "completion", "tools", "chat_template_kwargs")
KNOWN_COLUMNS = {"text", *_CHATS, *_PAIR, *_EXTRAS, *(name for two in _ANSWERED for name in two)}


class BlankExample(BadExample):
    """A row that holds nothing at all."""


class Text(NamedTuple):
    """Plain text, of which the answer is scored."""

    prompt: str
    answer: str


class Chat(NamedTuple):
    messages: list[Message]
    first_scored: int  # Messages before this one are the prompt.
    tools: list[Any] | None
    options: dict[str, Any]  # For the template.


def sequences_of(row: dict[str, Any], column: str | None, chat: bool) -> list[Text | Chat]:
    """One sequence, or the two of a pair. With `chat`, instructions become a user's turn."""
    row = {name: value for name, value in row.items() if value is not None}
    names = _kind(row, column)
    if names == _PAIR:
        return _pair(row, chat)
    if len(names) == 2:
        return [_answered(row, _prompt(row, names[0]), names[0], row[names[1]], names[1], chat)]
    (name,), value = names, row[names[0]]
    if name in _CHATS or is_chat(value) or (name != "text" and is_chat(parsed(value))):
        return [_chat(row, conversation(value, name), 0)]
    if not (text := _text(value, name)):
        raise BlankExample(f"column {name!r} is empty, so there is nothing to score")
    return [Text("", text)]


def _kind(row: dict[str, Any], column: str | None) -> tuple[str, ...]:
    kinds: list[tuple[str, ...]] = [(name,) for name in ("text", *_CHATS) if name in row]
    kinds += [names for names in _ANSWERED if all(name in row for name in names)][:1]
    if all(name in row for name in _PAIR):
        kinds = [_PAIR, *(names for names in kinds if not _is_open_chat(row, names[0]))]
    if column is not None:
        if column not in row:
            raise BlankExample(f"it has nothing in column {column!r}")
        return next(
            (names for names in [*kinds, *_ANSWERED] if column in names and set(names) <= set(row)),
            (column,),
        )
    if len(kinds) > 1:
        choices = " or ".join(f"column={names[-1 if names != _PAIR else 0]!r}" for names in kinds)
        raise BadExample(f"its columns fit several kinds of example; pass {choices}")
    if not kinds:
        raise (BadExample if row else BlankExample)(
            f"its columns {list(row)} fit no kind of example: text; messages or conversations; "
            "prompt and completion; instruction or input, and output; chosen and rejected. Rename "
            "them, or name a column of text or of messages with column="
        )
    return kinds[0]


def _is_open_chat(row: dict[str, Any], name: str) -> bool:
    """Whether the column is a conversation that waits for its answer: the prompt of a pair."""
    messages = conversation(row[name], name) if name in _CHATS else []
    return bool(messages) and messages[-1]["role"] != ASSISTANT


def _text(value: Any, column: str) -> str:
    if not isinstance(value, str | int | float):
        raise BadExample(f"column {column!r} holds {value!r:.60}, neither text nor messages")
    return str(value)


def _prompt(row: dict[str, Any], name: str) -> Any:
    if name != "instruction":
        return row[name]
    texts = (_text(row.get(other, ""), other) for other in (name, "input", "context"))
    return "\n\n".join(filter(None, texts))


def _turns(value: Any, column: str, role: str) -> list[Message]:
    if is_chat(parsed(value)):
        return conversation(value, column)
    return [{"role": role, "content": _text(value, column)}]


def _answered(
    row: dict[str, Any], prompt: Any, prompt_name: str, answer: Any, answer_name: str, chat: bool
) -> Text | Chat:
    as_turns = any(is_chat(parsed(value)) for value in (prompt, answer))
    # A `prompt` is taken as it stands: it is often in a template's form already.
    if as_turns or (chat and prompt_name != "prompt") or row.get("history"):
        before = [
            {"role": role, "content": _text(content, "history")}
            for exchange in parsed(row.get("history") or [])
            for role, content in zip(("user", ASSISTANT), exchange, strict=False)
        ]
        before += _turns(prompt, prompt_name, "user")
        return _chat(row, before + _turns(answer, answer_name, ASSISTANT), len(before))
    system = _text(row.get("system", ""), "system")
    text = "\n\n".join(filter(None, [system, _text(prompt, prompt_name)]))
    return Text(text if prompt_name == "prompt" else f"{text}\n\n", _text(answer, answer_name))


def _pair(row: dict[str, Any], chat: bool) -> list[Text | Chat]:
    name = next((n for n in row if _is_open_chat(row, n)), None)
    name = name or next((n for n in _PROMPTS if row.get(n)), None)
    if all(is_chat(parsed(row[side])) for side in _PAIR):
        sides = [conversation(row[side], side) for side in _PAIR]
        if name is None or _holds_prompt(sides[0], _turns(_prompt(row, name), name, "user")):
            shared = _shared(sides[0][:-1], sides[1][:-1])
            return [_chat(row, messages, shared) for messages in sides]
    if name:
        return [_answered(row, _prompt(row, name), name, row[side], side, chat) for side in _PAIR]
    texts = [_text(row[side], side) for side in _PAIR]
    common = texts[0][: _shared(*texts)]
    header = common.rfind(mark := "\n\nAssistant:")
    end = header + len(mark) if header >= 0 else max(0, common.rfind(" "), common.rfind("\n"))
    return [Text(text[:end], text[end:]) for text in texts]


def _holds_prompt(side: list[Message], prompt: list[Message]) -> bool:
    return texts_of(prompt[-1]) in (texts_of(m) for m in side if m["role"] != ASSISTANT)


def _shared(first: Any, second: Any) -> int:
    return sum(1 for _ in takewhile(lambda two: two[0] == two[1], zip(first, second, strict=False)))


def _chat(row: dict[str, Any], messages: list[Message], first_scored: int) -> Chat:
    if row.get("system") and not any(message["role"] == "system" for message in messages):
        messages = [{"role": "system", "content": _text(row["system"], "system")}, *messages]
        first_scored += 1
    tools, options = parsed(row.get("tools")) or None, parsed(row.get("chat_template_kwargs")) or {}
    if not (tools is None or isinstance(tools, list)) or not isinstance(options, dict):
        raise BadExample("tools must be a list of JSON schemas, and chat_template_kwargs an object")
    return Chat(messages, first_scored, tools and list(map(parsed, tools)), options)
