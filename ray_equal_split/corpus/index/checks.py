"""The checks that `read_corpus` runs on its sources once they are indexed."""

from collections import defaultdict

import numpy as np
import pyarrow as pa

from ..._common.arrow import without_nulls
from ..._common.tokenizers import Metadata, tokenizer_metadata
from ..files import folders
from ..files.names import suffix_of
from ..formats.base import UNKNOWN, Wanted
from ..formats.json import JsonLinesReader, JsonStreamReader
from ..options import CorpusOptions
from .heads import heads
from .source_index import SourceIndex
from .splits import check_one_split, split_columns

_MESSAGE_KEYS = {"role", "from", "human"}
_CONVERSATIONS = {"messages", "conversations", "conversation"}
_COMPARED_FILES, _COMPARED_ROWS = 4, 3  # Of each format, and of each of those.


def check_sources(
    indexes: dict[str, SourceIndex], options: CorpusOptions, has_transform: bool
) -> None:
    _check_columns(indexes, options)
    _check_tokenizers(indexes, options.column)
    for part in indexes.values():
        index = getattr(part, "whole", part)
        _check_copies(index, options.wanted)
        if not (has_transform or options.columns):
            _check_wrapping(index)
        if not has_transform and (columns := split_columns(index.schema)):
            wanted = options.wanted._replace(columns=columns)
            check_one_split(index.name, (table for *_, table in heads(index, wanted)))


def _check_copies(index: SourceIndex, wanted: Wanted) -> None:
    """Refuse a folder that holds rows twice: in equal files, or in two formats."""
    rows = index.units["rows"]
    several = np.unique(index.file_of[(rows > 1) | (rows == UNKNOWN)])  # One may recur by chance.
    formats = defaultdict(list)
    for number in (n for n in several.tolist() if index.files[n].file.folder):
        formats[suffix_of(index.files[number].file.name)].append(number)
    seen, copies = dict[object, int](), dict[int, int]()  # Each copy, with its original.
    for numbers in formats.values():
        for number in numbers:
            known = index.files[number]
            copies[number] = seen.setdefault((known.mark, known.sample, known.checksum), number)
        for number in numbers[:_COMPARED_FILES] if len(formats) > 1 else ():
            first = seen.setdefault(_first_rows(index, number, wanted) or number, number)
            if first not in numbers:
                copies |= dict.fromkeys(numbers, first)
    if copies := {number: first for number, first in copies.items() if number != first}:
        raise _copies_error(index, copies)


def _first_rows(index: SourceIndex, number: int, wanted: Wanted) -> str:
    for *_, table in heads(index, wanted, [number]):
        rows = map(without_nulls, table[:_COMPARED_ROWS].to_pylist())
        return repr([sorted((name, str(value)) for name, value in row.items()) for row in rows])
    return ""


def _copies_error(index: SourceIndex, copies: dict[int, int]) -> ValueError:
    second, first = next(iter(copies.items()))
    folder = index.files[second].file.folder
    names = {n: known.file.name.removeprefix(f"{folder}/") for n, known in enumerate(index.files)}
    data = [names[n] for n, known in enumerate(index.files) if known.file.folder == folder]
    left_out = {names[number] for number in copies}
    cause = f"the same rows twice, in {names[first]} and {names[second]}"
    return folders.refusal(folder, cause, [n for n in data if n not in left_out], data, data)


def _check_columns(indexes: dict[str, SourceIndex], options: CorpusOptions) -> None:
    found = {name for index in indexes.values() for name in index.schema.names}
    if missing := [name for name in options.columns or () if name not in found]:
        raise ValueError(f"columns names {missing}, which no source has")
    for name, index in indexes.items():
        if not index.schema.names:
            cause = f"none of the columns {options.columns}" if options.columns else "no sound row"
            raise ValueError(f"source {name!r} has {cause}")


def _check_tokenizers(indexes: dict[str, SourceIndex], column: str) -> None:
    known: Metadata | None = None
    first = ""
    for name, index in indexes.items():
        if column in index.schema.names:
            try:
                known = tokenizer_metadata(index.schema.field(column), known)
            except ValueError as error:
                raise ValueError(
                    f"source {name!r} does not fit source {first!r}: {error}"
                ) from None
            first = first or name * bool(known)


def _check_wrapping(index: SourceIndex) -> None:
    """Refuse files that are each one JSON object which seems to wrap its rows."""
    is_json = all(known.reader in (JsonLinesReader, JsonStreamReader) for known in index.files)
    if not (is_json and index.rows == len(index.files)) or index.declared.field:
        return
    if all(map(_is_by_row_number, index.schema)):
        name = index.files[0].file.name
        raise ValueError(
            f"source {index.name!r}: {name} has an object for each column, as pandas' to_json "
            "writes by default. Save it with a line for each row: "
            f'pandas.read_json({name!r}, dtype=False).to_json(NEW, orient="records", lines=True)'
        )
    keys = [field.name for field in index.schema if _may_hold_rows(field)]
    if keys and not {"text", "input_ids", *_CONVERSATIONS} & set(index.schema.names):
        paths = index.paths[0] if len(index.paths) == 1 else index.paths
        raise ValueError(
            f"source {index.name!r}: {index.files[0].file.name} is a single JSON object, and so "
            f"gives one row. If its rows lie under a key, read it as Source({paths!r}, "
            f"field={keys[0]!r}). If it is one row, pass columns={index.schema.names}"
        )


def _is_by_row_number(field: pa.Field) -> bool:
    names = [inner.name for inner in field.type] if pa.types.is_struct(field.type) else []
    return bool(names) and all(map(str.isdigit, names))


def _may_hold_rows(field: pa.Field) -> bool:
    if not (pa.types.is_list(field.type) and pa.types.is_struct(item := field.type.value_type)):
        return False
    return _MESSAGE_KEYS.isdisjoint(inner.name.lower() for inner in item)
