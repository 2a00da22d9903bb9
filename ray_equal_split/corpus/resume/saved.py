"""What a state holds of a corpus, in today's form. Only this file knows what older ones lack.

The stored form is the state's `seek.stream`, with these keys:

    options    Those that are compared. `order` is the version of the order, and is 1 if absent.
    sources    For each, its `files`, `bytes`, `digest` and `sample` hash; under a holdout, the
               `marks` of all files that it ever had; its `paths`, without secrets; `line`, a hash
               of how it is cut into pieces, and that line's `length`; and `read_as`, the options
               of its `Source`.
    eras       Each `Era` from this place on, with any `Remnant`s.
    transform  Whether the corpus has one.
    kept       The date that its chat template writes.
    verbatim   The JSON columns that were read as text, which decides the sizes of rows.

Older states may lack `line`, `length`, `sample`, `marks`, `verbatim` and `transform`.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from ..._common.seekable import BegunChunk
from ..building import assemble_corpus
from ..corpus import Corpus
from ..files.urls import location
from ..index.partition import index_part
from ..order.mixture import Era
from ..rules import BY_VERSION, NEWEST

Identity = dict[str, Any]  # What a state holds of a source.

_LINE_OPTIONS = ("seed", "shuffle", "chunk_bytes", "column", "columns")


class Saved(NamedTuple):
    """The saved corpus."""

    options: dict[str, Any]
    sources: dict[str, Identity]
    eras: list[Era]
    begun: list[BegunChunk]


def as_saved(new: Corpus, saved: dict[str, Any]) -> Corpus:
    """The corpus, ordering and cutting its rows as the saved one did."""
    version = saved["options"].get("order", 1)
    if version not in BY_VERSION:
        raise ValueError(
            f"its order has version {version}, and this release knows up to {NEWEST.version}; "
            "upgrade it"
        )
    rules = BY_VERSION[version]
    verbatim = tuple(saved.get("verbatim", new.sizing.verbatim))
    sizing = new.sizing._replace(rules=rules, verbatim=verbatim)
    recipe, options = new.recipe.keeping(saved.get("kept", {})), new.options
    if rules == new.sizing.rules:
        return replace(new, sizing=sizing, recipe=recipe)
    indexes = {n: index_part(n, source, options, rules) for n, source in options.sources.items()}
    return assemble_corpus(options, indexes, recipe, sizing, new.measured, new.samples)


def upgraded(saved: dict[str, Any], corpus: Corpus, begun: Sequence[BegunChunk]) -> Saved:
    """What an older state does not say of a source is taken to be as it is in `corpus`."""
    options = {"order": 1} | saved["options"]
    now = corpus.stream_options()
    eras = [Era.from_json(era) for era in saved["eras"]]
    has_other_lines = any(options[name] != now[name] for name in _LINE_OPTIONS)
    sources = {}
    for name, identity in saved["sources"].items():
        today = corpus.identities.get(name, {})
        lengths = (era.sizes[name].length for era in [*eras, corpus.first_era] if name in era.sizes)
        lacking: Identity = {
            "sample": today.get("sample"),
            "length": next(lengths, None),
            "read_as": {},
        }
        lacking["line"] = "other" if has_other_lines else today.get("line")
        paths = [location(path, corpus.options.filesystem) for path in identity["paths"]]
        known = {key: value for key, value in identity.items() if value is not None}
        source = sources[name] = lacking | known | {"paths": paths}  # Those held a URL's query.
        is_same = not has_other_lines and source["length"] == today.get("length")
        if is_same and today["read_as"] == {"format": "csv"} and not source["read_as"]:
            # That only says that a quote may span rows, as it did for the saved job.
            source |= {"read_as": today["read_as"], "line": today["line"]}
    return Saved(options, sources, eras, list(begun))
