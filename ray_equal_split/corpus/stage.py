"""A corpus as a Ray Dataset."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import pyarrow as pa
from ray.data import DataContext, Dataset

from .. import _ray
from .._common.checks import known_options
from .building import extended, new_corpus
from .chunk.making import make_chunk
from .chunk.recipe import Recipe, Reports
from .chunk.stages import Ending, Stage
from .corpus import Corpus
from .description import CorpusDescription, describe
from .formats.types import merge_schemas
from .options import CorpusOptions
from .parallel import connect
from .source import Paths, Source
from .stream import CorpusStream
from .totals import Damage, Passes, SourceTotals


def read_corpus(
    sources: Paths | Source | Mapping[str, Paths | Source],
    *,
    weights: Mapping[str, float] | Sequence[tuple[int, Mapping[str, float]]] | None = None,
    tokens: int | None = None,
    seed: int = 0,
    shuffle: bool = True,
    transform: Callable[..., Any] | None = None,
    columns: Sequence[str] | None = None,
    column: str = "input_ids",
    chunk_bytes: int = 128 << 20,
    provenance: bool | Literal["source"] = False,
    filesystem: Any = None,
    damaged: str = "error",
    holdout: float | None = None,
    part: str = "train",
    unit: str = "tokens",
    **task_options: Any,
) -> Dataset:
    """Read files as a shuffled, mixed Dataset whose order is the same on any cluster.

    >>> import pathlib, tempfile
    >>> path = pathlib.Path(tempfile.mkdtemp(), "rows.jsonl")
    >>> _ = path.write_text("".join(f'{{"id": {row}}}\\n' for row in range(5)))
    >>> sorted(row["id"] for row in read_corpus(path).take_all())
    [0, 1, 2, 3, 4]

    Args:
        sources: A file, folder, glob or URL, a list of them, a `Source`, or
            `{name: any of those}`.
        weights: Each source's share of the tokens, or `[(from_token, shares), ...]`. Without
            weights an epoch has every row once.
        tokens: The length of an epoch under `weights`. By default, what the sources hold.
        seed: The seed of the shuffle. Each epoch gets another order from it.
        shuffle: If false, each source's rows come in the sorted order of its files.
        transform: A function from `pyarrow.Table` to `pyarrow.Table`, or a callable class. It gets
            one source's rows at a time, and must give the same result for the same rows.
        columns: The columns to read. By default, all.
        column: The column of token ids.
        chunk_bytes: About how many decoded bytes one task reads and shuffles together.
        provenance: Add the columns `source`, `source_file` and `source_row`. With `"source"` only
            the first is added, and no file has to be read to number its rows.
        filesystem: A file system of Arrow or fsspec. By default it follows from each URL.
        damaged: A line or row group that cannot be read is an `"error"`, or `"skip"` leaves it
            out with a warning.
        holdout: The share of each source's rows that is kept out of training.
        part: With a `holdout`, which rows to read: `"train"`, or the `"holdout"`. That has each of
            its rows once, in the same order in every epoch, whatever the weights.
        unit: What `weights` and `tokens` count. `"bytes"` is for rows that get no tokens here.
        **task_options: For the reading tasks, such as `num_cpus` or `memory`.
    """
    own = list(inspect.signature(read_corpus).parameters)[:-1]
    known_options(task_options, own, _ray.task_option_names())
    if not (transform is None or callable(transform)):
        raise TypeError(f"transform must be a function or a class, not {transform!r}")
    unchecked: Any = CorpusOptions
    options: CorpusOptions = unchecked(
        sources,
        weights,
        tokens,
        seed,
        shuffle,
        columns,
        column,
        chunk_bytes,
        provenance,
        filesystem,
        task_options,
        damaged,
        holdout,
        part,
        unit,
    )
    make = transform if inspect.isclass(transform) else lambda: transform
    stages = [] if transform is None else [Stage("transform", make)]
    totals, passes, damage = SourceTotals(), Passes(), Damage()
    reports = Reports(totals.add, passes.send, damage.tell, totals.attempt)
    corpus = new_corpus(options, Recipe.of(options, *stages))
    connect()
    context = DataContext.get_current().copy()
    for counter in (totals, passes, damage) if options.wanted.skips else (totals, passes):
        counter.attach(context)
    return _dataset(replace(corpus, recipe=replace(corpus.recipe, reports=reports)), context)


def describe_corpus(ds: Dataset) -> CorpusDescription:
    """What the first epoch of a corpus will draw from each source, without running it.

    It uses the index and a sample of the rows alone. The result prints as a table.

    >>> import pathlib, tempfile
    >>> path = pathlib.Path(tempfile.mkdtemp(), "rows.jsonl")
    >>> _ = path.write_text('{"input_ids": [1, 2, 3, 4]}\\n' * 25)
    >>> describe_corpus(read_corpus(path, weights={"data": 1}, tokens=250)).sources["data"].passes
    2.5

    Args:
        ds: From `read_corpus`. `tokenize` and `pack` may follow it; what any other stage does to
            the rows is not known here.
    """
    _ray.check_dataset(ds)
    corpora = [stream for stream in _ray.streams_in(ds) if isinstance(stream, Corpus)]
    if len(corpora) != 1:
        raise ValueError(
            f"describe_corpus takes a Dataset from one call of read_corpus, and this one has "
            f"{len(corpora)} of them"
        )
    return describe(corpora[0])


def is_corpus(ds: Dataset) -> bool:
    """Whether more work can join the reading tasks of `ds`."""
    corpus = _ray.seekable_stream(ds)
    return isinstance(corpus, Corpus) and corpus.recipe.ending is None


def source_schemas(ds: Dataset) -> dict[str, pa.Schema]:
    """The columns of each source after all stages, if `ds` is a corpus that mixes several."""
    measured = corpus_in(ds).measured if is_corpus(ds) else {}
    return {name: found.schema for name, found in measured.items() if found.schema is not None}


def extend(ds: Dataset, work: Stage | Ending, task_options: dict[str, Any]) -> Dataset:
    """A corpus whose reading tasks do `work` too."""
    corpus = corpus_in(ds)
    options = corpus.options.changed(
        task_options=(corpus.options.task_options or {}) | task_options
    )
    new = _dataset(extended(corpus, work, options), ds.context.copy())
    new.set_name(ds.name)
    return new


def corpus_in(ds: Dataset) -> Corpus:
    corpus = _ray.seekable_stream(ds)
    assert isinstance(corpus, Corpus)
    return corpus


def _dataset(corpus: Corpus, context: DataContext) -> Dataset:
    recipe, options = corpus.recipe, corpus.options
    has_transform = any(stage.name == "transform" for stage in recipe.stages)

    def read_chunks(blocks: Iterable[pa.Table]) -> Iterator[pa.Table]:
        for chunk in _ray.chunks_in(blocks):
            with recipe.reports.attempt(chunk) as check:
                is_noted = _ray.is_for_splits(DataContext.get_current())
                yield from make_chunk(recipe, chunk, is_noted, check if has_transform else None)

    schemas = [recipe.before_steps(name, index.schema) for name, index in corpus.indexes.items()]
    schema = rows = None
    if not (recipe.stages or recipe.ending):
        counts = [index.rows for index in corpus.indexes.values()]
        if None not in counts:  # Then every file was read to its end, or has a schema.
            schema = merge_schemas(schemas)
            rows = None if options.weights or options.wanted.skips else sum(filter(None, counts))
    chunks = _ray.chunk_dataset(CorpusStream.of(corpus), context)
    return _ray.map_blocks(
        chunks, read_chunks, options.task_options or {}, known_schema=schema, known_rows=rows
    )
