"""Finds the Arrow type that holds a column of JSON values exactly. Arrow's own guess may round."""

from collections import defaultdict
from itertools import chain
from typing import Any

import pyarrow as pa

from . import limits

_PLAIN = {str: pa.string(), bool: pa.bool_(), float: pa.float64()}


def kinds_of(values: list[Any]) -> set[type]:
    return set(map(type, values)) - {type(None)}


def exact_type(values: list[Any], spare_keys: bool = False) -> pa.DataType | None:
    """None if no type fits. Unless `spare_keys`, none fits objects that each have other keys."""

    def find(values: list[Any], rows: int, depth: int) -> pa.DataType | None:
        kinds = kinds_of(values)
        if depth > limits.MOST_TYPED_DEPTH:
            return None
        if kinds == {list}:
            items = list(chain.from_iterable(filter(None, values)))
            item = find(items, len(items), depth + 1)
            return None if item is None else pa.list_(item)
        if kinds != {dict}:
            return _scalar_type(values, kinds)
        by_key = defaultdict(list)
        for key, value in chain.from_iterable(map(dict.items, filter(None, values))):
            by_key[key].append(value)
        given = sum(map(len, by_key.values()))
        if not spare_keys and limits.are_spare(len(by_key), limits.MOST_SPARE_KEYS, rows, given):
            return None
        fields = {key: find(found, rows, depth + 1) for key, found in by_key.items()}
        return None if any(kind is None for kind in fields.values()) else pa.struct(fields)

    return find(values, len(values), 0)


def _scalar_type(values: list[Any], kinds: set[type]) -> pa.DataType | None:
    if not kinds:
        return pa.null()
    if kinds not in ({int}, {int, float}):
        return _PLAIN.get(next(iter(kinds))) if len(kinds) == 1 else None
    whole = [value for value in values if type(value) is int]
    low, high = min(whole), max(whole)
    if float in kinds:
        return pa.float64() if max(-low, high) <= 2**53 else None
    if low >= -(2**63) and high < 2**63:
        return pa.int64()
    return pa.uint64() if low >= 0 and high < 2**64 else None


def depth_of(value: Any) -> int:
    """How many lists and objects lie within each other."""
    depth, level = 0, [value]
    while level := [each for each in level if isinstance(each, list | dict)]:
        inner = (each.values() if isinstance(each, dict) else each for each in level)
        depth, level = depth + 1, list(chain.from_iterable(inner))
    return depth
