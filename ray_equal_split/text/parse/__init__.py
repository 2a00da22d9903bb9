"""From a row to a typed example, and to a record of what was left over. No tokenizer is needed."""

from .examples import Chat, Example, Parser, Text
from .leftovers import is_bookkeeping, is_text, matters
from .messages import ASSISTANT, Key, Message, is_parts, reasoning_of, texts_of
from .names import NESTED_COLUMNS, OUR_NAMES, REASONING_KEYS
from .values import parsed

__all__ = [
    "ASSISTANT",
    "NESTED_COLUMNS",
    "OUR_NAMES",
    "REASONING_KEYS",
    "Chat",
    "Example",
    "Key",
    "Message",
    "Parser",
    "Text",
    "is_bookkeeping",
    "is_parts",
    "is_text",
    "matters",
    "parsed",
    "reasoning_of",
    "texts_of",
]
