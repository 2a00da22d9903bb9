"""Warnings that tasks come across, which reach the user once and not in each worker's log."""

import warnings
from collections import deque
from collections.abc import Mapping, Sequence

from ray.data import DataContext

from .. import _ray
from .totals import TaskTotals

_NAMES_PER_REPORT = 200


class Notices(TaskTotals):
    """Tasks `tell` it the names of things. The process that runs the pipeline warns of each once.

    If that is a coordinator, it takes the warnings and passes them on to a split.
    """

    def __init__(self) -> None:
        super().__init__()
        self._known = set[str]()  # The user has been warned of these already.
        self._new: deque[str] = deque()
        self._is_relayed = False

    def sentences(self, names: Sequence[str], earlier: int) -> list[str]:
        """The warnings about `names`, which come after so many `earlier` ones."""
        raise NotImplementedError

    def tell(self, names: Sequence[str]) -> None:
        """In a task. If no execution collects the names, the task warns of them itself."""
        new = [name for name in names if name not in self._known]
        for start in range(0, len(new), _NAMES_PER_REPORT):
            if not self.send(dict.fromkeys(some := new[start : start + _NAMES_PER_REPORT], 1)):
                self._new += some
        self._warn()

    def take(self, said: set[str]) -> list[str]:
        """The warnings about what has come up since the last call, unless it is in `said`."""
        found = dict.fromkeys(self._new.popleft() for _ in range(len(self._new)))
        names, earlier = [name for name in found if name not in said], len(said)
        said.update(names)
        return self.sentences(names, earlier) if names else []

    def before_execution_starts(self, executor: object) -> None:
        super().before_execution_starts(executor)
        self._is_relayed = _ray.is_for_splits(DataContext.get_current())

    def export(self, more: Mapping[str, int], dataset: str) -> None:
        self._new += more
        if not self._is_relayed:
            self._warn()

    def _warn(self) -> None:
        for text in self.take(self._known):
            warnings.warn(text, stacklevel=1)
