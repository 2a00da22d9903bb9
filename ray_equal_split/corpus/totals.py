"""What a corpus's tasks report to the coordinator: tokens read, damaged rows, and their retries."""

import contextlib
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import ray

from .. import _ray
from .._common import metrics
from .._common.totals import TaskTotals
from .._common.warn import warn
from .formats.damage import warn_of_damage
from .order.chunks import Chunk
from .parallel import killed_its_worker

_MOST_DEATHS = 4
_MOST_NAMED = 1000
_NAMES_PER_REPORT = 200


class SourceTotals(TaskTotals):
    """Each source's tokens after `transform` and `tokenize`. Rows stand in where it has none."""

    kind = "sources"

    def export(self, more: Mapping[str, int], dataset: str) -> None:
        for source, tokens in more.items():
            metrics.count("source_tokens", "Tokens read.", tokens, dataset=dataset, source=source)

    @contextlib.contextmanager
    def attempt(self, chunk: Chunk) -> Iterator[Callable[[bytes], None] | None]:
        """In a task: make a chunk, unless that keeps killing workers. Ray would try for ever.

        Each attempt leaves a key in the cluster's store until it ends, so a death leaves it there.
        Ray keeps the blocks that a dead attempt has given out. So the result is a function that
        takes a digest of the chunk's rows, and raises if such an attempt had other rows.
        """
        if not (execution := _ray.task_tag(self._stage)):
            yield None
            return
        prefix = f"attempts/{execution}/{_ray.task_number()}/"
        if len(dead := _ray.list_keys(prefix)) >= _MOST_DEATHS:
            raise RuntimeError(killed_its_worker(chunk.files))
        _ray.write_key(key := prefix + uuid.uuid4().hex)

        def check(digest: bytes) -> None:
            if any(_ray.read_key(other) not in (None, b"", digest) for other in dead):
                raise ValueError(
                    "a worker died, and the transform gave other rows or another order when its "
                    "chunk was made again, so some rows would be lost and others repeated. The "
                    "transform must give the same result for the same rows, so seed it"
                )
            _ray.write_key(key, digest)

        try:
            yield check
        finally:
            _ray.delete_key(key)

    def after_execution_succeeds(self, executor: object) -> None:
        super().after_execution_succeeds(executor)
        for key in _ray.list_keys(f"attempts/{self._execution}/") if ray.is_initialized() else ():
            _ray.delete_key(key)


class Passes(TaskTotals):
    """How many passes the furthest chunk has made over each source, since training began."""

    kind = "passes"

    def merge(self, task: int, counts: Mapping[str, Any]) -> Mapping[str, int]:
        furthest = {name: max(n, self.totals.get(name, 0)) for name, n in counts.items()}
        self.totals = self.totals | furthest
        return {}

    def export(self, more: Mapping[str, int], dataset: str) -> None:
        for source, passes in self.totals.items():
            about = "Passes over a source since training began."
            metrics.gauge("source_passes", about, passes, dataset=dataset, source=source)


class Damage(TaskTotals):
    """The lines and row groups that `damaged="skip"` has left out. Each gets one warning."""

    kind = "damaged"
    _named = 0

    def tell(self, names: Sequence[str]) -> None:
        """In a task. If no execution collects the names, the task warns of them itself."""
        for start in range(0, len(names), _NAMES_PER_REPORT):
            some = dict.fromkeys(names[start : start + _NAMES_PER_REPORT], 1)
            if not self.send(some):
                warn_of_damage(some)

    def export(self, more: Mapping[str, int], dataset: str) -> None:
        if self.is_partial:
            return
        names = list(self.totals)
        earlier = self._named
        self._named = len(names)
        warn_of_damage(names[earlier:_MOST_NAMED])
        if earlier <= _MOST_NAMED < self._named:
            warn(f"skipped over {_MOST_NAMED:,} damaged places; progress() counts the further ones")
