"""How a column of token ids says which tokenizer made it.

The tokenizer's name and a hash of its vocabulary lie in the metadata of the column's Arrow field,
which Parquet and Arrow files keep.
"""

import pyarrow as pa

_VOCABULARY, _NAME = b"ray_equal_split.vocabulary", b"ray_equal_split.tokenizer"

Metadata = dict[bytes, bytes]


def metadata_for(vocabulary: str, name: str) -> Metadata:
    return {_VOCABULARY: vocabulary.encode(), _NAME: name.encode()}


def tokenizer_metadata(field: pa.Field, other: Metadata | None = None) -> Metadata | None:
    """The tokenizer that the field names, or else `other`. It is an error if the two differ."""
    given = field.metadata or {}
    if _VOCABULARY not in given:
        return other
    own = {key: given.get(key, b"") for key in (_VOCABULARY, _NAME)}
    if other and other[_VOCABULARY] != own[_VOCABULARY]:
        raise ValueError(
            f"its column {field.name!r} was made by the tokenizer {_shown(own)}, and other tokens "
            f"by {_shown(other)}, so the same id would mean two things; tokenize all of the text "
            "with one"
        )
    return own


def with_tokenizer(table: pa.Table, column: str, metadata: Metadata | None) -> pa.Table:
    if not metadata:
        return table
    place = table.schema.get_field_index(column)
    return table.set_column(place, table.field(place).with_metadata(metadata), table[column])


def _shown(metadata: Metadata) -> str:
    name, vocabulary = (metadata[key].decode(errors="replace") for key in (_NAME, _VOCABULARY))
    return f"{name!r} (vocabulary {vocabulary})"
