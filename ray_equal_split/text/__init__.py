"""From documents, chats, answers and preference pairs to tokens and labels. See docs/text.md."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names
from .errors import BadExample, BlankExample
from .parse import NESTED_COLUMNS
from .tokenizer import ExampleTokenizer

if TYPE_CHECKING:
    from .stage import tokenize

__all__ = ["NESTED_COLUMNS", "BadExample", "BlankExample", "ExampleTokenizer", "tokenize"]
__getattr__ = lazy_names(__name__, {"tokenize": "text.stage"})  # Only it needs Ray.
