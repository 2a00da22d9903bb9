"""Some datasets have written out what a chat template adds. The model should see that once."""

import re

from ..parse.examples import Chat
from ..parse.messages import Message, texts_of

_RESULT = re.compile(r"\s*<tool_response>\n?(.*?)\n?</tool_response>\s*", re.S)


def without_markup(chat: Chat, template: str) -> Chat:
    """The chat, less the tools that its system message lists, and the tags around its results."""
    if chat.tools and _lists_the_tools(chat):
        chat = chat._replace(tools=None)
    if "<tool_response>" in template:
        chat = chat._replace(messages=list(map(_bare_result, chat.messages)))
    return chat


def _lists_the_tools(chat: Chat) -> bool:
    """Whether the system message has each tool's schema, and does not only mention its name."""
    first = chat.messages[0]
    text = "".join(texts_of(first)) if first["role"] == "system" else ""
    names = (tool.get("function", tool) for tool in chat.tools or ())
    quoted = (
        re.escape(str(each.get("name") if isinstance(each, dict) else each)) for each in names
    )
    return "parameters" in text and all(re.search(f"name.: ?.{name}\\W", text) for name in quoted)


def _bare_result(message: Message) -> Message:
    content = message["content"]
    found = message["role"] == "tool" and isinstance(content, str) and _RESULT.fullmatch(content)
    return message | {"content": found[1]} if found else message
