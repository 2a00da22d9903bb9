"""`streaming_split`, and the iterator that it returns."""

from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, NoReturn, TypeVar

import ray
from ray.data import DataContext, DataIterator, Dataset
from ray.data.block import BlockAccessor
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from .. import _ray
from .coordinator import Coordinator
from .errors import SUPERSEDED, SplitError, StateError
from .link import NOT_FOR_WORKERS, Link, warn
from .messages import EpochSummary
from .options import SplitOptions, whole_number
from .prefetch import ahead, mapped
from .reading import Batching, Reading, Tally
from .state import State

if TYPE_CHECKING:
    from ray.data.dataset import MaterializedDataset, Schema

T = TypeVar("T")

_CoordinatorActor: Any = ray.remote(num_cpus=0)(Coordinator)


def streaming_split(
    ds: Dataset,
    n: int,
    *,
    equal: bool = True,
    locality_hints: Sequence[str] | None = None,
    remainder: Literal["drop", "pad"] = "drop",
    padding_column: str | None = None,
    multiple_of: int = 1,
    replicas: int = 1,
    rows_per_split: int | None = None,
    deterministic: bool = False,
    interleave: bool = False,
    prefetch_next_epoch: bool = False,
    max_lag_bytes: int | None = None,
) -> list["SplitIterator"]:
    """Split `ds` into `n` iterators with equal row counts, none of which waits for another.

    >>> splits = streaming_split(ray.data.range(10), 4, remainder="pad")
    >>> [len(list(split.iter_rows())) for split in splits]
    [3, 3, 3, 3]

    Args:
        equal: If false, blocks go first come, first served, and no row is dropped.
        locality_hints: Each split's node id. Blocks stay on their node where equality allows.
        remainder: Whether rows that do not divide are dropped, or filled up with repeats.
        padding_column: The name of an added boolean column that is true on the repeats.
        multiple_of: Each split's row count is a multiple of this.
        replicas: Each run of this many iterators gets the same rows in the same order.
        rows_per_split: A fixed epoch length. A longer stream is cut off.
        deterministic: Deal the same on every run. Needed for `state_dict`; overrides locality.
        interleave: Deal row `j` to shard `j % shards`. Every split then fetches every block.
        prefetch_next_epoch: Start the next epoch's pipeline as soon as this one's has finished.
        max_lag_bytes: Cut off a split that falls further behind than this.
    """
    if not isinstance(ds, Dataset):
        raise TypeError(f"ds must be a ray.data.Dataset, not a {type(ds).__name__}")
    options = SplitOptions(
        n,
        equal=equal,
        locality_hints=locality_hints,
        remainder=remainder,
        padding_column=padding_column,
        multiple_of=multiple_of,
        replicas=replicas,
        rows_per_split=rows_per_split,
        deterministic=deterministic,
        interleave=interleave,
        prefetch_next_epoch=prefetch_next_epoch,
        max_lag_bytes=max_lag_bytes,
    )
    _ray.check_fit()
    # The caller owns the actor, so on the caller's node it adds no new way for the job to fail.
    here = NodeAffinitySchedulingStrategy(ray.get_runtime_context().get_node_id(), soft=True)
    coordinator = _CoordinatorActor.options(
        scheduling_strategy=here, max_concurrency=4 * options.n + 1000
    ).remote(ds, options)
    options = replace(options, locality_hints=None)  # A pickled split need not grow with n.
    return [SplitIterator(Link(coordinator, split, options)) for split in range(options.n)]


class SplitIterator(DataIterator):
    """One split of a dataset. An iteration claims its next epoch at the first `next()`."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._reading: Reading | None = None
        self._tally = Tally()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._link,)

    def __repr__(self) -> str:
        return f"SplitIterator(split {self._link.split} of {self.world_size()})"

    def __len__(self) -> NoReturn:
        # The first thing that `DataLoader(split)` asks, so this is where it can be told.
        raise TypeError(f"{NOT_FOR_WORKERS}. For its length, call num_rows()")

    def __bool__(self) -> bool:
        return True

    # Epochs

    def set_epoch(self, epoch: int) -> None:
        """Name the epoch that the next iteration reads. A loaded state's keeps its position."""
        self._link.call("set_epoch", self._link.split, whole_number("epoch", epoch, least=0))

    def close(self) -> None:
        """Read no more, so that nothing is held for this split."""
        if self._reading:
            self._reading.give_up(f"split {self._link.split} was closed during this iteration")
        self._link.call("close", self._link.split)

    def summary(self) -> EpochSummary | None:
        """This split's last finished epoch, or None before there is one."""
        return self._link.call("summary", self._link.split)

    # Questions that use up no epoch

    def num_rows(self) -> int | None:
        """This split's rows in a whole epoch, or None if only running the pipeline could tell."""
        options = self._link.options
        if options.rows_per_split or not options.equal:
            return options.rows_per_split
        total = self._link.call("total_rows")
        return None if total is None else options.layout.share(total)

    def peek(self, rows: int = 1) -> list[dict[str, Any]]:
        """The first rows of the stream, as `Dataset.take` gives them. They are not one split's."""
        spans = self._link.call("peek", self._link.split, whole_number("rows", rows))
        return list(_rows_of(self._link.fetch(spans)))

    def schema(self) -> "Schema | None":
        return self._link.call("schema", self._link.split)

    def stats(self) -> str:
        """Timing of the pipeline's latest run, and of this iterator."""
        tally = self._tally
        return (
            f"{self._link.call('stats').rstrip()}\n\n{self!r}:\n"
            f"* Rows handed out: {tally.rows}\n"
            f"* Time spent waiting for batches: {tally.waited_s:.3f}s\n"
        ).lstrip()

    def get_context(self) -> DataContext:
        return self._link.call("context")

    def world_size(self) -> int:
        return self._link.options.n

    # Resume

    def state_dict(self) -> dict[str, Any]:
        """Where the job is if every split has consumed as many rows as this one has handed out.

        >>> (split,) = streaming_split(ray.data.range(10), 1, deterministic=True)
        >>> for batch in split.iter_batches(batch_size=4):
        ...     print(split.state_dict()["rows"])
        4
        8
        10
        """
        self._need_determinism("state_dict()")
        if self._reading and self._reading.open:
            return self._reading.state().to_dict()
        state: State = self._link.call("state_between", self._link.split)
        if self._reading and not self._reading.read_all and state.epoch > self._reading.epoch:
            warn(
                [
                    "the last loop was left early, which gave up the rest of its epoch, so this "
                    f"state resumes at the start of epoch {state.epoch}; to resume mid-epoch, "
                    "call state_dict() inside the loop"
                ]
            )
        return state.to_dict()

    def load_state_dict(self, state: Mapping[str, Any], *, check_stream: bool = True) -> None:
        """Go on from `state`, at any world size. Every rank loads the same one before it iterates.

        `check_stream=False` accepts a stream whose rows do not look like the saved one's.
        """
        self._need_determinism("load_state_dict()")
        self._link.call("load", self._link.split, State.from_dict(state), check_stream)
        self._supersede()

    def _need_determinism(self, call: str) -> None:
        if not self._link.options.deterministic:
            raise StateError(
                f"{call} needs deterministic=True, and these splits have deterministic=False: "
                "another run would deal other rows"
            )

    # Iteration. Ray's `iter_batches`, `iter_torch_batches` and the like all call `_iter_batches`.

    def _read(
        self, batching: Batching, prepare: Callable[[Iterator[Any]], Iterable[tuple[T, int]]]
    ) -> Generator[T, None, None]:
        """One epoch. `prepare` turns its batches into pairs of an item and its row count."""
        self._supersede()
        self._reading = reading = Reading(self._link, batching, self._tally)
        try:
            yield from reading.hand_out(prepare(reading.batches()))
        finally:
            reading.give_up()

    def _supersede(self) -> None:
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

        def convert(block: Any) -> tuple[Any, int]:
            batch = BlockAccessor.for_block(block).to_batch_format(batch_format)
            return _collate_fn(batch) if _collate_fn else batch, len(block)

        def prepare(blocks: Iterator[Any]) -> Iterable[tuple[Any, int]]:
            batches = mapped(convert, blocks, depth)
            if not _finalize_fn:
                return ahead(batches, min(1, depth))
            # Finalizing copies to the GPU, so it runs at most one batch ahead.
            moved = ahead(((_finalize_fn(batch), rows) for batch, rows in batches), min(1, depth))
            return ((_ray.hand_over(batch), rows) for batch, rows in moved)

        return _ray.Reiterable(lambda: self._read(batching, prepare))

    def iter_rows(self) -> Iterable[dict[str, Any]]:
        return _ray.Reiterable(
            lambda: self._read(Batching(), lambda blocks: ((row, 1) for row in _rows_of(blocks)))
        )

    def materialize(self) -> "MaterializedDataset":
        """This split's next epoch as a dataset."""
        blocks = self._read(Batching(), lambda blocks: ((block, len(block)) for block in blocks))
        return _ray.materialized(blocks, self.get_context())

    def _to_ref_bundle_iterator(self) -> NoReturn:
        raise SplitError("a split holds parts of blocks, not bundles; use materialize()")


def _rows_of(blocks: Iterable[Any]) -> Iterator[Any]:
    for block in blocks:
        yield from BlockAccessor.for_block(block).iter_rows(public_row_format=True)
