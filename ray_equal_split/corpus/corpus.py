"""A corpus as one frozen value, from which any chunk of any epoch follows."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import Any

import pyarrow as pa

from .._common.chance import random_key
from .chunk.recipe import Recipe
from .chunk.stages import Ending, Stage
from .formats.base import Wanted
from .index.source_index import SourceIndex
from .options import CorpusOptions
from .order.chunks import Chunk, Stretch
from .order.line import Line, Remnant
from .order.mixture import Era, chunk_bounds, in_force
from .tokens.sample import Measured, Samples


@dataclass(frozen=True, eq=False, repr=False)
class Corpus:
    """Sources, their mixture, and the work that each chunk gets. `building` makes one.

    Attributes:
        sizing: The reading by which pieces are cut, and in it the rules of the order.
        measured: Each source's columns and tokens, if a mixture needs them.
        samples: What those were measured on, which a further stage can use again.
        first_era: The mixture that its options ask for, from the start of training.
        eras: The mixtures that are in force, one after the other.
        identities: What a state holds of each source. Those that a remix has removed stay, so that
            they can come back.
    """

    options: CorpusOptions
    indexes: dict[str, SourceIndex]
    recipe: Recipe
    sizing: Wanted
    measured: dict[str, Measured]
    samples: Samples
    first_era: Era
    eras: list[Era]
    identities: dict[str, dict[str, Any]]

    @property
    def schemas(self) -> list[pa.Schema]:
        return [found.schema for found in self.measured.values() if found.schema is not None]

    def count_chunks(self, epoch: int, first: int) -> int:
        eras = [era for era in self.eras_from(epoch, first) if era.epoch <= epoch]
        return max(0, eras[-1].end(epoch) - first)

    def chunks(self, epoch: int, first: int, block: int = 0) -> Iterator[Chunk]:
        lines, is_holdout = self.lines(), self.options.part == "holdout"

        def snap(name: str, position: int) -> int:
            return lines[name].nearest_edge(position)

        eras = self.eras_from(epoch, first)
        for number, before, after in chunk_bounds(eras, epoch, first, snap):
            remnants = in_force(eras, epoch, number)[0].remnants
            sources = list[Stretch]()
            for name in sorted(before):
                own, start, stop = remnants.get(name, []), before[name], after[name]
                sources += self.stretches_between(name, lines[name], start, stop, own)
            key = random_key(self.options.seed, 0 if is_holdout else epoch, number)
            yield Chunk(
                sources,
                self.schemas,
                key if self.options.shuffle else None,
                block if number == first else 0,
                self.sizing,
                {name: position / lines[name].length for name, position in after.items()},
                self.recipe.kept,
                self.recipe.ending.options if self.recipe.ending else {},
            )

    def stretches_between(
        self, name: str, line: Line, start: int, stop: int, remnants: list[Remnant]
    ) -> Iterator[Stretch]:
        """What lies between two positions of a source's line: any remnants, and then the rest."""
        index = self.indexes[name]

        def stretch(origin: int, end: int) -> Stretch:
            pieces = list(starmap(functools.cache(index.piece), line.slots(origin, end)))
            return Stretch(name, index.schema, pieces, index.counts_tokens, (origin, end))

        for remnant in remnants:
            if cut := remnant.cut(start, stop, line.seed):
                yield stretch(remnant.origin, remnant.end)._replace(remnant=remnant, cut=cut)
        if (start := max([start, *(remnant.stop for remnant in remnants)])) < stop:
            yield stretch(start, stop)

    def eras_from(self, epoch: int, first: int) -> list[Era]:
        """A state forgets the eras before it. To go back that far is to start as a new corpus."""
        return in_force(self.eras, epoch, first) or [self.first_era]

    def lines(self) -> dict[str, Line]:
        seed = self.options.seed if self.options.shuffle else None
        reshuffles = self.options.part == "train"
        return {name: Line.of(index, seed, reshuffles) for name, index in self.indexes.items()}

    def stream_options(self) -> dict[str, Any]:
        """All that decides the rows' order, except the mixture and the user's own transform."""
        options = self.options
        found = {
            name: getattr(options, name) for name in ("seed", "shuffle", "chunk_bytes", "column")
        }
        found["columns"] = options.columns and sorted(options.columns)
        if options.holdout:
            found |= {"holdout": options.holdout, "part": options.part}
        found["order"] = self.sizing.rules.version
        for stage in self._stages:
            found |= {f"{stage.name}'s {name}": value for name, value in stage.options.items()}
        return found

    def allows(self, option: str, saved: Any) -> bool:
        """Whether a job may go on that was saved with another value of one of `stream_options`."""
        owner, _, name = option.partition("'s ")
        return any(stage.name == owner and stage.allows(name, saved) for stage in self._stages)

    @property
    def _stages(self) -> list[Stage | Ending]:
        return [*self.recipe.stages, *([self.recipe.ending] if self.recipe.ending else [])]
