"""Reads tokenized rows back as text."""

from itertools import groupby

import pyarrow as pa

from ray_equal_split.corpus.formats.types import as_json


def table_of(*rows):
    """Each value exactly as it is, as the corpus gives it for JSON."""
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({name: as_json(row.get(name) for row in rows) for name in names})


def scored(tokenizer, row):
    """The text of each run of scored tokens."""
    assert all(
        label in (token, -100) for token, label in zip(row["input_ids"], row["labels"], strict=True)
    )
    runs = groupby(row["labels"], lambda label: label != -100)
    return [tokenizer.decode(list(run)) for is_scored, run in runs if is_scored]
