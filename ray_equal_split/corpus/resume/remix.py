"""Carries out a change of a corpus, for a resume with `remix=True` or for a phase of `Steps`.

The chunks that were being read at that point are finished, mixed anew or discarded. After them a
new `Era` starts.
"""

import math
from dataclasses import dataclass, field, replace
from enum import Enum
from itertools import islice
from typing import NamedTuple

from ..._common.seekable import BegunChunk, ChunkSummary, Consumed
from ..chunk.making import make_chunk
from ..chunk.recipe import Recipe
from ..chunk.summary import summarize
from ..corpus import Corpus
from ..files.stores import StorageError
from ..order.chunks import Chunk
from ..order.mixture import Era, Positions, Remnants, in_force
from .plan import Plan
from .remnants import on_chunks, remnants_of, still_fitting, traced, without_parts
from .saved import Saved

# At a resume, so little of the old mixture may still follow. A phase allows none.
_SHARE_OF_AN_EPOCH, _STEPS = 0.01, 4


class Fate(Enum):
    """What becomes of the unread rows of the chunks that were begun."""

    FINISHED = "they come as they would have, before the change takes effect"
    KEPT = "they are remnants, which the new era reads first"
    DISCARDED = "they cannot be found again"


class Outcome(NamedTuple):
    """What a remix gives. `Seekable` describes the last two."""

    eras: list[Era]
    moves_on: bool
    warning: str


@dataclass
class Remix:
    """One change, at the place of a state.

    Attributes:
        corpus: The new one, with the saved eras.
        begun: No chunk of the epoch from this one on has a consumed row.
        is_phase: Whether this very job has made the state. Then nothing but the change can differ.
        losses: What is not trained on, in words.
    """

    corpus: Corpus
    saved: Saved
    plan: Plan
    epoch: int
    begun: int
    consumed: Consumed | None
    is_phase: bool
    losses: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        lines, place = self.corpus.lines(), (self.epoch, self.begun)
        self._lines = {name: lines[name] for name in lines if name not in self.plan.restarted}
        self._eras = [era for era in self.saved.eras if (era.epoch, era.chunk) <= place]
        self._first = self.saved.begun[0].number if self.saved.begun else self.begun

    def outcome(self) -> Outcome:
        plan, saved, restarted = self.plan, self.saved, self.plan.restarted
        old = self._with_fitting_remnants(self._eras[-1])
        fate, remnants = self._fate_of_begun_chunks(old)
        new = self.corpus.first_era
        if not (self.corpus.sizing.rules.recounts or fate is Fate.DISCARDED):
            new = _with_counts_of([saved.eras[-1], old], new, restarted)
        is_recounted = new.weights and new.sizes != saved.eras[-1].sizes
        if not (plan.mixes_anew or is_recounted or self.losses or fate is Fate.DISCARDED):
            return Outcome(saved.eras, False, self._warning())

        discarded = self._unread_tokens(old) if fate is Fate.DISCARDED else 0
        era = old.remixed(new, self.epoch, self.begun, self._snap, restarted, remnants, discarded)
        if plan.moves_tokens:
            kept, torn = without_parts(era.remnants)
            era = replace(era, remnants=kept)
            self.losses += [f"the rest of {torn:,} sequences that pack has cut"] * bool(torn)
        self._check_caps(old, era, fate)
        if fate is not Fate.FINISHED or not self.begun:
            return Outcome([era], bool(self.begun), self._warning())
        finishing = [
            each for each in self._eras if (each.epoch, each.chunk) < (era.epoch, era.chunk)
        ]
        return Outcome([*finishing, era], False, self._warning())

    def _snap(self, name: str, position: int) -> int:
        return self._lines[name].nearest_edge(position) if name in self._lines else position

    def _positions(self, chunk: int) -> Positions:
        return in_force(self._eras, self.epoch, chunk)[0].positions(self.epoch, chunk, self._snap)

    def _with_fitting_remnants(self, old: Era) -> Era:
        """A new transform may have changed the rows that an earlier remix left unread."""
        if self.is_phase:
            return old
        going_on = {n: own for n, own in old.remnants.items() if n not in self.plan.restarted}
        reached = self._positions(self.begun)
        ahead = replace(old, remnants=going_on).without_remnants_before(reached)
        remnants, lost = still_fitting(self.corpus, ahead)
        if not lost:
            return old
        self.losses.append(
            f"at most {lost:,} rows that an earlier remix left unread, and that changed"
        )
        return replace(old, remnants=remnants)

    def _fate_of_begun_chunks(self, old: Era) -> tuple[Fate, Remnants]:
        plan, saved, consumed = self.plan, self.saved.begun, self.consumed
        if not saved:
            return Fate.DISCARDED if plan.gives_up else Fate.FINISHED, {}
        if cause := plan.gives_up or self._why_not_the_same():
            self.losses.append(f"{_unread_part(saved, old)}, because {cause}")
            return Fate.DISCARDED, {}
        must_stop = self.is_phase or bool(plan.packing)
        few_chunks = -1 if must_stop else _SHARE_OF_AN_EPOCH * self.corpus.first_era.end(0)
        if not (plan.mixes_anew and consumed and self.begun - self._first > few_chunks):
            return Fate.FINISHED, {}
        begun = traced(self.corpus, self._begun_chunks(), consumed)
        rows_left = sum(each.is_left.sum() for each in begun)
        chunks_left = sum(each.is_left.mean() for each in begun)
        if not must_stop and (
            rows_left <= _STEPS * consumed.step_rows or chunks_left <= few_chunks
        ):
            return Fate.FINISHED, {}
        return Fate.KEPT, remnants_of(self.corpus, begun, old, self._positions(self.begun))

    def _begun_chunks(self) -> list[Chunk]:
        """As the saved job made them."""
        chunks = islice(self.corpus.chunks(self.epoch, self._first), self.begun - self._first)
        return [chunk._replace(packing={**chunk.packing, **self.plan.packing}) for chunk in chunks]

    def _why_not_the_same(self) -> str:
        """Start the chunks that were begun again. If they come out otherwise, say so."""
        if self.is_phase:
            return ""
        saved = self.saved.begun  # A state of version 2 describes only the first of them.
        chunks = self._begun_chunks()[: saved[-1].number + 1 - self._first]
        try:
            summaries = on_chunks(_summary, self.corpus, chunks)
        except StorageError:  # That says nothing about the chunks, so the user may try again.
            raise
        except Exception as error:
            return f"they cannot be made again ({str(error).splitlines()[-1]})"
        found = [BegunChunk(n, *each) for n, each in enumerate(summaries, self._first) if each]
        is_same = len(found) == len(saved) and all(map(BegunChunk.fits, saved, found))
        return "" if is_same else "they come out with other rows"

    def _unread_tokens(self, old: Era) -> int:
        """An estimate for begun chunks that cannot be made again, from the rows consumed."""
        consumed, chunks = self.consumed, self.saved.begun
        if not (consumed and chunks and old.weights):
            return 0
        before, after = self._positions(self._first), self._positions(self.begun)
        sizes = ((name, size) for name, size in old.sizes.items() if name in before)
        tokens = sum((after[n] - before[n]) * size.tokens // size.length for n, size in sizes)
        in_earlier_blocks = tokens / len(chunks) * consumed.block / self.corpus.recipe.blocks
        rows = consumed.frontier - consumed.row - sum(map(len, consumed.pending))
        pack_tokens = self.saved.options.get("pack's max_length")
        row_tokens = pack_tokens or tokens / max(1, sum(chunk.rows or 0 for chunk in chunks))
        return max(0, round(tokens - in_earlier_blocks - rows * row_tokens))

    def _check_caps(self, old: Era, era: Era, fate: Fate) -> None:
        """Refuse a remix by which a source would use up its `max_passes` with discarded rows."""
        discards = fate is Fate.DISCARDED
        before = self._positions(self._first if discards else self.begun)
        lengths = {name: size.length for name, size in old.sizes.items() if discards}
        for name, length in (lengths | self.plan.restarted).items():
            has_weight = name in before and any(shares.get(name) for _, shares in era.weights or ())
            is_ended = has_weight and era.is_used_up(name)
            if is_ended and round(before[name] / length, 3) < era.max_passes[name]:
                passes = math.ceil(era.starts[name] / era.sizes[name].length)
                raise ValueError(
                    f"source {name!r} would give no more rows, because this change ends its "
                    "current pass early, and that pass counts toward "
                    f"max_passes={era.max_passes[name]}. To read it again, including the rows "
                    f"that were trained on already, pass max_passes={passes + 1}. To go on "
                    "without it, give it the weight 0"
                )

    def _warning(self) -> str:
        repeating = self.plan.repeating
        if not (self.losses or repeating):
            return ""
        repeats = "No row repeats"
        if repeating:
            repeats = f"The sources {repeating} start a new pass, so rows that they gave may repeat"
        return f"remix=True skips {', and '.join(self.losses) or 'nothing'}. {repeats}"


def _with_counts_of(eras: list[Era], new: Era, restarted: dict[str, int]) -> Era:
    counted = {name: size for era in eras if era.weights for name, size in era.sizes.items()}
    kept = {name: counted[name] for name in new.sizes if name in counted and name not in restarted}
    return replace(new, sizes=new.sizes | kept)


def _unread_part(chunks: list[BegunChunk], era: Era) -> str:
    rows = sum(chunk.rows or 0 for chunk in chunks)
    amount = f"{rows:,} rows" if rows else f"about {len(chunks) * era.chunk_bytes:,} bytes"
    return f"the unread part of {len(chunks):,} chunks that were begun, of {amount} in all"


def _summary(recipe: Recipe, chunk: Chunk) -> ChunkSummary | None:
    block = next(make_chunk(recipe, chunk, noted=True), None)
    return None if block is None else summarize(recipe.wanted.tokens, block)
