"""A corpus as a seekable stream: its chunks, its description in a state, and a resume from one."""

import copy
import functools
import logging
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import pyarrow as pa

from .chunk import Chunk, Ending, Recipe, SourceParts, Step, summarize
from .formats import merge_schemas
from .index import SourceIndex, build_index
from .mixture import Era, PassSize, chunk_bounds, in_force
from .options import CorpusOptions
from .order import Line, random_key
from .sample import Measured, measure

logger = logging.getLogger("ray_equal_split")

_REMIX = "pass remix=True to load_state_dict() to go on with the new mixture"


class Corpus:
    def __init__(
        self, options: CorpusOptions, indexes: dict[str, SourceIndex], recipe: Recipe
    ) -> None:
        self.options, self.indexes, self.recipe = options, indexes, recipe
        self._measured: dict[str, Measured] = {}
        self._measure_sources()
        self._first_era = Era.first(
            self._sizes(), options.weights, options.tokens, options.chunk_bytes
        )
        self._eras = [self._first_era]
        # Also of sources that a remix has removed, so that they can come back.
        self._identities: dict[str, Any] = {
            n: {**i.identity, "paths": i.paths} for n, i in indexes.items()
        }

    def ended(self, ending: Ending, options: CorpusOptions) -> "Corpus":
        """This corpus with a last piece of work, which changes nothing that was measured."""
        ended = copy.copy(self)
        ended.options, ended.recipe = options, replace(self.recipe, ending=ending)
        return ended

    def _measure_sources(self) -> None:
        if self.options.weights or len(self.indexes) > 1:
            for name, index in self.indexes.items():
                if name not in self._measured:
                    self._measured[name] = measure(index, self.recipe, self.options)
        self.schemas = [m.schema for m in self._measured.values() if m.schema is not None]
        merge_schemas([] if self.recipe.steps else self.schemas)  # A conflict is an error now.

    @property
    def _without_tokens(self) -> list[str]:
        return [
            n
            for n in self.options.sources
            if n in self._measured and self._measured[n].tokens is None
        ]

    def _sizes(self) -> dict[str, PassSize]:
        sizes = {}
        for name in self.options.sources:
            index, tokens = self.indexes[name], 0
            length = int(index.sizes.sum())
            if self.options.weights:
                tokens = index.nbytes if self._without_tokens else self._measured[name].tokens or 0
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
    def summarize(self) -> Callable[[pa.Table], str]:
        return functools.partial(summarize, self.options.column)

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
        lines = self._lines()
        snap = _snapping(lines)
        for number, before, after in chunk_bounds(
            self._eras_from(epoch, first), epoch, first, snap
        ):
            sources = []
            for name in sorted(before):
                index, part = self.indexes[name], functools.cache(self.indexes[name].part)
                if parts := list(map(part, lines[name].stretches(before[name], after[name]))):
                    sources.append(SourceParts(name, index.schema, index.counts_tokens, parts))
            key = random_key(self.options.seed, epoch, number) if self.options.shuffle else None
            yield Chunk(sources, self.schemas, key, block if number == first else 0)

    def describe(self, epoch: int, first: int) -> dict[str, Any]:
        return {
            "options": self._stream_options(),
            "sources": self._identities,
            "eras": [era.to_json() for era in self._eras_from(epoch, first)],
        }

    def resumed(
        self, saved: dict[str, Any], epoch: int, begun: int, *, remix: bool, check: bool
    ) -> "Corpus":
        eras = [Era.from_json(era) for era in saved["eras"]]
        try:
            self._check_same(saved)
            changes = self._changes_of_mixture(eras[-1])
            if changes and not remix:
                raise ValueError(f"{changes}; {_REMIX}")
        except ValueError as error:
            if begun:
                raise
            if check:
                raise ValueError(
                    f"{error}. The state lies between two epochs, so check_stream=False would "
                    "start its epoch as a new corpus"
                ) from None
            return self
        resumed = copy.copy(self)
        resumed._identities = saved["sources"] | self._identities
        if changes:
            eras = [era for era in eras if (era.epoch, era.chunk) <= (epoch, begun)]
        resumed._bring_back({name for era in eras if begun for name in era.sizes})
        if changes:
            new = eras[-1].remixed(self._first_era, epoch, begun, _snapping(resumed._lines()))
            eras = [
                *(era for era in eras if begun and (era.epoch, era.chunk) < (epoch, begun)),
                new,
            ]
        resumed._eras = eras
        return resumed

    def _eras_from(self, epoch: int, first: int) -> list[Era]:
        """A state forgets the eras before it. To go back that far is to start as a new corpus."""
        return in_force(self._eras, epoch, first) or [self._first_era]

    def _lines(self) -> dict[str, Line]:
        seed = self.options.seed if self.options.shuffle else None
        return {name: index.line(seed) for name, index in self.indexes.items()}

    def _stream_options(self) -> dict[str, Any]:
        """All that decides the rows' order, except the mixture and the user's own transform."""
        options, recipe = self.options, self.recipe
        found = {
            name: getattr(options, name) for name in ("seed", "shuffle", "chunk_bytes", "column")
        }
        found["columns"] = options.columns and sorted(options.columns)
        stages: list[Step | Ending] = [*recipe.steps, *([recipe.ending] if recipe.ending else [])]
        for stage in stages:
            found |= {f"{stage.name}'s {name}": value for name, value in stage.options.items()}
        return found

    def _check_same(self, saved: dict[str, Any]) -> None:
        now = self._stream_options()
        for name in now | saved["options"]:
            if now.get(name) != saved["options"].get(name):
                raise ValueError(
                    f"{name} is {now.get(name)!r}, and the saved job had "
                    f"{saved['options'].get(name)!r}; use the saved value"
                )
        for name, index in self.indexes.items():
            if (then := saved["sources"].get(name)) and then["digest"] != index.identity["digest"]:
                raise ValueError(
                    f"source {name!r} has other files: {_files(index.identity)}, and the saved job "
                    f"had {_files(then)}; use those, and add new ones as a source of their own"
                )
            twins = [
                n for n, i in saved["sources"].items() if i["digest"] == index.identity["digest"]
            ]
            if twins and not then:
                raise ValueError(
                    f"source {name!r} has the files of the saved source {twins[0]!r}, whose rows "
                    "it would repeat; keep the saved name"
                )

    def _changes_of_mixture(self, saved: Era) -> str:
        new = self._first_era
        if list(saved.sizes) != list(new.sizes):
            return f"the sources are {list(new.sizes)}, and the saved ones {list(saved.sizes)}"
        if saved.weights != new.weights:
            return f"the weights are {_weights(new)}, and the saved ones {_weights(saved)}"
        if saved.tokens != new.tokens:
            return f"tokens is {new.tokens}, and the saved job had {saved.tokens}"
        return ""

    def _bring_back(self, names: set[str]) -> None:
        """Index removed sources again, since chunks that were begun finish as they were."""
        self.indexes, self._measured = dict(self.indexes), dict(self._measured)
        for name in sorted(names - set(self.indexes)):
            then = self._identities[name]
            try:
                index = build_index(name, then["paths"], self.options)
                if index.identity["digest"] != then["digest"]:
                    raise ValueError(f"found {_files(index.identity)} in place of {_files(then)}")
            except (OSError, ValueError) as error:
                raise ValueError(
                    f"source {name!r} was removed, but the chunk under way still needs its files "
                    f"({error}); keep it in sources with the weight 0 for this resume"
                ) from None
            self.indexes[name] = index
        self._measure_sources()


def _snapping(lines: dict[str, Line]) -> Callable[[str, int], int]:
    return lambda name, position: lines[name].nearest_edge(position)


def _files(identity: dict[str, Any]) -> str:
    return f"{identity['files']:,} files of {identity['bytes']:,} bytes (hash {identity['digest']})"


def _weights(era: Era) -> object:
    return era.weights[0][1] if era.weights and len(era.weights) == 1 else era.weights
