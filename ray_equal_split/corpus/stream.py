"""A corpus as the `Seekable` stream that the splitter knows."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import pyarrow as pa

from .._common.seekable import BegunChunk, Change, ChunkSummary, Consumed
from .building import with_change, without_tokens
from .chunk.summary import summarize
from .corpus import Corpus
from .resume.plan import plan_resume
from .resume.remix import Remix
from .resume.saved import as_saved, upgraded
from .resume.sources import with_saved_sources
from .warming import warm_up


@dataclass(frozen=True, eq=False, repr=False)
class CorpusStream(Corpus):
    """`Seekable` describes its members."""

    moves_on: bool = False
    warning: str = ""

    @classmethod
    def of(cls, corpus: Corpus, **outcome: Any) -> "CorpusStream":
        return cls(**vars(corpus) | outcome)

    @property
    def is_holdout(self) -> bool:
        return self.options.part != "train"

    @property
    def blocks_per_chunk(self) -> int:
        return self.recipe.blocks

    @property
    def summarize(self) -> Callable[[pa.Table], ChunkSummary]:
        return functools.partial(summarize, self.options.column)

    def check(self) -> None:
        options = self.options
        lacking = without_tokens(self.measured, options)
        if lacking and (options.tokens or len(options.sources) > 1):
            raise ValueError(
                f"weights and tokens= count tokens, and the sources {lacking} have "
                f"none in column {options.column!r}. Let tokenize() follow read_corpus directly, "
                'or name their column with column=. To count bytes, pass unit="bytes"'
            )

    def warm_up(self) -> None:
        recipe = self.recipe
        loaders: list[Callable[[], object]] = [s.preload for s in recipe.stages if s.preloads]
        if recipe.ending and recipe.ending.preload:
            loaders.append(recipe.ending.preload)
        # With other options, such as a `runtime_env`, the reading tasks may get other workers.
        if set(self.options.task_options or ()) <= {"num_cpus", "memory"}:
            warm_up(loaders, self.count_chunks(0, 0))

    def file_hashes(self) -> list[bytes]:
        return [known.mark for name in self.options.sources for known in self.indexes[name].files]

    def is_remixed(self, epoch: int) -> bool:
        return any(era.epoch == epoch and (era.chunk or era.remnants) for era in self.eras)

    def check_split(self, method: str, options: dict[str, Any]) -> None:
        """Refuse one of Ray's own splits, if it would put a row on both sides."""
        is_weighted = bool(self.options.weights)
        varies = is_weighted or (self.options.shuffle and self.options.part == "train")
        if method == "train_test_split":
            leaks, cause = is_weighted, "under weights= an epoch may have a row several times"
        elif options.get("split_type") == "hash":
            leaks = varies and bool(self.recipe.ending)
            cause = "each epoch has other packs"
        else:
            leaks = varies
            cause = "it chooses rows by their place, which changes with each epoch"
        if leaks:
            raise ValueError(
                f"{method} would leak test rows into training, since {cause}. Read the corpus "
                'twice instead, with holdout=0.01 and with holdout=0.01, part="holdout"'
            )

    def describe(self, epoch: int, first: int) -> dict[str, Any]:
        era, *later = self.eras_from(epoch, first)
        if era.remnants:  # Moving an edge to a piece's may move it back, but never this far.
            era = era.without_remnants_before(era.positions(epoch, first, lambda *_: 0))
        return {
            "options": self.stream_options(),
            "verbatim": list(self.sizing.verbatim),
            "sources": self.identities,
            "eras": [each.to_json() for each in (era, *later)],
            "transform": any(stage.name == "transform" for stage in self.recipe.stages),
        } | ({"kept": self.recipe.kept} if self.recipe.kept else {})

    def changed(self, change: Change, is_past: bool = False) -> "CorpusStream":
        corpus = self.of(with_change(self, change, is_past), moves_on=False, warning="")
        corpus.check()
        return corpus

    def resumed(
        self,
        saved: dict[str, Any],
        epoch: int,
        begun: int,
        *,
        remix: bool,
        check: bool,
        chunks: Sequence[BegunChunk] = (),
        consumed: Consumed | None = None,
        is_phase: bool = False,
    ) -> "CorpusStream":
        corpus = as_saved(self, saved)
        state = upgraded(saved, corpus, chunks)
        plan = plan_resume(state, corpus, begun > 0, remix, check)
        if plan is None:
            return self
        corpus, plan = with_saved_sources(corpus, state, plan, remix)
        if not remix:
            return self.of(corpus)
        outcome = Remix(corpus, state, plan, epoch, begun, consumed, is_phase).outcome()
        return self.of(corpus, **outcome._asdict())

    def advice_on_other_rows(self, saved: dict[str, Any]) -> str:
        advice = "Use the saved job's files, and its options of tokenize and pack"
        if saved.get("transform", True):
            advice = "Use the same transform; given the same rows, it must give the same result"
        if "tokenize's tokenizer" in saved["options"]:
            advice += (
                ". If nothing has changed, there are two possible causes. A release since then "
                "has corrected the tokens of some examples, or the chat template writes the "
                "date, and needs the saved job's date as today="
            )
        return advice
