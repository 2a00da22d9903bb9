"""A corpus as a seekable stream: its chunks, and its description in a state."""

import copy
import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from .._common.seekable import ChunkSummary, Consumed
from .chunk import Chunk, Recipe, summarize
from .counting import count, most_doubtful
from .formats import merge_schemas
from .index import SourceIndex
from .mixture import Era, PassSize, chunk_bounds, in_force
from .options import CorpusOptions
from .order import Line, Remnant, random_key
from .parts import SourceParts, side_by_side
from .remix import resumed
from .sample import (
    Measured,
    Samples,
    keeps_its_tokens,
    known_without_sample,
    measure,
    needs_sample,
)
from .steps import Ending, Step
from .warming import warm_up


class Corpus:
    """Sources, their mixture, and the work that each chunk gets.

    Attributes:
        sizing: The reading by which pieces are cut, and in it the version of the order.
        eras: The mixtures that are in force, one after the other.
        identities: What a state holds of each source. Those that a remix has removed stay, so that
            they can come back.
        warned: The topics on which the call that made it, or an earlier one, has warned.
    """

    gave_up = False
    warning = ""
    warned = frozenset[str]()

    def __init__(
        self,
        options: CorpusOptions,
        indexes: dict[str, SourceIndex],
        recipe: Recipe,
        samples: Samples | None = None,
    ) -> None:
        self.options, self.recipe, self.samples = options, recipe, samples or Samples()
        self.sizing = recipe.wanted._replace(as_written=frozenset(), rough=True)
        self.measured: dict[str, Measured] = {}
        self.start_with(indexes)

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
            while name := most_doubtful(self.measured, self.options):
                tokens, error = count(self.indexes[name], self.recipe, self.options)
                self.measured[name] = self.measured[name]._replace(tokens=tokens, error=error)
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
        return measure(self.samples.of(index, recipe, options), index, recipe, options)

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
    def without_tokens(self) -> list[str]:
        """The sources whose tokens the weights would count, if they had any."""
        if not self.options.weights or self.options.unit == "bytes":
            return []
        return [name for name in self.options.sources if self.measured[name].tokens is None]

    def _sizes(self) -> dict[str, PassSize]:
        sizes, counts_bytes = {}, self.options.unit == "bytes" or bool(self.without_tokens)
        for name in self.options.sources:
            index, tokens = self.indexes[name], 0
            length = int(index.sizes.sum())
            if self.options.weights:
                tokens = index.nbytes if counts_bytes else self.measured[name].tokens or 0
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

    def check(self) -> None:
        options = self.options
        if self.without_tokens and (options.tokens or len(options.sources) > 1):
            raise ValueError(
                f"weights and tokens= count tokens, and the sources {self.without_tokens} have "
                f"none in column {options.column!r}. Let tokenize() follow read_corpus directly, "
                'or name their column with column=. To count bytes, pass unit="bytes"'
            )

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

    def is_remixed(self, epoch: int) -> bool:
        return any(era.epoch == epoch and (era.chunk or era.remnants) for era in self.eras)

    def count_chunks(self, epoch: int, first: int) -> int:
        eras = [era for era in self._eras_from(epoch, first) if era.epoch <= epoch]
        return max(0, eras[-1].end(epoch) - first)

    def chunks(self, epoch: int, first: int, block: int = 0) -> Iterator[Chunk]:
        lines, is_holdout = self.lines(), self.options.part == "holdout"

        def snap(name: str, position: int) -> int:
            return lines[name].nearest_edge(position)

        eras = self._eras_from(epoch, first)
        for number, before, after in chunk_bounds(eras, epoch, first, snap):
            remnants, sources = in_force(eras, epoch, number)[0].remnants, list[SourceParts]()
            for name in sorted(before):
                own, start, stop = remnants.get(name, []), before[name], after[name]
                sources += self.parts_between(name, lines[name], start, stop, own)
            key = random_key(self.options.seed, 0 if is_holdout else epoch, number)
            yield Chunk(
                sources,
                self.schemas,
                key if self.options.shuffle else None,
                block if number == first else 0,
                self.sizing,
                {name: position / lines[name].length for name, position in after.items()},
                self.recipe.kept,
            )

    def parts_between(
        self, name: str, line: Line, start: int, stop: int, remnants: list[Remnant]
    ) -> Iterator[SourceParts]:
        """What lies between two positions of a source's line: any remnants, and then the rest."""
        index = self.indexes[name]

        def stretch(origin: int, end: int) -> SourceParts:
            parts = list(map(functools.cache(index.part), line.stretches(origin, end)))
            return SourceParts(name, index.schema, index.counts_tokens, parts, (origin, end))

        for remnant in remnants:
            if cut := remnant.cut(start, stop, line.seed):
                yield stretch(remnant.origin, remnant.end)._replace(remnant=remnant, cut=cut)
        if (start := max([start, *(remnant.stop for remnant in remnants)])) < stop:
            yield stretch(start, stop)

    def check_split(self, method: str, options: dict[str, Any]) -> None:
        """Refuse one of Ray's own splits, if it would put a row on both sides."""
        is_weighted = bool(self.options.weights)
        varies = is_weighted or (self.options.shuffle and self.options.part == "train")
        if method == "train_test_split":
            leaks, cause = is_weighted, "under weights= an epoch may have a row several times"
        elif options.get("split_type") == "hash":
            leaks, cause = varies and bool(self.recipe.ending), "each epoch has other packs"
        else:
            leaks, cause = (
                varies,
                "it chooses rows by their place, which changes with each epoch",
            )
        if leaks:
            raise ValueError(
                f"{method} would leak test rows into training, since {cause}. Read the corpus "
                'twice instead, with holdout=0.01 and with holdout=0.01, part="holdout"'
            )

    def describe(self, epoch: int, first: int) -> dict[str, Any]:
        era, *later = self._eras_from(epoch, first)
        if era.remnants:  # Moving an edge to a piece's may move it back, but never this far.
            era = era.without_remnants_before(era.positions(epoch, first, lambda *_: 0))
        return {
            "options": self.stream_options(),
            "verbatim": list(self.sizing.verbatim),
            "sources": self.identities,
            "eras": [each.to_json() for each in (era, *later)],
            "transform": any(step.name == "transform" for step in self.recipe.steps),
        } | ({"kept": self.recipe.kept} if self.recipe.kept else {})

    def resumed(
        self,
        saved: dict[str, Any],
        epoch: int,
        begun: int,
        *,
        remix: bool,
        check: bool,
        consumed: Consumed | None = None,
    ) -> "Corpus":
        return resumed(self, saved, epoch, begun, remix, check, consumed)

    def _eras_from(self, epoch: int, first: int) -> list[Era]:
        """A state forgets the eras before it. To go back that far is to start as a new corpus."""
        return in_force(self.eras, epoch, first) or [self.first_era]

    def lines(self) -> dict[str, Line]:
        seed = self.options.seed if self.options.shuffle else None
        reshuffles = self.options.part == "train"
        return {name: index.line(seed, reshuffles) for name, index in self.indexes.items()}

    def stream_options(self) -> dict[str, Any]:
        """All that decides the rows' order, except the mixture and the user's own transform."""
        options = self.options
        found = {
            name: getattr(options, name) for name in ("seed", "shuffle", "chunk_bytes", "column")
        }
        found["columns"] = options.columns and sorted(options.columns)
        if options.holdout:
            found |= {"holdout": options.holdout, "part": options.part}
        if self.sizing.order > 1:
            found["order"] = self.sizing.order
        for stage in self._stages:
            found |= {f"{stage.name}'s {name}": value for name, value in stage.options.items()}
        return found

    def allows(self, option: str, saved: Any) -> bool:
        """Whether a job may go on that was saved with another value of one of `stream_options`."""
        owner, _, name = option.partition("'s ")
        return any(stage.name == owner and stage.allows(name, saved) for stage in self._stages)

    @property
    def _stages(self) -> list[Step | Ending]:
        return [*self.recipe.steps, *([self.recipe.ending] if self.recipe.ending else [])]


def _identity(index: SourceIndex, options: CorpusOptions) -> dict[str, Any]:
    """What a state holds of a source. docs/resume.md describes the keys."""
    found = {**index.identity, "paths": index.paths, "line": index.line_digest(options)}
    declared = index.declared.to_json()
    if options.holdout:
        found["marks"] = " ".join(sorted({known.short_mark for known in index.files}))
    return found | {"length": int(index.sizes.sum())} | ({"read_as": declared} if declared else {})
