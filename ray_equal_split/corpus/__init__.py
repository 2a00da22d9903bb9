"""From files to a shuffled, mixed stream that can start in the middle. See docs/corpus.md."""

from typing import TYPE_CHECKING

from .._lazy import lazy_names
from .chunk import Ending, Step
from .formats import SUFFIXES, File, RowError, Wanted, read_tables
from .listing import list_files
from .parts import PROVENANCE
from .source import Source

if TYPE_CHECKING:
    from .description import CorpusDescription, SourceDescription
    from .stage import describe_corpus, extend, is_corpus, read_corpus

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
]
# The readers work without Ray.
__getattr__ = lazy_names(
    __name__,
    dict.fromkeys(("describe_corpus", "extend", "is_corpus", "read_corpus"), "corpus.stage")
    | dict.fromkeys(("CorpusDescription", "SourceDescription"), "corpus.description"),
)
