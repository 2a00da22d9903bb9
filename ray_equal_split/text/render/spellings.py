"""The forms in which a conversation can be given to a chat template, since templates disagree."""

import json
from collections.abc import Iterator
from itertools import product
from typing import Any

from ..parse.examples import wrapped
from ..parse.messages import Message, is_parts


def other_spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """The messages with results and arguments as JSON text, and missing content as "" or None."""

    def respelled(message: Message, arguments: bool, results: bool, nothing: str | None) -> Message:
        content = message["content"]
        if results and is_object(content):
            return message | {"content": _as_text(content)}
        if "tool_calls" not in message:
            return message | {"content": ""} if content is None else message
        calls = list(map(_with_text, message["tool_calls"])) if arguments else message["tool_calls"]
        return message | {"content": content or nothing, "tool_calls": calls}

    seen = [messages]
    for how in product((False, True), (False, True), ("", None)):
        if (other := [respelled(message, *how) for message in messages]) not in seen:
            seen.append(other)
            yield other


def tool_spellings(tools: list[Any] | None) -> Iterator[list[Any] | None]:

    yield tools
    if tools and (other := wrapped(tools)) != tools:
        yield other


def is_object(content: Any) -> bool:
    """Whether a message's content is JSON that a tool returned, and neither text nor parts."""
    return isinstance(content, list | dict) and not is_parts(content)


def _with_text(call: Message) -> Message:
    function = call["function"]
    return call | {"function": function | {"arguments": _as_text(function["arguments"])}}


def _as_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
