"""Packing as a stage of a Ray Dataset."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pyarrow as pa
from ray.data import Dataset

from .. import _ray
from .._common.arrow import empty_table
from .._common.checks import known_options
from ..corpus.chunk.stages import Ending
from ..corpus.corpus import Corpus
from ..corpus.formats.sizes import token_counts
from ..corpus.preview import longest_rows
from ..corpus.stage import extend, is_corpus, source_schemas
from .arrow.packer import Packer
from .options import PackOptions
from .totals import Totals


def pack(
    ds: Dataset,
    max_length: int,
    *,
    column: str = "input_ids",
    algorithm: str = "ffd",
    overlong: str = "error",
    window: int = 10_000,
    align: int = 1,
    max_sequences: int | None = None,
    shuffle: bool = True,
    seed: int = 0,
    balance: int | None = None,
    per_sequence: Sequence[str] = (),
    budgets: Mapping[str, int] | None = None,
    unpad: bool = False,
    share_prefix: bool = False,
    **map_batches_options: Any,
) -> Dataset:
    """A lazy Dataset with one row per pack of at most `max_length` tokens.

    List columns are concatenated, any other column becomes a list with an entry per sequence, and
    `seq_lengths` holds the lengths. Behind `read_corpus` it joins the reading tasks. What is left
    out or cut gets one warning, when a run ends.

    >>> import ray
    >>> ds = ray.data.from_items([{"input_ids": [7] * n} for n in (12, 9, 9, 2)])
    >>> [row["seq_lengths"] for row in pack(ds, 20, shuffle=False).take_all()]
    [[12, 2], [9, 9]]

    Args:
        ds: One sequence per row.
        max_length: The most positions that a pack may take.
        column: The column of token ids.
        algorithm: `"ffd"` (first-fit decreasing) or `"tight"`, which is slower and never worse.
            `"concat"` cuts sequences wherever a pack is full. `"bucket"` makes rows of like lengths
            for `PackedCollator(unpack=True)`.
        overlong: For a sequence that fits no pack: `"error"`, `"drop"`, `"truncate"`,
            `"truncate_left"` or `"split"`.
        window: Each run of this many consecutive sequences is packed together.
        align: Each sequence takes up a multiple of this many positions.
        max_sequences: The most sequences that a pack may hold.
        shuffle: Whether a window's packs leave in random order. Otherwise the longest lead.
        seed: The seed of that order.
        balance: Packs leave in runs of this many with nearly the same attention cost.
        per_sequence: List columns that describe a whole sequence, and not each of its tokens.
        budgets: For per-sequence columns, such as a count of images: the most in one pack.
        unpad: Remove the tokens whose `attention_mask` is 0.
        share_prefix: The sequences of a group store a common prompt only once. Such
            packs need `PackedCollator.for_model`.
        **map_batches_options: For the packing tasks, such as `num_cpus` or `memory`.
    """
    packer = Packer(
        max_length,
        column=column,
        algorithm=algorithm,
        overlong=overlong,
        window=window,
        align=align,
        max_sequences=max_sequences,
        shuffle=shuffle,
        seed=seed,
        balance=balance,
        per_sequence=per_sequence,
        budgets=budgets,
        unpad=unpad,
        share_prefix=share_prefix,
    )
    for name in ("batch_size", "batch_format", "udf_modifying_row_count"):
        if name in map_batches_options:
            raise TypeError(f"pack sets {name} itself; window= says how many rows it packs at once")
    own = [field.name for field in fields(PackOptions)]
    known_options(map_batches_options, own, _ray.task_option_names())
    check_dataset(ds, packer)
    totals, window = Totals(packer.options), packer.options.window
    ds = _ray.private_copy(ds)
    totals.attach(ds.context)

    if is_corpus(ds):
        return extend(ds, _ending(totals, **asdict(packer.options)), map_batches_options)

    def pack_windows(blocks: Iterable[Any]) -> Iterator[pa.Table]:
        return totals.counted(map(packer.pack, windows_in(blocks, packer)), packer.options)

    return _ray.map_blocks(ds, pack_windows, map_batches_options, rows_per_task=window)


def _check_longest_rows(packer: Packer, corpus: Corpus) -> None:
    """If the first rows of a source have one that fits no pack, say so before a job starts."""
    options = packer.options
    if options.overlong != "error" or options.algorithm == "concat":
        return
    for table, file, _ in longest_rows(
        list(corpus.indexes.values()), corpus.recipe, corpus.options
    ):
        lengths = token_counts(table, options.column)
        if lengths is not None and lengths.max(initial=0) > options.capacity:
            try:
                packer.pack(table)
            except ValueError as error:
                raise ValueError(f"{file}: {error}") from None


def _ending(totals: Totals, **given: Any) -> Ending:
    """Packing as the last work of a corpus's tasks. `given` may come from a state."""
    packer = Packer(**given | {"share_prefix": bool(given.get("share_prefix"))})

    def pack_chunk(table: pa.Table, order: np.ndarray | None) -> Iterator[pa.Table]:
        return totals.counted(packer.windows(table, order), packer.options)

    options = asdict(packer.options) | {"per_sequence": sorted(packer.options.per_sequence)}
    options["share_prefix"] = options["share_prefix"] or None  # Which is what older states have.
    return Ending(
        "pack",
        pack_chunk,
        options,
        packer.options.window,
        _load_kernels,
        allows=functools.partial(_may_be_added, options),
        remade=functools.partial(_ending, totals),
        with_parts=packer.with_parts,
        check=functools.partial(_check_longest_rows, packer),
    )


def windows_in(blocks: Iterable[Any], packer: Packer) -> Iterator[pa.Table]:
    """A task's blocks, cut into windows. `prepare` gives them one form, so they can be joined."""
    tables = (packer.prepare(_ray.to_arrow(block)) for block in blocks if len(block))
    return _ray.rebatch(tables, packer.options.window)


def _may_be_added(options: dict[str, Any], name: str, saved: Any) -> bool:
    """Whether an option differs from the saved one only by what an error may have asked for."""
    if name == "per_sequence":
        return set(saved) <= set(options[name])
    return (name, saved) == ("overlong", "error")


def _load_kernels() -> None:
    Packer(2)(pa.table({"input_ids": [[0], [0, 0]]}))


def check_dataset(ds: Dataset, packer: Packer) -> None:
    """Raise what can be known to go wrong without running the pipeline."""
    _ray.check_dataset(ds)
    schema = ds.schema(fetch_if_missing=False)
    if schema is not None and schema.names:
        packer.check_names(schema.names)
        if isinstance(schema.base_schema, pa.Schema):
            packer.prepare(empty_table(schema.base_schema))
    for name, source in source_schemas(ds).items():
        if packer.options.column not in source.names:
            raise ValueError(
                f"source {name!r} has no column {packer.options.column!r}, only {source.names}, so "
                "its rows would be left out. Pass the corpus through tokenize() first"
            )
