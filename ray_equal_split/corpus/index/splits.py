"""Refuses rows whose own `split` column says that some of them are not for training."""

from collections.abc import Iterable

import pyarrow as pa

from ..files.folders import split_of


def split_columns(schema: pa.Schema) -> tuple[str, ...]:
    named = (field for field in schema if field.name.lower() == "split")
    return tuple(f.name for f in named if "string" in str(f.type) and not f.type.num_fields)


def check_one_split(source: str, tables: Iterable[pa.Table]) -> None:
    """Raise if the tables, which hold rows of one source, name several splits."""
    found: dict[str, set[str]] = {}
    for table in tables:
        for column in split_columns(table.schema):
            values = found.setdefault(column, set())
            values.update(filter(None, table[column].unique().to_pylist()))
    for column, values in found.items():
        if len(splits := set(map(split_of, values))) > 1:
            first = "train" if "train" in splits else min(splits)
            kept = sorted(value for value in values if split_of(value) == first)
            raise ValueError(
                f"source {source!r} holds several splits of a dataset: its column {column!r} has "
                f"{sorted(values)!r:.200}. To read one, pass transform=lambda rows: rows.filter("
                f"[split in {kept} for split in rows[{column!r}].to_pylist()]). To train on all, "
                f"pass transform=lambda rows: rows.drop_columns({column!r})"
            )
