"""Goes on with a corpus from a saved state: as it was, or under `remix` after any change."""

import copy
import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .._common.progress import ProgressLine
from .._common.seekable import BegunChunk, Consumed
from .chunk import Chunk, Recipe, summarize
from .differences import (
    Identity,
    differs,
    files_of,
    other_files,
    other_holdout,
    other_mixture,
    other_options,
    twins,
)
from .formats import ORDER, StorageError
from .mixture import Era, in_force
from .parallel import map_on_cluster
from .partition import index_part
from .remnants import still_fitting, unread_rows
from .source import Source
from .urls import location

if TYPE_CHECKING:
    from .stream import Corpus

_REMIX = "pass remix=True to load_state_dict()"
_LINE_OPTIONS = ("seed", "shuffle", "chunk_bytes", "column", "columns")


def resumed(
    new: "Corpus",
    saved: dict[str, Any],
    epoch: int,
    begun: int,
    remix: bool,
    check: bool,
    consumed: Consumed | None,
) -> "Corpus":
    """See `Seekable.resumed`."""
    corpus = _as_saved(new, saved)
    eras = [Era.from_json(era) for era in saved["eras"]]
    options = other_options(corpus, saved["options"])
    now = corpus.identities
    then = _saved_sources(saved, corpus, lines_differ=bool(set(options) & set(_LINE_OPTIONS)))
    mixture = other_mixture(corpus.first_era, eras[-1])
    differences = [*options.values(), *other_files(now, then)]
    if (differences or (mixture and not remix)) and not (begun or check):
        return new
    if other_part := options.get("holdout") or options.get("part"):
        _refuse(f"{other_part}, since another one would mix held-out and trained rows", begun)
    if corpus.options.holdout and (moved := next(other_holdout(now, then), None)):
        raise ValueError(moved)
    if differences and not remix:
        _refuse(f"{differences[0]}. Or {_REMIX} to go on with the change", begun)
    if mixture and not remix:
        _refuse(f"{mixture}; {_REMIX} to go on with the new mixture", begun)
    restarted = [n for n in now if differs(now[n], then.get(n, {}), "digest", "sample", "line")]
    if restarted and not remix:
        _refuse(f"source {restarted[0]!r} is cut into other pieces; {_REMIX} to go on", begun)

    corpus.identities, corpus.eras = _all_sources(now, then), eras
    under_way = [BegunChunk(*chunk) for chunk in saved.get("begun", ())]
    needed = {name for era in eras if begun for name in era.sizes}
    cause = ""  # For which the begun chunks cannot be finished.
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
    if remix:
        cause = cause or (_other_rows(corpus, epoch, under_way) if under_way else "")
        lengths = {name: _old_length(name, then, eras, corpus) for name in restarted}
        is_new_mixture = bool(mixture or restarted)
        losses = _remix(corpus, epoch, begun, under_way, consumed, lengths, cause, is_new_mixture)
        repeating = [*restarted, *(name for name, _ in twins(now, then))]
        corpus.warning = _warning(losses, repeating)
    return corpus


def _remix(
    corpus: "Corpus",
    epoch: int,
    begun: int,
    under_way: list[BegunChunk],
    consumed: Consumed | None,
    restarted: dict[str, int],
    cause: str,
    is_new_mixture: bool,
) -> list[str]:
    """Give the corpus its new era, if it needs one. Returns what that gives up."""
    earlier = [era for era in corpus.eras if (era.epoch, era.chunk) <= (epoch, begun)]
    old, new, losses = earlier[-1], corpus.first_era, []
    lines = {name: line for name, line in corpus.lines().items() if name not in restarted}

    def snap(name: str, position: int) -> int:
        return lines[name].nearest_edge(position) if name in lines else position

    reached = old.positions(epoch, begun, snap)
    going_on = {name: own for name, own in old.remnants.items() if name not in restarted}
    ahead = replace(old, remnants=going_on).without_remnants_before(reached)
    remnants, lost = still_fitting(corpus, ahead)
    if lost:
        old = replace(old, remnants=remnants)
        losses.append(f"at most {lost:,} rows that an earlier remix left unread, and that changed")
    if cause and under_way:
        rows = sum(chunk.rows or 0 for chunk in under_way)
        amount = f"{rows:,} rows" if rows else f"about {len(under_way) * old.chunk_bytes:,} bytes"
        losses.append(
            f"the unread part of {len(under_way):,} chunks that were begun, of {amount} in all, "
            f"because {cause}"
        )
    unread = None
    if is_new_mixture and under_way and consumed and not cause:
        numbers = range(under_way[0].number, begun)
        unread = unread_rows(corpus, epoch, numbers, consumed, old, reached)
    if unread and unread.torn:
        losses.append(
            f"the rest of {unread.torn:,} sequences that pack has cut, and that were begun"
        )

    # A state of order 1 has counts from another kind of sample. They stay while its rows do.
    keeps_counts = not cause and corpus.sizing.order == 1
    is_recounted = not keeps_counts and new.weights and corpus.eras[-1].sizes != new.sizes
    if is_new_mixture or cause or lost or is_recounted:
        kept = unread.remnants if unread else None
        era = old.remixed(new, epoch, begun, snap, restarted, keeps_counts, kept)
        first = under_way[0].number if cause and under_way else begun
        before = in_force(earlier, epoch, first)[0].positions(epoch, first, snap)
        lengths = {name: size.length for name, size in old.sizes.items()} | restarted
        cut_short = (name for name in before if name in restarted or (cause and name in lengths))
        _check_caps(era, {name: before[name] / lengths[name] for name in cut_short})
        corpus.gave_up = bool(begun and (cause or unread))
        finishing = earlier if begun and not corpus.gave_up else []
        corpus.eras = [*(e for e in finishing if (e.epoch, e.chunk) < (epoch, begun)), era]
    return losses


def _check_caps(era: Era, passes_read: dict[str, float]) -> None:
    """Refuse a remix by which a source would use up its `max_passes` with rows that it gives up."""
    for name, read in passes_read.items():
        has_weight = any(shares.get(name) for _, shares in era.weights or ())
        if has_weight and era.is_used_up(name) and round(read, 3) < era.max_passes[name]:
            passes = math.ceil(era.starts[name] / era.sizes[name].length)
            raise ValueError(
                f"source {name!r} would give no more rows, since the remix ends its pass early, "
                f"and that counts toward max_passes={era.max_passes[name]}. To read it again, with "
                f"the rows that it has given, pass max_passes={passes + 1}. To go on without it, "
                "give it the weight 0"
            )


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
    corpus.recipe = new.recipe.keeping(saved.get("kept", {}))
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
        now = corpus.identities.get(name, {})
        if now.get("read_as") == {"format": "csv"} and "read_as" not in identity:
            # That only says that a quote may span rows, as it did for the saved job.
            is_same = not lines_differ and not differs(now, identity, "length")
            sources[name] |= {key: now[key] for key in ("read_as", "line") if is_same}
    return sources


def _all_sources(now: dict[str, Identity], then: dict[str, Identity]) -> dict[str, Identity]:
    """The saved sources and today's. Each remembers the marks of all files that it ever had."""
    sources = then | now
    for name in (name for name in now if "marks" in now[name] and name in then):
        marks = {*now[name]["marks"].split(), *then[name].get("marks", "").split()}
        sources[name] = now[name] | {"marks": " ".join(sorted(marks))}
    return sources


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
            if differs(index.identity, then, "digest", "sample"):
                raise ValueError(f"found {files_of(index.identity)} in place of {files_of(then)}")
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


def _warning(losses: list[str], repeating: list[str]) -> str:
    if not (losses or repeating):
        return ""
    repeats = "No row repeats"
    if repeating:
        repeats = f"The sources {repeating} start a new pass, so rows that they gave may repeat"
    return f"remix=True gives up {', and '.join(losses) or 'nothing'}. {repeats}"
