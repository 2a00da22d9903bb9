"""A corpus as a seekable stream: its chunks, and its description in a state."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from .._common.seekable import ChunkSummary
from .advice import repeat_warnings
from .chunk import Chunk, Ending, Recipe, Step, summarize
from .formats import Wanted, merge_schemas
from .index import SourceIndex
from .mixture import Era, PassSize, chunk_bounds, in_force
from .options import CorpusOptions
from .order import Line, random_key
from .parts import SourceParts, side_by_side
from .remix import resumed
from .sample import (
    Measured,
    Sample,
    draw,
    keeps_its_tokens,
    known_without_sample,
    measure,
    needs_sample,
)
from .warming import warm_up

logger = logging.getLogger("ray_equal_split")


class Corpus:
    """Sources, their mixture, and the work that each chunk gets.

    Attributes:
        sizing: The reading by which pieces are cut, and in it the version of the order.
        eras: The mixtures that are in force, one after the other.
        identities: What a state holds of each source. Those that a remix has removed stay, so that
            they can come back.
        warned: The topics on which the call that made it, or an earlier one, has warned.
        samples: Rows of each source, kept so that a further step need not read them again.
    """

    gave_up = False
    warning = ""
    warned = frozenset[str]()

    def __init__(
        self,
        options: CorpusOptions,
        indexes: dict[str, SourceIndex],
        recipe: Recipe,
        samples: dict[tuple[str, Wanted, bool], Sample] | None = None,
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
            self._sizes(), options.weights, options.tokens, options.chunk_bytes, options.max_passes
        )
        self.eras = [self.first_era]
        self.identities = {name: _identity(index, options) for name, index in indexes.items()}

    def add_sources(self, indexes: dict[str, SourceIndex]) -> None:
        """Be able to read these sources, and know their columns and tokens."""
        self.indexes: dict[str, SourceIndex] = getattr(self, "indexes", {}) | indexes
        if self.options.weights or len(self.indexes) > 1:
            new = [name for name in self.indexes if name not in self.measured]
            found = side_by_side(lambda name: self._measure(name, self.options), new, len(new) == 1)
            self.measured = self.measured | dict(zip(new, found, strict=True))
        self.schemas = [m.schema for m in self.measured.values() if m.schema is not None]
        merge_schemas([] if self.recipe.steps else self.schemas)  # A conflict is an error now.

    def _measure(self, name: str, options: CorpusOptions) -> Measured:
        index, recipe = self.indexes[name], self.recipe
        if not needs_sample(index, recipe, options):
            return known_without_sample(index, recipe)
        if keeps_its_tokens(index, recipe):  # Then a small sample will do, to find the columns.
            found = self._sampled(name, options.changed(weights=None))
            return known_without_sample(index, recipe)._replace(schema=found.schema)
        return self._sampled(name, options)

    def _sampled(self, name: str, options: CorpusOptions) -> Measured:
        index, recipe = self.indexes[name], self.recipe
        if (key := (name, recipe.wanted, bool(options.weights))) not in self.samples:
            self.samples[key] = draw(index, recipe, options)
        return measure(self.samples[key], index, recipe, options)

    def measure_tokens(self, name: str) -> Measured:
        """What weights would need to know of a source, also if the corpus has none."""
        options = self.options
        if options.weights:
            return self.measured[name]
        return self._measure(name, options.changed(weights=[(0, {name: 1.0})]))

    def ended(self, ending: Ending, options: CorpusOptions) -> "Corpus":
        """This corpus with a last piece of work, which changes nothing that was measured."""
        ended = copy.copy(self)
        ended.options, ended.recipe = options, replace(self.recipe, ending=ending)
        return ended

    @property
    def counts_bytes(self) -> bool:
        """Whether weights are shares of bytes, because some source has no tokens."""
        return bool(self.options.weights and self._without_tokens)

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
        if set(self.options.task_options or ()) <= {"num_cpus", "memory"}:
            warm_up(loaders, self.count_chunks(0, 0))

    def file_hashes(self) -> list[bytes]:
        return [known.mark for name in self.options.sources for known in self.indexes[name].files]

    def count_chunks(self, epoch: int, first: int) -> int:
        eras = [era for era in self._eras_from(epoch, first) if era.epoch <= epoch]
        return max(0, eras[-1].end(epoch) - first)

    def chunks(self, epoch: int, first: int, block: int = 0) -> Iterator[Chunk]:
        if self.counts_bytes and not (epoch or first):
            logger.warning(
                "The sources %s have no tokens in column %r, so weights and tokens= count bytes. "
                "Let tokenize() follow read_corpus directly, or name the column with column=.",
                self._without_tokens,
                self.options.column,
            )
            for text in repeat_warnings(self.first_era, "bytes").values():
                logger.warning(text)
        lines, is_holdout = self.lines(), self.options.part == "holdout"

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
            key = random_key(self.options.seed, 0 if is_holdout else epoch, number)
            yield Chunk(
                sources,
                self.schemas,
                key if self.options.shuffle else None,
                block if number == first else 0,
                self.sizing,
                {name: position / lines[name].length for name, position in after.items()},
            )

    def check_split(self, method: str, options: dict[str, Any]) -> None:
        """Refuse one of Ray's own splits, if it would put a row on both sides."""
        is_weighted = bool(self.options.weights)
        varies = is_weighted or (self.options.shuffle and self.options.part == "train")
        if method == "train_test_split":
            leaks, cause = is_weighted, "under weights= an epoch may have a row several times"
        elif options.get("split_type") == "hash":
            leaks, cause = varies and bool(self.recipe.ending), "each epoch has other packs"
        else:
            leaks, cause = varies, "it chooses rows by their place, which changes with each epoch"
        if leaks:
            raise ValueError(
                f"{method} would leak test rows into training, since {cause}. Read the corpus "
                'twice instead, with holdout=0.01 and with holdout=0.01, part="holdout"'
            )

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
        reshuffles = self.options.part == "train"
        return {name: index.line(seed, reshuffles) for name, index in self.indexes.items()}

    def stream_options(self) -> dict[str, Any]:
        """All that decides the rows' order, except the mixture and the user's own transform."""
        options, recipe = self.options, self.recipe
        found = {
            name: getattr(options, name) for name in ("seed", "shuffle", "chunk_bytes", "column")
        }
        found["columns"] = options.columns and sorted(options.columns)
        if options.holdout:
            found |= {"holdout": options.holdout, "part": options.part}
        if self.sizing.order > 1:
            found["order"] = self.sizing.order
        stages: list[Step | Ending] = [*recipe.steps, *([recipe.ending] if recipe.ending else [])]
        for stage in stages:
            found |= {f"{stage.name}'s {name}": value for name, value in stage.options.items()}
        return found


def _identity(index: SourceIndex, options: CorpusOptions) -> dict[str, Any]:
    """What a state holds of a source. docs/resume.md describes the keys."""
    found = {**index.identity, "paths": index.paths, "line": index.line_digest(options)}
    declared = index.declared.to_json()
    return found | {"length": int(index.sizes.sum())} | ({"read_as": declared} if declared else {})
