"""The columns that packing knows by name, and the checks on their data."""

from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ..._common.arrow import as_lists, is_list, is_mask, lengths_of
from ..._common.names import IGNORED, LABELS, SEQ_ALIGN, SEQ_LENGTHS

_EXAMPLES = (
    "text",
    "messages",
    "conversations",
    "completion",
    "output",
    "response",
    "answer",
    "chosen",
)


def tokens_of(table: pa.Table, name: str) -> pa.ChunkedArray:
    """The token column as plain lists of integers."""
    check_present(table.column_names, name)
    column = as_lists(table[name])
    if is_list(column.type) and pa.types.is_integer(column.type.value_type):
        return column
    if pa.types.is_null(column.type) or (is_list(column.type) and not lengths_of(column).any()):
        # With no token to go by, Arrow guesses null and NumPy guesses float. Null is the type
        # that merges with any other block's.
        return pa.chunked_array([pa.nulls(len(column), pa.list_(pa.null()))])
    raise TypeError(
        f"column {name!r} must hold lists of integer token ids, but its type is {column.type}; "
        "tokenize first, or name the token column with column="
    )


def check_tokenized(table: pa.Table, name: str) -> None:
    """Refuse a row that has text and no tokens at all, which would be left out as empty."""
    if table[name].null_count:
        bare = table.filter(table[name].is_null())
        for other in (other for other in _EXAMPLES if other in table.column_names):
            if any(bare[other].to_pylist()):
                raise ValueError(
                    f"a row has {other!r} and no tokens in {name!r}, so it would be left out. Pass "
                    "the rows through tokenize() first"
                )


def check_present(names: list[str], name: str) -> None:
    if name not in names:
        raise ValueError(f"there is no column {name!r}; the columns are {names}")


def check_unpacked(names: list[str]) -> None:
    for name in (SEQ_LENGTHS, SEQ_ALIGN):
        if name in names:
            raise ValueError(
                f"the data has a column {name!r}, so it is already packed; use the original "
                "sequences, or rename that column if it is your own"
            )


def check_per_token(name: str, column: pa.ChunkedArray, tokens: str, lengths: np.ndarray) -> None:
    own = lengths_of(column)
    if not (differs := own != lengths).any():
        return
    row = int(differs.argmax())
    if not column[row].is_valid:
        check_all_rows_scored(name, column)
    advice = f"if it is not per token, pass per_sequence=[{name!r}] or drop it"
    if name == LABELS or is_mask(name):
        advice = f"give it one for each token, or else pass per_sequence=[{name!r}]"
    raise ValueError(
        f"column {name!r} has {own[row]:,} values in a row where {tokens!r} has "
        f"{lengths[row]:,} tokens; {advice}"
    )


def check_all_rows_scored(name: str, column: pa.ChunkedArray) -> None:
    """Dropping a column of labels that some rows lack would unmask the rows that have them."""
    if column.null_count and (name == LABELS or is_mask(name)):
        fill = "a copy of their tokens" if name == LABELS else "a 1 for each token"
        raise ValueError(
            f"some rows have no {name!r}, as after a union of data with and without it. To train "
            f"on all of their tokens, give them {fill} as {name!r} before the union, or read both "
            "as sources of read_corpus, which does that"
        )


def check_no_null(values: pa.ChunkedArray, name: str) -> None:
    if values.null_count:
        raise ValueError(f"column {name!r} has a null inside a sequence")


def check_distinct(names: list[str]) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ValueError(
                f"there are {count} columns named {name!r}; drop or rename all but one"
            )


def check_tokens(values: pa.ChunkedArray, name: str) -> None:
    check_no_null(values, name)
    if pa.types.is_signed_integer(values.type) and (lowest := pc.min(values).as_py() or 0) < 0:
        raise ValueError(
            f"column {name!r} has the negative token {lowest}; token ids start at 0, and a mark "
            f"such as {IGNORED} belongs in the column {LABELS!r}"
        )


def check_labels(values: pa.ChunkedArray) -> None:
    """Labels are token ids, so a fraction would silently be cut off when they become a tensor."""
    if pa.types.is_floating(values.type):
        numbers = values.drop_null().to_numpy()
        if (bad := ~np.isfinite(numbers) | (numbers != np.trunc(numbers))).any():
            raise ValueError(
                f"column {LABELS!r} has {numbers[bad][0]}, which is not a whole number; labels are "
                "token ids, so give other targets another name"
            )
