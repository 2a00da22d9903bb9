"""Conversations as people save them, in the one form that chat templates take."""

import json
from collections.abc import Iterator
from typing import Any

Message = dict[str, Any]

ASSISTANT = "assistant"
_ROLES = {
    **{role: role for role in ("system", "developer", "user", ASSISTANT, "tool", "ipython")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), ASSISTANT),
    **dict.fromkeys(("observation", "function", "function_response"), "tool"),
}
_REASONING = ("reasoning_content", "reasoning", "thinking")


class BadExample(ValueError):
    """What is wrong with an example, and the way out."""


class Refused(BadExample):
    """The chat template raised an error."""


def parsed(value: Any) -> Any:
    """JSON text of a list or an object as that value, as a CSV cell holds it. Else `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return json.loads(value)
        except json.JSONDecodeError:
            pass
    return value


def is_chat(value: Any) -> bool:
    """Whether `value` is a message or a list of them."""
    first = value[0] if isinstance(value, list) and value else value
    return isinstance(first, dict) and ("role" in first or "from" in first)


def conversation(value: Any, column: str) -> list[Message]:
    value = parsed(value)
    if isinstance(value, dict):
        value = [value]
    if not (isinstance(value, list) and all(isinstance(m, dict) and is_chat(m) for m in value)):
        raise BadExample(
            f"column {column!r} must be a list of messages, each with role and content, or with "
            f"from and value, not {value!r:.80}"
        )
    return list(map(_message, value))


def _message(given: Message) -> Message:
    message = dict(given)
    name = message.pop("from", None) or message.get("role")
    if not (role := _ROLES.get(str(name).lower())):
        raise BadExample(f"the role {name!r} is unknown; rename it to one of {', '.join(_ROLES)}")
    if "value" in message and "content" not in message:
        message["content"] = message.pop("value")
    message = {"role": role, "content": None} | message | {"role": role}
    if str(name).lower() == "function_call":
        message |= {"content": "", "tool_calls": _calls(message["content"])}
    elif legacy := message.pop("function_call", None):
        message["tool_calls"] = _calls(legacy)
    elif message.get("tool_calls"):
        message["tool_calls"] = _calls(message["tool_calls"])
    else:
        message.pop("tool_calls", None)  # Some templates take the key alone for a call.
    content = message["content"]
    if content is None and not (message.get("tool_calls") or reasoning_of(message)):
        raise BadExample(f"a message of {name!r} has no content, only {list(given)}")
    if isinstance(content, int | float):
        message["content"] = json.dumps(content)
    return message


def _calls(value: Any) -> list[Message]:
    found = parsed(value)
    calls = []
    for call in found if isinstance(found, list) else [found]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
            raise BadExample(f"a tool call must be JSON with a name and arguments: {value!r:.80}")
        outer = call if "function" in call else {}
        arguments = function.get("arguments", function.get("parameters", {}))
        calls.append({"type": "function", **outer, "function": function | {"arguments": arguments}})
    return calls


def is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(p, dict) and "type" in p for p in content)


def texts_of(message: Message) -> list[str]:
    content = message["content"]
    if is_parts(content):
        return [part.get("text", "") for part in content if part["type"] == "text"]
    return [content] if isinstance(content, str) else []


def reasoning_of(message: Message) -> str:
    """Its reasoning: in a field, in a part, or before a closing think tag."""
    parts = message["content"] if is_parts(message["content"]) else []
    found = [holder.get(name) for holder in (message, *parts) for name in _REASONING]
    found += (t.rpartition("</think>")[0].rpartition("<think>")[2] for t in texts_of(message))
    return next((text.strip() for text in found if isinstance(text, str) and text.strip()), "")


def other_spellings(messages: list[Message]) -> Iterator[list[Message]]:
    """Templates disagree on whether a call's arguments are text, and on its missing content."""

    def respelled(message: Message, arguments: Any, nothing: str | None) -> Message:
        if "tool_calls" not in message:
            return message | {"content": ""} if message["content"] is None else message
        calls = [
            c | {"function": c["function"] | {"arguments": arguments(c["function"]["arguments"])}}
            for c in message["tool_calls"]
        ]
        return message | {"content": message["content"] or nothing, "tool_calls": calls}

    def as_text(value: Any) -> str:
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    seen = [messages]
    for arguments in (parsed, as_text):
        for nothing in ("", None):
            if (other := [respelled(m, arguments, nothing) for m in messages]) not in seen:
                seen.append(other)
                yield other
