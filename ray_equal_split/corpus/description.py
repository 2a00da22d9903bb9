"""What one epoch of a corpus draws from each source, from its index and its sample alone."""

from dataclasses import asdict, dataclass
from typing import Any

from tabulate import tabulate

from .corpus import Corpus
from .tokens.measuring import measure_all


@dataclass(frozen=True)
class SourceDescription:
    """One source in the first epoch.

    Attributes:
        files: How many files it has.
        bytes: Their size as stored.
        tokens: In one pass, after `transform` and `tokenize`. None if its rows have no tokens.
        share: Its share of the epoch's tokens. If some source has no tokens, of the bytes.
        tokens_drawn: How many of its tokens the epoch has, over all passes.
        passes: How often the epoch reads it.
        estimated: Whether `tokens` comes from a sample or is scaled to a holdout. What follows
            from it is then an estimate too.
    """

    files: int
    bytes: int
    tokens: int | None
    share: float
    tokens_drawn: int | None
    passes: float
    estimated: bool


@dataclass(frozen=True)
class CorpusDescription:
    """What `describe_corpus` returns. It prints as a table.

    Attributes:
        sources: By name.
        ends_after: The tokens after which `max_passes` has used up every source, if it ever does.
    """

    sources: dict[str, SourceDescription]
    ends_after: int | None = None

    @property
    def tokens(self) -> int | None:
        """The tokens of the first epoch, if every source has tokens."""
        drawn = [source.tokens_drawn for source in self.sources.values()]
        return None if None in drawn else sum(filter(None, drawn))

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"tokens": self.tokens}

    def __str__(self) -> str:
        header, rows = ("source", "files", "bytes", "tokens", "share", "tokens drawn", "passes"), []
        for name, source in self.sources.items():
            about = "~" * source.estimated
            tokens, drawn = (
                "-" if count is None else f"{about}{count:,}"
                for count in (source.tokens, source.tokens_drawn)
            )
            sizes = f"{source.files:,}", f"{source.bytes:,}", tokens
            rows.append(
                (name, *sizes, f"{source.share:.1%}", drawn, f"{about}{source.passes:,.2f}")
            )
        right = ("left", *["right"] * 6)
        lines = [tabulate(rows, header, "plain", colalign=right, disable_numparse=True)]
        if self.tokens is None:
            lines.append("Some sources have no tokens until tokenize(), so shares are of bytes.")
        else:
            lines.append(f"One epoch has {self.tokens:,} tokens.")
        if self.ends_after is not None:
            unit = "bytes" if self.tokens is None else "tokens"
            lines.append(f"The data ends after {self.ends_after:,} {unit}, because of max_passes.")
        if any(source.estimated for source in self.sources.values()):
            lines.append("~ marks an estimate.")
        return "\n".join(lines)


def describe(corpus: Corpus) -> CorpusDescription:
    era, names = corpus.first_era, list(corpus.options.sources)
    measured = corpus.measured
    if not corpus.options.weights:  # Then its own sample was too small to count tokens.
        weighted = corpus.options.changed(weights=[(0, dict.fromkeys(names, 1.0))])
        measured = measure_all(corpus.indexes, corpus.recipe, weighted, corpus.samples)
    passes = era.passes_in(0)
    has_tokens = all(found.tokens is not None for found in measured.values())
    sizes = {
        n: (measured[n].tokens or 0) if has_tokens else corpus.indexes[n].nbytes for n in names
    }
    total = sum(passes[name] * sizes[name] for name in names)
    sources = {}
    for name, (_, tokens, _, is_exact) in measured.items():
        identity = corpus.indexes[name].identity
        sources[name] = SourceDescription(
            files=identity["files"],
            bytes=identity["bytes"],
            tokens=tokens,
            share=passes[name] * sizes[name] / total if total else 0.0,
            tokens_drawn=None if tokens is None else round(passes[name] * tokens),
            passes=passes[name],
            estimated=tokens is not None and not (is_exact and not corpus.options.holdout),
        )
    return CorpusDescription(sources, era.ends_after)
