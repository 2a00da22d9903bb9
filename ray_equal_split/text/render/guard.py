"""Keeps a message from forging a turn with the spelling of one of the template's own tokens.

Such a spelling gets a `BREAK` inside it. The encoder takes that out again once it has looked for
special tokens, so the spelling is encoded as the text that it is.
"""

import re
from collections.abc import Callable, Collection
from typing import Any

from ..errors import BadExample
from ..parse.examples import Chat
from ..parse.messages import ASSISTANT, Message, texts_of
from .template import marker

BREAK = marker(0).swapcase()


class Guard:
    """Guards some `tokens`. `ends` are those of them that end an answer."""

    def __init__(
        self, tokens: Collection[str], ends: Collection[str], can_be_text: Callable[[str], bool]
    ) -> None:
        spellings = map(re.escape, sorted(tokens, key=len, reverse=True))
        self._pattern = re.compile("|".join(spellings) or "(?!)")
        self._ends = [end for end in ends if end in tokens]
        self._can_be_text = can_be_text

    def __call__(self, chat: Chat) -> Chat:
        if not (chat.tools or any(map(self._may_forge, chat.messages))):
            return chat
        messages = [self._guarded(self._without_end(message)) for message in chat.messages]
        for message in messages:
            if found := self._pattern.search("".join(texts_of(message))):  # Across two parts.
                raise _forged(found[0])
        tools = self._guarded(chat.tools)
        begun = self._guarded(chat.begun)
        return chat._replace(messages=messages, tools=tools, begun=begun)

    def _may_forge(self, message: Message) -> bool:
        content = message["content"]
        return len(message) > 2 or type(content) is not str or bool(self._pattern.search(content))

    def _without_end(self, message: Message) -> Message:
        """An answer may come with its end token, which the template is about to add."""
        content = message["content"]
        for end in self._ends if message["role"] == ASSISTANT and isinstance(content, str) else ():
            if content.rstrip().endswith(end):
                return message | {"content": content.rstrip().removesuffix(end)}
        return message

    def _guarded(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._pattern.sub(self._broken, value)
        if isinstance(value, dict):
            return {self._guarded(key): self._guarded(item) for key, item in value.items()}
        return list(map(self._guarded, value)) if isinstance(value, list) else value

    def _broken(self, found: re.Match[str]) -> str:
        if not self._can_be_text(found[0]):
            raise _forged(found[0])
        return broken(found[0])


def broken(token: str) -> str:
    return token[:1] + BREAK + token[1:]


def _forged(token: str) -> BadExample:
    return BadExample(
        f"a message holds {token!r}, which would be taken for the chat template's own token, and "
        "so begin or end a turn; remove it"
    )
