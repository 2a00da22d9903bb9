"""Carries out a remix: it finds what can be kept of the begun chunks, and starts a new era."""

import math
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

from ..._common.seekable import BegunChunk, ChunkSummary
from ..chunk.making import make_chunk
from ..chunk.recipe import Recipe
from ..chunk.summary import summarize
from ..corpus import Corpus
from ..files.stores import StorageError
from ..order.chunks import Chunk
from ..order.mixture import Era, in_force
from .plan import Plan
from .remnants import StatePlace, on_chunks, still_fitting, unread_rows
from .saved import Saved


class Outcome(NamedTuple):
    """What a remix gives. `Seekable` describes the last two."""

    eras: list[Era]
    gave_up: bool
    warning: str


def remixed(corpus: Corpus, saved: Saved, plan: Plan, place: StatePlace) -> Outcome:
    epoch, begun, restarted = place.epoch, place.begun, plan.restarted
    gives_up = plan.gives_up or _other_rows(corpus, epoch, saved.begun)
    lines = {name: line for name, line in corpus.lines().items() if name not in restarted}

    def snap(name: str, position: int) -> int:
        return lines[name].nearest_edge(position) if name in lines else position

    earlier = [era for era in saved.eras if (era.epoch, era.chunk) <= (epoch, begun)]
    old, losses = earlier[-1], []
    reached = old.positions(epoch, begun, snap)
    going_on = {name: own for name, own in old.remnants.items() if name not in restarted}
    ahead = replace(old, remnants=going_on).without_remnants_before(reached)
    remnants, lost = still_fitting(corpus, ahead)
    if lost:
        old = replace(old, remnants=remnants)
        losses.append(f"at most {lost:,} rows that an earlier remix left unread, and that changed")

    first, unread = saved.begun[0].number if saved.begun else begun, None
    if saved.begun and gives_up:
        losses.append(f"{_unread_part(saved.begun, old)}, because {gives_up}")
    elif saved.begun and plan.mixes_anew:
        unread = unread_rows(corpus, place, first, old, reached)
    if unread and unread.torn:
        losses.append(
            f"the rest of {unread.torn:,} sequences that pack has cut, and that were begun"
        )

    new, warning = corpus.first_era, _warning(losses, plan.repeating)
    if not (corpus.sizing.rules.recounts or gives_up):
        new = _with_counts_of([saved.eras[-1], old], new, restarted)
    is_recounted = new.weights and new.sizes != saved.eras[-1].sizes
    if not (plan.mixes_anew or gives_up or lost or is_recounted):
        return Outcome(saved.eras, False, warning)

    era = old.remixed(new, epoch, begun, snap, restarted, unread.remnants if unread else None)
    first = first if gives_up else begun
    before = in_force(earlier, epoch, first)[0].positions(epoch, first, snap)
    lengths = {name: size.length for name, size in old.sizes.items() if gives_up} | restarted
    _check_caps(era, {name: before[name] / lengths[name] for name in before if name in lengths})
    gave_up = bool(begun and (gives_up or unread))
    finishing = [each for each in earlier if (each.epoch, each.chunk) < (epoch, begun)]
    return Outcome([*finishing, era] if begun and not gave_up else [era], gave_up, warning)


def _with_counts_of(eras: list[Era], new: Era, restarted: dict[str, int]) -> Era:
    counted = {name: size for era in eras if era.weights for name, size in era.sizes.items()}
    kept = {name: counted[name] for name in new.sizes if name in counted and name not in restarted}
    return replace(new, sizes=new.sizes | kept)


def _unread_part(chunks: list[BegunChunk], era: Era) -> str:
    rows = sum(chunk.rows or 0 for chunk in chunks)
    amount = f"{rows:,} rows" if rows else f"about {len(chunks) * era.chunk_bytes:,} bytes"
    return f"the unread part of {len(chunks):,} chunks that were begun, of {amount} in all"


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


def _other_rows(corpus: Corpus, epoch: int, saved: list[BegunChunk]) -> str:
    """Start the chunks that were begun again. If they come out otherwise, say so."""
    if not saved:
        return ""
    first, count = saved[0].number, saved[-1].number + 1 - saved[0].number
    try:
        summaries = on_chunks(_summary, corpus, list(islice(corpus.chunks(epoch, first), count)))
    except StorageError:  # That says nothing about the chunks, so the user may try again.
        raise
    except Exception as error:
        return f"they cannot be made again ({str(error).splitlines()[-1]})"
    found = [BegunChunk(number, *each) for number, each in enumerate(summaries, first) if each]
    is_same = len(found) == len(saved) and all(map(BegunChunk.fits, saved, found))
    return "" if is_same else "they come out with other rows"


def _summary(recipe: Recipe, chunk: Chunk) -> ChunkSummary | None:
    block = next(make_chunk(recipe, chunk, noted=True), None)
    return None if block is None else summarize(recipe.wanted.tokens, block)


def _warning(losses: list[str], repeating: list[str]) -> str:
    if not (losses or repeating):
        return ""
    repeats = "No row repeats"
    if repeating:
        repeats = f"The sources {repeating} start a new pass, so rows that they gave may repeat"
    return f"remix=True gives up {', and '.join(losses) or 'nothing'}. {repeats}"
