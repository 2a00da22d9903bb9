"""Decides whether a column or key that an example does not use may matter to the model.

A document, a conversation and a pair of conversations are complete. Beside one, a column matters
only if its name says that the model would miss it. Beside a prompt and its answer, and beside
stored tokens, an unknown column also matters if it holds prose, a list or an object. On a message,
so does an unknown flag, since it may say that the turn must not be learned.
"""

import datetime
import functools
import numbers
import re
from enum import Enum
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..._common.arrow import is_list, lengths_of
from . import names
from .values import is_empty, is_flag, is_missing, parsed, python_values


class Beside(Enum):
    """What a value is left over from."""

    DOCUMENT = "document"
    CONVERSATION = "conversation"
    PROMPT = "prompt"  # Also stored tokens, and a conversation that lacks a question or an answer.
    MESSAGE = "message"


_KEYS = set(names.spelled(names.MESSAGE_KEYS))
_COLUMNS = {*names.spelled(names.COLUMNS), *_KEYS} - {
    "from",
    "role",
    "value",
    "name",
    "tool_call_id",
}
# A conversation has its own questions and answers. Such columns are what it was made from.
_HALVES = {*names.PROMPTS, *names.ANSWERS, "query"}
_OURS = {Beside.CONVERSATION: _COLUMNS - _HALVES, Beside.MESSAGE: _KEYS}
_MEANINGFUL = re.compile(
    r"(?!num_|n_|has_)(.*_)?(label|weight|mask|choice|(image|img|video|audio)(_(url|path|file))?)s?"
    r"|input_ids|options|(chosen|rejected)_(response|completion|output|answer|messages|text)"
)
# What says where a row came from, or how it was rated. pandas writes the last three.
_BOOKKEEPING = re.compile(
    r"(.*_)?(u?u?id|identifier|idx|index|rank|hash|source|url|path|dataset|split|subset|categor(y"
    r"|ies)|topic|subject|domain|tags?|keywords|meta|metadata|licen[cs]es?|lang|language|model"
    r"|authors?|date|timestamp|created|added|(created|updated)_at|moderation|scores?|ratings?"
    r"|signals|stats|toxic|redacted)|dump|file_?name|headers?|provenance|attributes"
    r"|annotations|extra_info|original_.*|__index_level_\d+__|unnamed: 0|column_0"
)
_SENTENCE_END = re.compile(r"[.!?。？！]\W*$")  # noqa: RUF001 (Chinese has these)
_WORD = re.compile(r"[\u0e00-\u0e7f]{1,4}|[\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")
_FEW_WORDS, _SHORTEST_SENTENCE, _LONGEST_WORDS = 6, 3, 2048


@functools.lru_cache(4096)
def _by_name(name: str, of: Beside) -> bool | None:
    """Whether something under this name matters. None if that depends on what it is."""
    name = name.lower()
    if name in _OURS.get(of, _COLUMNS) or _MEANINGFUL.fullmatch(name):
        return True
    is_complete = of in (Beside.DOCUMENT, Beside.CONVERSATION)
    return False if is_complete or _BOOKKEEPING.fullmatch(name) else None


def is_harmless(name: str, of: Beside = Beside.PROMPT) -> bool:
    """Whether nothing under this name could matter."""
    return _by_name(name, of) is False


def is_setting(value: Any) -> bool:
    """Whether a value under a name for reasoning is only a setting, such as "on"."""
    return is_flag(value) or str(value).lower() in ("none", "low", "medium", "high", "auto")


def matters(name: str, value: Any, of: Beside = Beside.PROMPT) -> bool:
    """Whether to refuse a value that is left over."""
    verdict = _by_name(name, of)
    if verdict is False or is_missing(value) or is_empty(value := parsed(value)):
        return False
    if name.lower() in names.REASONING_KEYS and is_setting(value):
        return False
    return verdict or (of is Beside.MESSAGE and is_flag(value)) or may_be_content(value)


def may_matter(name: str, column: pa.ChunkedArray, of: Beside) -> bool:
    """Whether any value of a column `matters`."""
    if is_harmless(name, of):
        return False
    values = sketched(pa.chunked_array([pc.unique(column)]) if is_text(column.type) else column)
    return any(matters(name, value, of) for value in values)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def sketched(column: pa.ChunkedArray) -> list[Any]:
    """Enough of a column's values to tell which matter, and which are copies of a text."""
    kind = column.type
    if is_text(kind) or kind == pa.bool_() or isinstance(kind, pa.JsonType | pa.DictionaryType):
        return python_values(column)
    if is_list(kind):
        return [... if length else None for length in lengths_of(column).tolist()]
    is_small = pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or kind == pa.uuid()
    nulls = column.is_null(nan_is_null=True).to_pylist()
    return [None if null else 0 if is_small else ... for null in nulls]


def may_be_content(value: Any) -> bool:
    if not isinstance(value, str):
        return not isinstance(value, numbers.Number | datetime.date | datetime.time)
    if len(value) > _LONGEST_WORDS:
        return True
    words = len(_WORD.findall(value))
    is_sentence = words >= _SHORTEST_SENTENCE and bool(_SENTENCE_END.search(value))
    return words > _FEW_WORDS or is_sentence or "\n" in value.strip()
