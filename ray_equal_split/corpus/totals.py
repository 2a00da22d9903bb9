"""The mixture that a run has reached."""

from collections.abc import Mapping

from .. import _metrics
from .._totals import TaskTotals


class SourceTotals(TaskTotals):
    """Each source's tokens after `transform` and `tokenize`. Rows stand in where it has none."""

    kind = "sources"

    def export(self, more: Mapping[str, int], dataset: str) -> None:
        for source, tokens in more.items():
            _metrics.count("source_tokens", "Tokens read.", tokens, dataset=dataset, source=source)
