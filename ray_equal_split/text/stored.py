"""Rows that have token ids already. They are checked, and get the columns of tokenized rows."""

import numpy as np
import pyarrow as pa

from .._common.arrow import is_list, lengths_of, values_of, whole
from .._common.names import ATTENTION_MASK, IGNORED, LABELS, LOSS_MASKS, PART_LENGTHS
from .._common.runs import offsets_of
from .._common.tokenizers import added_tokens, check_vocabulary, tokenizer_metadata
from ..corpus.formats.types import RowError
from .encode.model import Model

TOKENS = "input_ids"
STORED_COLUMNS = (TOKENS, LABELS, PART_LENGTHS, ATTENTION_MASK, *LOSS_MASKS)


def check_tokenizer(schema: pa.Schema, model: Model) -> None:
    """Raise if the token column says that another tokenizer made it."""
    if TOKENS in schema.names:
        check_vocabulary(schema.field(TOKENS), model.metadata)


def is_known(schema: pa.Schema, model: Model) -> bool:
    """Whether the token column says that this tokenizer made it."""
    try:
        check_tokenizer(schema, model)
    except ValueError:
        return False
    return tokenizer_metadata(schema.field(TOKENS)) is not None


def passed_on(table: pa.Table, model: Model) -> pa.Table:
    """The rows' ids, and labels that are their own or the ids, less what their masks rule out.

    Padding, whose `attention_mask` is 0, is taken out.
    """
    check_tokenizer(table.schema, model)
    column = table[TOKENS]
    kind = values_of(column).type if is_list(column.type) else column.type
    if not (is_list(column.type) and (pa.types.is_integer(kind) or pa.types.is_null(kind))):
        raise RowError(0, f"column {TOKENS!r} must hold lists of token ids, not {column.type}")
    lengths = lengths_of(column)
    offsets = offsets_of(lengths)
    ids = whole(values_of(column)).to_numpy(zero_copy_only=False)
    if len(ids) and not 0 <= ids.min() <= ids.max() < model.size:
        place = int((~((ids >= 0) & (ids < model.size))).argmax())
        raise RowError(
            int(offsets.searchsorted(place, "right")) - 1,
            f"it has the token id {ids[place]}, and the tokenizer's ids end at {model.size - 1}, "
            "so another tokenizer made it, or its file was read with the wrong dtype",
        )
    for number, spelling in added_tokens(table.field(TOKENS).metadata).items():
        if model.added.get(number) != spelling and (places := np.flatnonzero(ids == number)).size:
            raise RowError(
                int(offsets.searchsorted(places[0], "right")) - 1,
                f"its token id {number} is {spelling!r}, which this tokenizer has as "
                f"{model.tokenizer.convert_ids_to_tokens(number)!r}, so the same id would mean "
                "two things. Tokenize all of the text with one tokenizer",
            )
    labels = ids = ids.astype(np.int32, copy=False)
    for name in (name for name in (LABELS, *LOSS_MASKS) if name in table.column_names):
        has_it, values = _per_token(table, name, lengths)
        labels = labels.copy()
        labels[has_it] = values if name == LABELS else np.where(values, labels[has_it], IGNORED)
    is_real = np.ones(len(ids), bool)
    if ATTENTION_MASK in table.column_names:
        has_it, values = _per_token(table, ATTENTION_MASK, lengths)
        is_real[has_it] = values != 0
    parts = (
        table[PART_LENGTHS].cast(pa.list_(pa.int32()))
        if PART_LENGTHS in table.column_names
        else None
    )
    if not is_real.all():
        if parts is not None and parts.null_count < len(parts):
            raise RowError(0, f"rows with {PART_LENGTHS!r} cannot have padding; remove it first")
        ids, labels, offsets = ids[is_real], labels[is_real], offsets_of(is_real)[offsets]
    edges = pa.array(offsets, pa.int32())
    made = {
        TOKENS: pa.ListArray.from_arrays(edges, ids),
        LABELS: pa.ListArray.from_arrays(edges, labels),
    }
    if parts is not None:
        made[PART_LENGTHS] = parts
    return pa.table(made)


def _per_token(table: pa.Table, name: str, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each token, whether its row has this column; and the values of those that have."""
    column = table[name]
    has_it = column.is_valid().to_numpy()
    if not has_it.any():
        return np.repeat(has_it, lengths), np.zeros(0, np.int32)
    own = lengths_of(column) if is_list(column.type) else -1
    if (differs := has_it & (own != lengths)).any():
        raise RowError(
            int(differs.argmax()),
            f"column {name!r} does not have a value for each token; leave it out with columns=",
        )
    return np.repeat(has_it, lengths), values_of(column).to_numpy()
