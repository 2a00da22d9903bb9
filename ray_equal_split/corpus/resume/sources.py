"""Gives a resumed corpus the mixtures in its state, and any removed source that they need."""

from dataclasses import replace

from ..corpus import Corpus
from ..files.stores import StorageError
from ..index.partition import index_part
from ..index.source_index import SourceIndex
from ..source import Source
from ..tokens.measuring import measure_all
from .plan import REMIX, Plan, files_of, has_its_files
from .saved import Identity, Saved


def with_saved_sources(
    corpus: Corpus, saved: Saved, plan: Plan, remix: bool
) -> tuple[Corpus, Plan]:
    """If a removed source cannot be read, the plan that comes back gives up the begun chunks."""
    indexes = dict(corpus.indexes)
    measured = dict(corpus.measured)
    options = corpus.options
    for name in sorted(plan.needed - set(indexes)):
        try:
            index = _found_again(name, saved.sources[name], corpus)
            unmeasured = {n: i for n, i in (indexes | {name: index}).items() if n not in measured}
            measured |= measure_all(unmeasured, corpus.recipe, options, corpus.samples)
            indexes[name] = index
        except StorageError:
            raise
        except (OSError, ValueError) as error:
            cause = f"the files of the removed source {name!r} cannot be read ({error})"
            if not remix:
                advice = "keep it in sources with the weight 0 for this resume"
                raise ValueError(f"{cause}; {advice}, or {REMIX}") from None
            plan = plan._replace(gives_up=plan.gives_up or cause)
    identities = _remembering(corpus.identities, saved.sources)
    return replace(
        corpus, eras=saved.eras, identities=identities, indexes=indexes, measured=measured
    ), plan


def _found_again(name: str, then: Identity, corpus: Corpus) -> SourceIndex:
    source = Source([path or "/" for path in then["paths"]], **then["read_as"])
    index = index_part(name, source, corpus.options, corpus.sizing.rules)
    if not has_its_files(index.identity, then):
        raise ValueError(f"found {files_of(index.identity)} in place of {files_of(then)}")
    return index


def _remembering(now: dict[str, Identity], then: dict[str, Identity]) -> dict[str, Identity]:
    """The saved sources and today's. Each remembers the marks of all files that it ever had."""
    sources = then | now
    for name in (name for name in now if "marks" in now[name] and name in then):
        marks = {*now[name]["marks"].split(), *then[name].get("marks", "").split()}
        sources[name] = now[name] | {"marks": " ".join(sorted(marks))}
    return sources
