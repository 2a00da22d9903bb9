"""What an example may leave over: one rule for its columns, its messages' keys and stored tokens.

A name that carries meaning in this field matters, whatever it holds. Under any other name, prose,
a list, an object or bytes matter, unless the name is known bookkeeping. All else passes.
"""

import datetime
import functools
import numbers
import re
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from ..._common.arrow import is_list, lengths_of
from . import names
from .values import is_empty, is_missing, parsed, python_values

_OUR_COLUMNS = {
    *names.spelled(names.COLUMNS),
    *names.spelled(names.MESSAGE_KEYS).keys() - {"from", "role", "value", "name", "tool_call_id"},
}
_OUR_KEYS = set(names.spelled(names.MESSAGE_KEYS))
_MEANINGFUL = re.compile(
    r"(?!num_|n_|has_)(.*_)?(label|weight|mask|choice|(image|img|video|audio)(_(url|path|file))?)s?"
    r"|options|(chosen|rejected)_(response|completion|output|answer|messages|text)"
)
# What says where a row came from, or how it was rated. pandas writes the last three.
_BOOKKEEPING = re.compile(
    r"(.*_)?(u?u?id|idx|index|hash|source|url|path|dataset|split|subset|category|categories|topic"
    r"|subject|domain|tags?|keywords|meta|metadata|licen[cs]es?|lang|language|model|authors?|date"
    r"|timestamp|created|added|(created|updated)_at|moderation|scores?|ratings?|signals|stats)"
    r"|dump|file_?name|headers?|provenance|attributes|annotations|extra_info|original_.*"
    r"|__index_level_\d+__|unnamed: 0|column_0"
)
_SENTENCE_END = re.compile(r"[.!?。？！]\W*$")  # noqa: RUF001 (Chinese has these)
_WORD = re.compile(r"[\u0e00-\u0e7f]{1,4}|[\u3040-\u9fff]{1,2}|[^\s\u0e00-\u0e7f\u3040-\u9fff]+")
_FEW_WORDS, _SHORTEST_SENTENCE, _LONGEST_WORDS = 6, 3, 2048


@functools.lru_cache(4096)
def _by_name(name: str, of: str) -> bool | None:
    """Whether something under this name matters. None if that depends on what it is."""
    name = name.lower()
    if name in (_OUR_KEYS if of == "message" else _OUR_COLUMNS) or _MEANINGFUL.fullmatch(name):
        return True
    return False if _BOOKKEEPING.fullmatch(name) or (of, name) == ("document", "title") else None


def is_bookkeeping(name: str, of: str = "example") -> bool:
    return _by_name(name, of) is False


def matters(name: str, value: Any, of: str = "example") -> bool:
    """Whether to refuse a value that is left over `of` an example, a document or a message."""
    verdict = _by_name(name, of)
    if verdict is False or is_missing(value) or is_empty(value := parsed(value)):
        return False
    return verdict or _may_be_content(value)


def may_matter(name: str, column: pa.ChunkedArray, of: str) -> bool:
    """Whether any value of a column `matters`."""
    if is_bookkeeping(name, of):
        return False
    values = sketched(pa.chunked_array([pc.unique(column)]) if is_text(column.type) else column)
    return any(matters(name, value, of) for value in values)


def is_text(kind: pa.DataType) -> bool:
    return kind in (pa.string(), pa.large_string())


def sketched(column: pa.ChunkedArray) -> list[Any]:
    """Enough of a column's values to tell which matter, and which are copies of a text."""
    kind = column.type
    if is_text(kind) or isinstance(kind, pa.JsonType | pa.DictionaryType):
        return python_values(column)
    if is_list(kind):
        return [... if length else None for length in lengths_of(column).tolist()]
    is_small = pa.types.is_primitive(kind) or pa.types.is_decimal(kind) or kind == pa.uuid()
    nulls = column.is_null(nan_is_null=True).to_pylist()
    return [None if null else 0 if is_small else ... for null in nulls]


def _may_be_content(value: Any) -> bool:
    if not isinstance(value, str):
        return not isinstance(value, numbers.Number | datetime.date | datetime.time)
    if len(value) > _LONGEST_WORDS:
        return True
    words = len(_WORD.findall(value))
    is_sentence = words >= _SHORTEST_SENTENCE and bool(_SENTENCE_END.search(value))
    return words > _FEW_WORDS or is_sentence or "\n" in value.strip()
