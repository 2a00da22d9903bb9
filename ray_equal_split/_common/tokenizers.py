"""Records which tokenizer made a column of token ids, so that two tokenizers are never mixed.

The metadata of the column's Arrow field holds the tokenizer's name, a hash of its vocabulary, and
its added tokens. Parquet and Arrow files keep that metadata.
"""

import json
from collections.abc import Mapping

import pyarrow as pa

_VOCABULARY, _NAME = b"ray_equal_split.vocabulary", b"ray_equal_split.tokenizer"
_ADDED = b"ray_equal_split.added_tokens"
PAIRS = b"ray_equal_split.pairs"  # Some rows hold a chosen and a rejected answer.

Metadata = dict[bytes, bytes]


def metadata_for(vocabulary: str, name: str, added: Mapping[int, str]) -> Metadata:
    return {_VOCABULARY: vocabulary.encode(), _NAME: name.encode()} | _listed(added)


def added_tokens(metadata: Metadata | None) -> dict[int, str]:
    return dict(json.loads((metadata or {}).get(_ADDED, b"[]")))


def holds_pairs(schema: pa.Schema, column: str) -> bool:
    return column in schema.names and PAIRS in (schema.field(column).metadata or {})


def check_vocabulary(field: pa.Field, other: Metadata) -> None:
    """Raise if the field names another tokenizer, apart from added tokens."""
    own = tokenizer_metadata(field)
    if own and own[_VOCABULARY] != other[_VOCABULARY]:
        raise _two_meanings(field, f"the tokenizer {_shown(own)}", _shown(other))


def tokenizer_metadata(field: pa.Field, other: Metadata | None = None) -> Metadata | None:
    """The tokenizer that the field names, or else `other`. It is an error if the two differ."""
    given = field.metadata or {}
    if _VOCABULARY not in given:
        return other
    own = {key: given[key] for key in (_VOCABULARY, _NAME, _ADDED, PAIRS) if key in given}
    if not other or own == other:
        return own
    check_vocabulary(field, other)
    ours, theirs = added_tokens(own), added_tokens(other)
    for number in (number for number in ours if theirs.get(number, ours[number]) != ours[number]):
        made = f"a tokenizer whose id {number} is {ours[number]!r}"
        raise _two_meanings(field, made, f"one in which it is {theirs[number]!r}")
    return other | own | _listed(theirs | ours)


def _listed(added: Mapping[int, str]) -> Metadata:
    return {_ADDED: json.dumps(sorted(added.items())).encode()} if added else {}


def _two_meanings(field: pa.Field, own: str, other: str) -> ValueError:
    return ValueError(
        f"its column {field.name!r} was made by {own}, and other tokens by {other}, so the same "
        "id would mean two things. Tokenize all of the text with one tokenizer"
    )


def with_tokenizer(table: pa.Table, column: str, metadata: Metadata | None) -> pa.Table:
    if not metadata:
        return table
    place = table.schema.get_field_index(column)
    return table.set_column(place, table.field(place).with_metadata(metadata), table[column])


def _shown(metadata: Metadata) -> str:
    name, vocabulary = (
        metadata.get(key, b"").decode(errors="replace") for key in (_NAME, _VOCABULARY)
    )
    return f"{name!r} (vocabulary {vocabulary})"
