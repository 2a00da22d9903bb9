"""A corpus as a seekable stream: its chunks, and its description in a state."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from .._common.seekable import ChunkSummary
from .chunk import Chunk, Ending, Recipe, Step, summarize
from .formats import Wanted, merge_schemas
from .index import SourceIndex
from .mixture import Era, PassSize, chunk_bounds, in_force
from .options import CorpusOptions
from .order import Line, random_key
from .parts import SourceParts, side_by_side
from .remix import resumed
from .sample import Measured, Sample, draw, known_without_sample, measure, needs_sample
from .warming import warm_up

logger = logging.getLogger("ray_equal_split")


class Corpus:
    """Sources, their mixture, and the work that each chunk gets.

    Attributes:
        sizing: The reading by which pieces are cut, and in it the version of the order.
        eras: The mixtures that are in force, one after the other.
        identities: What a state holds of each source. Those that a remix has removed stay, so that
            they can come back.
        samples: Rows of each source, kept so that a further step need not read them again.
    """

    gave_up = False
    warning = ""

    def __init__(
        self,
        options: CorpusOptions,
        indexes: dict[str, SourceIndex],
        recipe: Recipe,
        samples: dict[tuple[str, Wanted], Sample] | None = None,
    ) -> None:
        self.options, self.recipe, self.samples = options, recipe, samples or {}
        self.sizing = recipe.wanted._replace(as_written=frozenset(), rough=True)
        self.measured: dict[str, Measured] = {}
        self.start_with(indexes)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"samples": {}}

    def start_with(self, indexes: dict[str, SourceIndex]) -> None:
        """Become a new stream over these sources."""
        self.add_sources(indexes)
        options = self.options
        self.first_era = Era.first(
            self._sizes(), options.weights, options.tokens, options.chunk_bytes
        )
        self.eras = [self.first_era]
        self.identities: dict[str, Any] = {
            name: {**index.identity, "paths": index.paths, "line": index.line_digest(options)}
            for name, index in indexes.items()
        }

    def add_sources(self, indexes: dict[str, SourceIndex]) -> None:
        """Be able to read these sources, and know their columns and tokens."""
        self.indexes: dict[str, SourceIndex] = getattr(self, "indexes", {}) | indexes
        if self.options.weights or len(self.indexes) > 1:
            new = [name for name in self.indexes if name not in self.measured]
            found = side_by_side(self._measure, new, is_local=len(new) == 1)
            self.measured = self.measured | dict(zip(new, found, strict=True))
        self.schemas = [m.schema for m in self.measured.values() if m.schema is not None]
        merge_schemas([] if self.recipe.steps else self.schemas)  # A conflict is an error now.

    def _measure(self, name: str) -> Measured:
        index, recipe, options = self.indexes[name], self.recipe, self.options
        if not needs_sample(index, recipe, options):
            return known_without_sample(index, recipe)
        if (key := (name, recipe.wanted)) not in self.samples:
            self.samples[key] = draw(index, recipe, options)
        return measure(self.samples[key], index, recipe, options)

    def ended(self, ending: Ending, options: CorpusOptions) -> "Corpus":
        """This corpus with a last piece of work, which changes nothing that was measured."""
        ended = copy.copy(self)
        ended.options, ended.recipe = options, replace(self.recipe, ending=ending)
        return ended

    @property
    def _without_tokens(self) -> list[str]:
        return [
            n
            for n in self.options.sources
            if n in self.measured and self.measured[n].tokens is None
        ]

    def _sizes(self) -> dict[str, PassSize]:
        sizes = {}
        for name in self.options.sources:
            index, tokens = self.indexes[name], 0
            length = int(index.sizes.sum())
            if self.options.weights:
                tokens = index.nbytes if self._without_tokens else self.measured[name].tokens or 0
                if not tokens and any(shares[name] for _, shares in self.options.weights):
                    raise ValueError(
                        f"source {name!r} gave no tokens in a sample of its rows, so it cannot "
                        "fill its weight; check the transform, or give it the weight 0"
                    )
            elif index.counts_tokens:
                tokens = length
            sizes[name] = PassSize(length, index.nbytes, tokens)
        return sizes

    # The `Seekable` protocol

    @property
    def blocks_per_chunk(self) -> int:
        return self.recipe.blocks

    @property
    def summarize(self) -> Callable[[pa.Table], ChunkSummary]:
        return functools.partial(summarize, self.options.column)

    def warm_up(self) -> None:
        recipe = self.recipe
        loaders: list[Callable[[], object]] = [s.preload for s in recipe.steps if s.preloads]
        if recipe.ending and recipe.ending.preload:
            loaders.append(recipe.ending.preload)
        # With other options, such as a `runtime_env`, the reading tasks may get other workers.
        if self.options.task_options.keys() <= {"num_cpus", "memory"}:
            warm_up(loaders, self.count_chunks(0, 0))

    def file_hashes(self) -> list[bytes]:
        return [known.mark for name in self.options.sources for known in self.indexes[name].files]

    def count_chunks(self, epoch: int, first: int) -> int:
        eras = [era for era in self._eras_from(epoch, first) if era.epoch <= epoch]
        return max(0, eras[-1].end(epoch) - first)

    def chunks(self, epoch: int, first: int, block: int = 0) -> Iterator[Chunk]:
        if self.options.weights and self._without_tokens and not (epoch or first):
            logger.warning(
                "The sources %s have no tokens in column %r, so weights and tokens= count bytes. "
                "Let tokenize() follow read_corpus directly, or name the column with column=.",
                self._without_tokens,
                self.options.column,
            )
        lines = self.lines()

        def snap(name: str, position: int) -> int:
            return lines[name].nearest_edge(position)

        for number, before, after in chunk_bounds(
            self._eras_from(epoch, first), epoch, first, snap
        ):
            sources = []
            for name in sorted(before):
                index, part = self.indexes[name], functools.cache(self.indexes[name].part)
                if parts := list(map(part, lines[name].stretches(before[name], after[name]))):
                    sources.append(SourceParts(name, index.schema, index.counts_tokens, parts))
            key = random_key(self.options.seed, epoch, number) if self.options.shuffle else None
            yield Chunk(sources, self.schemas, key, block if number == first else 0, self.sizing)

    def describe(self, epoch: int, first: int) -> dict[str, Any]:
        return {
            "options": self.stream_options(),
            "verbatim": list(self.sizing.verbatim),
            "sources": self.identities,
            "eras": [era.to_json() for era in self._eras_from(epoch, first)],
        }

    def resumed(
        self, saved: dict[str, Any], epoch: int, begun: int, *, remix: bool, check: bool
    ) -> "Corpus":
        return resumed(self, saved, epoch, begun, remix, check)

    def _eras_from(self, epoch: int, first: int) -> list[Era]:
        """A state forgets the eras before it. To go back that far is to start as a new corpus."""
        return in_force(self.eras, epoch, first) or [self.first_era]

    def lines(self) -> dict[str, Line]:
        seed = self.options.seed if self.options.shuffle else None
        return {name: index.line(seed) for name, index in self.indexes.items()}

    def stream_options(self) -> dict[str, Any]:
        """All that decides the rows' order, except the mixture and the user's own transform."""
        options, recipe = self.options, self.recipe
        found = {
            name: getattr(options, name) for name in ("seed", "shuffle", "chunk_bytes", "column")
        }
        found["columns"] = options.columns and sorted(options.columns)
        if self.sizing.order > 1:
            found["order"] = self.sizing.order
        stages: list[Step | Ending] = [*recipe.steps, *([recipe.ending] if recipe.ending else [])]
        for stage in stages:
            found |= {f"{stage.name}'s {name}": value for name, value in stage.options.items()}
        return found
