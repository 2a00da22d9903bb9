"""From files to a shuffled, mixed stream that can start in the middle. See docs/corpus.md."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names
from .formats import SUFFIXES, File, RowError, Wanted, read_tables
from .listing import list_files
from .parts import PROVENANCE
from .source import Source
from .steps import Ending, Step

if TYPE_CHECKING:
    from .description import CorpusDescription, SourceDescription
    from .stage import describe_corpus, extend, is_corpus, read_corpus, source_schemas

__all__ = [
    "PROVENANCE",
    "SUFFIXES",
    "CorpusDescription",
    "Ending",
    "File",
    "RowError",
    "Source",
    "SourceDescription",
    "Step",
    "Wanted",
    "describe_corpus",
    "extend",
    "is_corpus",
    "list_files",
    "read_corpus",
    "read_tables",
    "source_schemas",
]
# The readers work without Ray.
__getattr__ = lazy_names(
    __name__,
    dict.fromkeys(
        ("describe_corpus", "extend", "is_corpus", "read_corpus", "source_schemas"), "corpus.stage"
    )
    | dict.fromkeys(("CorpusDescription", "SourceDescription"), "corpus.description"),
)
