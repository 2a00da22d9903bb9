"""Goes on with a corpus from a saved state: as it was, or under `remix` after any change."""

import copy
import functools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

from .._common.progress import ProgressLine
from .._common.seekable import BegunChunk
from .chunk import Chunk, Recipe, summarize
from .formats import ORDER, StorageError
from .mixture import Era
from .parallel import map_on_cluster
from .partition import index_part
from .source import Source
from .urls import location

if TYPE_CHECKING:
    from .stream import Corpus

_REMIX = "pass remix=True to load_state_dict()"
_LINE_OPTIONS = ("seed", "shuffle", "chunk_bytes", "column", "columns")


def resumed(
    new: "Corpus", saved: dict[str, Any], epoch: int, begun: int, remix: bool, check: bool
) -> "Corpus":
    """See `Seekable.resumed`."""
    corpus = _as_saved(new, saved)
    eras = [Era.from_json(era) for era in saved["eras"]]
    options, files = _other_options(corpus, saved), list(_other_files(corpus, saved))
    mixture = _other_mixture(corpus.first_era, eras[-1])
    differences = [*options.values(), *files]
    if (differences or (mixture and not remix)) and not (begun or check):
        return new
    if other_part := options.get("holdout") or options.get("part"):
        _refuse(f"{other_part}, since another one would mix held-out and trained rows", begun)
    if differences and not remix:
        _refuse(f"{differences[0]}. Or {_REMIX} to go on with the change", begun)
    if mixture and not remix:
        _refuse(f"{mixture}; {_REMIX} to go on with the new mixture", begun)

    sources = _saved_sources(saved, corpus, lines_differ=bool(set(options) & set(_LINE_OPTIONS)))
    restarted = [
        name
        for name, now in corpus.identities.items()
        if name in sources
        and any(sources[name].get(k, now[k]) != now[k] for k in ("digest", "line"))
    ]
    if restarted and not remix:
        _refuse(f"source {restarted[0]!r} is cut into other pieces; {_REMIX} to go on", begun)
    corpus.identities, corpus.eras = sources | corpus.identities, eras
    earlier = [era for era in eras if (era.epoch, era.chunk) <= (epoch, begun)]
    under_way = [BegunChunk(*chunk) for chunk in saved.get("begun", ())]
    needed = {name for era in eras if begun for name in era.sizes}
    cause = ""
    if options:
        cause = f"{next(iter(options))} has changed"
    elif changed := sorted(needed.intersection(restarted)):
        cause = f"source {changed[0]!r} has changed"
    try:
        _bring_back(corpus, needed)
    except _Lost as error:
        if not remix:
            raise ValueError(f"{error}, or {_REMIX}") from None
        cause = cause or error.cause
    if remix and under_way and not cause:
        cause = _other_rows(corpus, epoch, under_way)
    corpus.gave_up = bool(cause and begun)

    # A state of order 1 has counts from another kind of sample. They stay while its rows do.
    keeps_counts = not (remix and (cause or corpus.sizing.order > 1))
    recounted = (
        not keeps_counts and bool(eras[-1].weights) and eras[-1].sizes != corpus.first_era.sizes
    )
    if mixture or restarted or cause or recounted:
        lines = {name: line for name, line in corpus.lines().items() if name not in restarted}
        era = earlier[-1].remixed(
            corpus.first_era,
            epoch,
            begun,
            lambda name, at: lines[name].nearest_edge(at) if name in lines else at,
            {name: _old_length(name, sources, eras, corpus) for name in restarted},
            keeps_counts,
        )
        finishing = begun and not corpus.gave_up
        corpus.eras = [
            *(e for e in earlier if finishing and (e.epoch, e.chunk) < (epoch, begun)),
            era,
        ]
    repeating = [*restarted, *(name for name, _ in _twins(corpus, saved))]
    corpus.warning = _warning(cause if under_way else "", under_way, eras[0], repeating)
    return corpus


def _old_length(name: str, sources: dict[str, Any], eras: list[Era], corpus: "Corpus") -> int:
    """The length of a source's line in the saved job. An older state may not say."""
    sizes = [era.sizes[name] for era in [*eras, corpus.first_era] if name in era.sizes]
    return sources[name].get("length", sizes[0].length)


def _as_saved(new: "Corpus", saved: dict[str, Any]) -> "Corpus":
    """A copy of the corpus that orders and cuts its rows as the saved one did."""
    corpus, order = copy.copy(new), saved["options"].get("order", 1)
    if order > ORDER:
        raise ValueError(
            f"its order has version {order}, and this release knows up to {ORDER}; upgrade it"
        )
    verbatim = tuple(saved.get("verbatim", new.sizing.verbatim))
    corpus.sizing = new.sizing._replace(order=order, verbatim=verbatim)
    if order != new.sizing.order:
        sources = new.options.sources.items()
        corpus.start_with(
            {name: index_part(name, source, new.options, order) for name, source in sources}
        )
    return corpus


def _refuse(cause: str, begun: int) -> None:
    between = ". The state lies between two epochs, so check_stream=False would start its epoch"
    raise ValueError(cause if begun else f"{cause}{between} as a new corpus")


def _saved_sources(saved: dict[str, Any], corpus: "Corpus", lines_differ: bool) -> dict[str, Any]:
    """The saved identities. A state of order 1 may lack their lines, and hold a URL's query."""
    sources = {}
    for name, identity in saved["sources"].items():
        paths = [location(path, corpus.options.filesystem) for path in identity["paths"]]
        sources[name] = ({"line": "other"} if lines_differ else {}) | identity | {"paths": paths}
    return sources


def _other_options(corpus: "Corpus", saved: dict[str, Any]) -> dict[str, str]:
    now, then = corpus.stream_options(), saved["options"]
    return {
        name: f"{name} is {now.get(name)!r}, and the saved job had {then.get(name)!r}; use the "
        "saved value"
        for name in now | then
        if now.get(name) != then.get(name)
    }


def _other_files(corpus: "Corpus", saved: dict[str, Any]) -> Iterator[str]:
    for name, index in corpus.indexes.items():
        then, declared = saved["sources"].get(name), index.declared.to_json()
        if then and then.get("read_as", {}) != declared:
            yield (
                f"source {name!r} is read with {declared}, and the saved job had "
                f"{then.get('read_as', {})}; use the saved options"
            )
        elif then and then["digest"] != index.identity["digest"]:
            yield (
                f"source {name!r} has other files: {_files(index.identity)}, and the saved job "
                f"had {_files(then)}; use those, and add new ones as a source of their own"
            )
    for name, twin in _twins(corpus, saved):
        yield (
            f"source {name!r} has the files of the saved source {twin!r}, whose rows it would "
            "repeat; keep the saved name"
        )


def _twins(corpus: "Corpus", saved: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """Each new source that is a saved one under another name, and that name."""
    names = {identity["digest"]: name for name, identity in saved["sources"].items()}
    for name, index in corpus.indexes.items():
        if name not in saved["sources"] and index.identity["digest"] in names:
            yield name, names[index.identity["digest"]]


def _other_mixture(new: Era, saved: Era) -> str:
    if list(saved.sizes) != list(new.sizes):
        return f"the sources are {list(new.sizes)}, and the saved ones {list(saved.sizes)}"
    if saved.weights != new.weights:
        return f"the weights are {_weights(new)}, and the saved ones {_weights(saved)}"
    if saved.max_passes != new.max_passes:
        return f"max_passes is {new.max_passes}, and the saved job had {saved.max_passes}"
    if saved.tokens != new.tokens:
        return f"tokens is {new.tokens}, and the saved job had {saved.tokens}"
    return ""


class _Lost(Exception):
    """A source was removed from the corpus, and its files are no longer where they were."""

    def __init__(self, name: str, error: Exception) -> None:
        self.cause = f"the files of the removed source {name!r} cannot be read ({error})"
        super().__init__(f"{self.cause}; keep it in sources with the weight 0 for this resume")


def _bring_back(corpus: "Corpus", names: set[str]) -> None:
    """Index removed sources again, since chunks that were begun finish as they were."""
    for name in sorted(names - set(corpus.indexes)):
        then = corpus.identities[name]
        source = Source([path or "/" for path in then["paths"]], **then.get("read_as", {}))
        try:
            index = index_part(name, source, corpus.options, corpus.sizing.order)
            if index.identity["digest"] != then["digest"]:
                raise ValueError(f"found {_files(index.identity)} in place of {_files(then)}")
            corpus.add_sources({name: index})
        except StorageError:
            raise
        except (OSError, ValueError) as error:
            raise _Lost(name, error) from None


def _other_rows(corpus: "Corpus", epoch: int, under_way: list[BegunChunk]) -> str:
    """Start the chunks that were begun again. If they come out otherwise, say so."""
    first, last = under_way[0].number, under_way[-1].number
    chunks = list(zip(range(first, last + 1), corpus.chunks(epoch, first), strict=False))
    try:
        found = map_on_cluster(
            functools.partial(_begin, corpus.recipe),
            chunks,
            corpus.options.task_options,
            ProgressLine(f"Compared {{}} of {len(chunks)} chunks with the saved ones."),
            lambda failed: (known.file.name for _, chunk in failed for known in chunk.files),
        )
    except StorageError:  # That says nothing about the chunks, so the user may try again.
        raise
    except Exception as error:
        return f"they cannot be made again ({str(error).splitlines()[-1]})"
    begun = [chunk for chunk in found if chunk]
    is_same = len(begun) == len(under_way) and all(map(BegunChunk.fits, under_way, begun))
    return "" if is_same else "they come out with other rows"


def _begin(recipe: Recipe, chunks: Sequence[tuple[int, Chunk]]) -> list[BegunChunk | None]:
    firsts = ((number, next(recipe.make(chunk, noted=True), None)) for number, chunk in chunks)
    return [
        None if block is None else BegunChunk.of(number, summarize(recipe.wanted.tokens, block))
        for number, block in firsts
    ]


def _warning(cause: str, under_way: list[BegunChunk], era: Era, repeating: list[str]) -> str:
    if not (cause or repeating):
        return ""
    given_up, repeats = "gives up nothing", "No row repeats"
    if cause:
        count, rows = len(under_way), sum(chunk.rows or 0 for chunk in under_way)
        amount = f"{rows:,} rows" if rows else f"about {count * era.chunk_bytes:,} bytes"
        given_up = (
            f"gives up the unread part of {count:,} chunks that were begun, of {amount} in all, "
            f"because {cause}"
        )
    if repeating:
        repeats = f"The sources {repeating} start a new pass, so rows that they gave may repeat"
    return f"remix=True {given_up}. {repeats}"


def _files(identity: dict[str, Any]) -> str:
    return f"{identity['files']:,} files of {identity['bytes']:,} bytes (hash {identity['digest']})"


def _weights(era: Era) -> object:
    return era.weights[0][1] if era.weights and len(era.weights) == 1 else era.weights
