"""Collate a stream of batches in `DataLoader` workers, which must never talk to Ray.

The main process cuts the batches, and a map-style `DataLoader` takes them in place of indices: its
sampler yields a table, and its dataset looks that up by collating it. So torch runs the workers
and keeps their order, and the batches never depend on how many workers there are.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from typing import Any, TypeVar

import pyarrow as pa
import torch
from ray import cloudpickle
from torch.utils.data import DataLoader, Dataset

T = TypeVar("T")


class Workers:
    """Collates batches in as many processes as the loader `like` asks for, or else in this one."""

    def __init__(self, like: DataLoader[Any]) -> None:
        self._feed = _Feed()
        self._loader = DataLoader(
            _Collating(like.collate_fn),
            batch_size=None,
            sampler=self._feed,
            collate_fn=_unchanged,
            num_workers=like.num_workers,
            pin_memory=like.pin_memory,
            timeout=like.timeout,
            worker_init_fn=like.worker_init_fn,
            multiprocessing_context=like.multiprocessing_context,
            prefetch_factor=like.prefetch_factor,
            persistent_workers=like.persistent_workers,
            # Seeding workers from the global generator would change dropout after a resume.
            generator=like.generator or torch.Generator().manual_seed(torch.initial_seed()),
        )

    def collate(self, given: Iterator[tuple[pa.Table, T]]) -> Iterator[tuple[Any, T]]:
        """Each table as a batch, still with whatever it was paired with."""
        notes: deque[T] = deque()
        errors: list[Exception] = []

        def tables() -> Generator[pa.Table | pa.Buffer, None, None]:
            try:
                for table, note in given:
                    notes.append(note)
                    yield _serialized(table) if self._loader.num_workers else table
            except Exception as error:  # It waits for the batches that the workers still have.
                errors.append(error)

        with closing(tables()) as self._feed.tables:
            for batch in self._loader:
                yield batch, notes.popleft()
        if errors:
            raise errors.pop()


class _Feed:
    """A sampler that yields the current epoch's tables. `DataLoader` may ask it more than once."""

    tables: Iterator[pa.Table | pa.Buffer]

    def __iter__(self) -> Iterator[pa.Table | pa.Buffer]:
        return self.tables


class _Collating(Dataset[Any]):
    """A map-style dataset whose "index" is a table, and whose item is that table collated."""

    def __init__(self, collate_fn: Callable[[Any], Any]) -> None:
        self._collate_fn = collate_fn

    def __getitem__(self, table: pa.Table | pa.Buffer) -> Any:
        if isinstance(table, pa.Buffer):
            table = pa.ipc.open_stream(table).read_all()
        return self._collate_fn(table)

    # Ray sent the training script here by value, so a spawned worker could not import from it.

    def __getstate__(self) -> bytes:
        return cloudpickle.dumps(self._collate_fn)

    def __setstate__(self, state: bytes) -> None:
        self._collate_fn = cloudpickle.loads(state)


def _serialized(table: pa.Table) -> pa.Buffer:
    """The table's own rows. Pickle would copy the whole block that it is a slice of."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()


def _unchanged(batch: Any) -> Any:
    return batch
