"""Single values: whether they hold anything, what they are as text, and JSON inside text."""

import bisect
import decimal
import json
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from ..._common.arrow import is_list
from ..errors import BadExample


class _Written(float):
    """A number that remembers how the file spelled it, as in 3.10."""

    text: str

    def __new__(cls, text: str) -> "_Written":
        number = super().__new__(cls, text)
        number.text = text
        return number


_FLAGS = {"true", "false", "yes", "no", "on", "off", "0", "1", "0.0", "1.0"}
_decode = json.JSONDecoder(parse_float=_Written).decode


def is_missing(value: Any) -> bool:
    """Whether it is null, or the NaN that pandas writes for an empty cell."""
    return value is None or value != value


def is_empty(value: Any) -> bool:
    return isinstance(value, str | list | dict) and not value


def is_flag(value: Any) -> bool:
    """Whether it says yes or no, in any of the usual spellings."""
    is_short = isinstance(value, int | float) or (isinstance(value, str) and len(value) < 6)
    return is_short and str(value).lower() in _FLAGS


def parsed(value: Any) -> Any:
    """JSON text of a list or an object as that value, as a CSV cell holds it. Else `value`."""
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        try:
            return _decode(value)
        except (ValueError, RecursionError):
            pass
    return value


def as_text(value: Any, where: str) -> str:
    """Text as it is, and a number as it was written. `where` names the value in an error."""
    if isinstance(value, _Written):
        return value.text
    if not isinstance(value, str | int | float | decimal.Decimal):
        raise BadExample(f"{where} holds {value!r:.60}, neither text nor messages")
    return str(value)


def common_length(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of what both begin with."""
    lengths = range(1, min(len(first), len(second)) + 1)
    return bisect.bisect_left(lengths, True, key=lambda length: first[:length] != second[:length])


def python_values(column: pa.ChunkedArray) -> list[Any]:
    """A column's values as they were before they became Arrow, as far as that can be known."""
    if column.type == pa.float32():  # As a double, 0.1 would grow eight more digits.
        return column.cast(pa.string()).to_pylist()
    if isinstance(column.type, pa.JsonType):
        return [_whole_column_value(text) for text in column.to_pylist()]
    restore = _restoring(column.type)
    return list(map(restore, column.to_pylist())) if restore else column.to_pylist()


def _whole_column_value(text: str | None) -> Any:
    value = _from_json(text)
    return text.strip() if text and isinstance(value, bool) else value


def _from_json(text: str | None) -> Any:
    try:
        return text and _decode(text)
    except (ValueError, RecursionError):
        return text


def _restoring(kind: pa.DataType) -> Callable[[Any], Any] | None:
    """A function that undoes what Arrow did to a value of this type, if it did anything.

    Arrow gives every object the keys of all others, with nulls. It keeps JSON as text, and a map as
    a list of pairs.
    """
    if isinstance(kind, pa.JsonType):
        return _from_json
    if pa.types.is_struct(kind):
        fields = {field.name: _restoring(field.type) or _same for field in kind}
        return lambda v: v and {k: fields[k](item) for k, item in v.items() if item is not None}
    if pa.types.is_map(kind):
        mapped = _restoring(kind.item_type) or _same
        return lambda v: v if v is None else {str(key): mapped(item) for key, item in v}
    if is_list(kind) and (each := _restoring(kind.value_type)):
        return lambda v: v and list(map(each, v))
    return None


def _same(value: Any) -> Any:
    return value
