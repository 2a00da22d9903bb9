"""The iterator that `streaming_split` returns."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import pyarrow as pa
from ray.data import DataContext, DataIterator

from ... import _ray
from ..._common.checks import true_or_false, whole_number
from ..._common.scalars import split_off_scalars
from ..._common.warn import warn
from ..coordinator.actor import Coordinator
from ..errors import SUPERSEDED, SplitError, StateError
from ..messages import NEXT_EPOCH, EpochSummary, LoopPlan
from ..options import SplitOptions
from ..progress import Progress
from ..resume.mismatch import other_length
from ..resume.state import State
from .cutting import formatted, own_rows, without_own_mark
from .link import NOT_FOR_WORKERS, Link
from .prefetch import ahead, mapped
from .reading import Batching, LoopReader, Usage
from .siblings import Siblings

if TYPE_CHECKING:
    from ray.data.dataset import MaterializedDataset, Schema


T = TypeVar("T")


class SplitIterator(DataIterator):
    """One rank's share of a Dataset, as `streaming_split` and `get_dataset_shard` return it.

    It is a `ray.data.DataIterator`, so it has `iter_batches`, `iter_torch_batches` and `iter_rows`.
    Each loop over one of those reads the next epoch.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._reading: LoopReader | None = None
        self._usage = Usage()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._link,)

    def __repr__(self) -> str:
        return f"SplitIterator(split {self._link.split} of {self.world_size()})"

    def __len__(self) -> NoReturn:
        # The first thing that `DataLoader(split)` asks, so this is where it can be told.
        raise TypeError(f"{NOT_FOR_WORKERS}. For its length, call num_rows()")

    def __bool__(self) -> bool:
        return True

    @property
    def options(self) -> SplitOptions:
        """What `streaming_split` was called with, less the locality hints."""
        return self._link.options

    @property
    def is_reading(self) -> bool:
        """Whether a loop over this copy of the split is under way."""
        return self._reading is not None and self._reading.open

    @property
    def has_more(self) -> bool:
        """Whether a loop is under way, and may not have handed out its last batch."""
        return self._reading is not None and self._reading.open and not self._reading.read_all

    @property
    def has_ended_short(self) -> bool:
        """Whether the loop under way has handed out all of a short last step."""
        return self._reading is not None and self._reading.has_ended_short

    def join(self, siblings: Siblings) -> None:
        """For `streaming_split`, which has made this split and its peers."""
        self._link.siblings = siblings
        siblings.alive.add(self._link)

    # Epochs

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch that the next loop reads.

        If a state of that epoch has been loaded, the loop still begins at the saved place.
        """
        self._link.ask(Coordinator.set_epoch, whole_number("epoch", epoch, least=0))

    def close(self) -> None:
        """Stop reading for good, so that the coordinator holds no more blocks for this split."""
        if self._reading:
            self._reading.give_up(f"split {self._link.split} was closed during this iteration")
        self._link.ask(Coordinator.close)

    def summary(self) -> EpochSummary | None:
        """This split's last finished epoch, or None before there is one."""
        return self._link.ask(Coordinator.summary)

    # Questions that use up no epoch

    def num_rows(self, epoch: int | None = None, *, count: bool = True) -> int | None:
        """This split's rows in a whole epoch, or None if only running the pipeline could tell.

        Args:
            epoch: By default the one under way, or else the next.
            count: Under `epoch_rows="count"`, whether to run the pipeline for it if need be.
        """
        options = self.options
        if options.rows_per_split or not options.equal:
            return options.rows_per_split
        epoch = None if epoch is None else whole_number("epoch", epoch, least=0)
        return self._link.ask(Coordinator.num_rows, epoch, count)

    def next_epoch(self) -> int:
        """The epoch that the next iteration reads."""
        return self._link.ask(Coordinator.next_epoch)

    def next_rows(self) -> int | None:
        """The rows that the next loop will give. After a resume, those that its epoch has left."""
        return self._link.ask(Coordinator.next_rows) if self.options.equal else None

    def progress(self) -> Progress:
        """How far every split of the job is. It can be called at any time, from any thread.

        >>> first, second = streaming_split(ray.data.range(10), 2)
        >>> rows = list(first.iter_rows())
        >>> [split.rows for split in second.progress().splits]
        [5, 0]
        """
        if reading := self._reading:
            reading.report(wait=True)
        return self._link.call(Coordinator.progress)

    def peek(self, rows: int = 1) -> list[dict[str, Any]]:
        """The first rows of the whole Dataset, like `Dataset.take`. It uses up no epoch."""
        spans = self._link.ask(Coordinator.peek, whole_number("rows", rows))
        fetched, column = self._link.fetch(spans), self.options.padding_column
        return list(_ray.iter_rows(own_rows(block, span, column) for block, span in fetched))

    def schema(self) -> "Schema | None":
        return self._link.ask(Coordinator.schema)

    def stats(self) -> str:
        """Timing of the pipeline's latest run, and of this iterator."""
        usage = self._usage
        return (
            f"{self._link.call(Coordinator.stats).rstrip()}\n\n{self!r}:\n"
            f"* Rows handed out: {usage.rows}\n"
            f"* Time spent waiting for batches: {usage.waited_s:.3f}s\n"
        ).lstrip()

    def get_context(self) -> DataContext:
        return self._link.call(Coordinator.context)

    def world_size(self) -> int:
        return self.options.n

    # Resume

    def state_dict(self) -> dict[str, Any]:
        """The place in the data after the batches that this split has handed out, as plain JSON.

        Ranks that take their steps together all get the same state, so it is enough to save one.

        >>> (split,) = streaming_split(ray.data.range(10), 1, deterministic=True)
        >>> for batch in split.iter_batches(batch_size=4):
        ...     print(split.state_dict()["rows"])
        4
        8
        10
        """
        return self._state().to_dict()

    def _state(self) -> State:
        self._need_determinism("state_dict()")
        if self._reading and self._reading.open:
            return self._reading.state()
        return self._link.ask(Coordinator.state_between)

    def load_state_dict(
        self, state: Mapping[str, Any], *, check_stream: bool = True, remix: bool = False
    ) -> None:
        """Go on from `state`, on any number of ranks. Every rank must load it before it iterates.

        Args:
            check_stream: If false, accept rows that differ from those of the saved job.
            remix: Accept a corpus whose weights, sources, files, transform or options have changed.
                A warning says if rows are skipped or may repeat.
        """
        self._need_determinism("load_state_dict()")
        how = true_or_false("check_stream", check_stream), true_or_false("remix", remix)
        self._load(State.from_dict(state), *how, follows_phases=False)

    def _load(self, saved: State, check_stream: bool, remix: bool, follows_phases: bool) -> None:
        warnings = self._link.ask(Coordinator.load, saved, check_stream, remix, follows_phases)
        self.leave_loop()
        warn(*warnings, *other_length(saved.position.layout, self.options.layout))

    def _need_determinism(self, call: str) -> None:
        if not self.options.deterministic:
            raise StateError(
                f"{call} needs deterministic=True, and these splits have deterministic=False: a "
                "resumed job could give each rank other rows. Pass global_batch= or "
                "deterministic=True to the split"
            )

    # Iteration. Ray's `iter_batches`, `iter_torch_batches` and the like all call `_iter_batches`.

    def read_epoch(
        self,
        batching: Batching,
        prepare: Callable[[Iterator[Any]], Iterable[tuple[T, int]]],
        plan: LoopPlan = NEXT_EPOCH,
    ) -> Generator[T, None, None]:
        """Read one epoch, and do some work on its batches.

        `prepare` turns the batches, as blocks, into pairs of an item and its row count. It may run
        ahead: rows count as consumed only when their item is yielded.
        """
        if siblings := self._link.siblings:
            siblings.check(self._link.split, self.options.n)
        self.leave_loop()
        self._reading = reading = LoopReader(self._link, batching, self._usage, plan)
        try:
            yield from reading.deliver(prepare(reading.batches()))
        except Exception:
            reading.has_failed = True
            raise
        finally:
            reading.give_up()

    def read_tables(
        self,
        batching: Batching,
        prepare: Callable[[Iterator[pa.Table]], Iterable[tuple[T, int]]],
        plan: LoopPlan = NEXT_EPOCH,
    ) -> Generator[T, None, None]:
        """`read_epoch` for our loaders, whose `prepare` gets Arrow tables."""
        as_table = partial(self._formatted, batch_format="pyarrow")
        return self.read_epoch(batching, lambda blocks: prepare(map(as_table, blocks)), plan)

    def _formatted(self, block: Any, batch_format: str | None) -> Any:
        return formatted(block, self.options.padding_column, batch_format)

    def reads_ahead(self) -> None:
        """The loop under way hands out each batch a step before it is used, so its states lag."""
        if self._reading:
            self._reading.is_read_ahead = True

    def leave_loop(self) -> None:
        """End the loop that is under way, if any. It raises if it is used again."""
        if self._reading and not self._link.forked:
            self._reading.give_up(SUPERSEDED)
        self._reading = None

    def _iter_batches(
        self,
        *,
        batch_size: int | None = 256,
        batch_format: str | None = "default",
        _collate_fn: Callable[[Any], Any] | None = None,
        _finalize_fn: Callable[[Any], Any] | None = None,
        **how: Any,
    ) -> Iterable[Any]:
        batching = Batching(batch_size, **how)
        batch_format = _ray.resolve_batch_format(batch_format)
        depth = batching.prefetch_batches

        collate, pin = _ray.without_pinning(_collate_fn)

        def prepare(blocks: Iterator[Any]) -> Iterable[tuple[Any, int]]:
            assert self._reading
            timed = self._reading.timed

            def convert(block: Any) -> tuple[Any, int]:
                batch = timed("format_batch", self._formatted, block, batch_format)
                return timed("collate_batch", collate, batch) if collate else batch, len(block)

            def move(batch: Any) -> tuple[Any, Callable[[Any], Any]]:
                assert _finalize_fn
                rest, put_back = split_off_scalars(batch)
                return timed("finalize_batch", _finalize_fn, pin(rest)), put_back

            batches = mapped(convert, blocks, depth)
            if not _finalize_fn:
                return ahead(batches, min(1, depth))
            # Finalizing copies to the GPU, so it runs at most one batch ahead.
            moved = ahead(((*move(batch), rows) for batch, rows in batches), min(1, depth))
            return ((back(_ray.unwrap_finalized(batch)), rows) for batch, back, rows in moved)

        return _ray.Reiterable(lambda: self.read_epoch(batching, prepare))

    def iter_rows(self) -> Iterable[dict[str, Any]]:
        def prepare(blocks: Iterator[Any]) -> Iterator[tuple[Any, int]]:
            return ((row, 1) for row in _ray.iter_rows(map(without_own_mark, blocks)))

        return _ray.Reiterable(lambda: self.read_epoch(Batching(), prepare))

    def materialize(self) -> "MaterializedDataset":
        """This split's next epoch as a dataset."""
        blocks = self.read_epoch(
            Batching(), lambda blocks: ((without_own_mark(block), len(block)) for block in blocks)
        )
        return _ray.materialized(blocks, self.get_context())

    def _to_ref_bundle_iterator(self) -> NoReturn:
        raise SplitError("a split holds parts of blocks, not bundles; use materialize()")
