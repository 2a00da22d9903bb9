"""A `DataLoader` over a split, which training frameworks neither shard nor skip again."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NoReturn

import pyarrow as pa
import torch
from torch.utils.data import DataLoader, IterableDataset

from .._common.runs import ceil_div
from .._common.scalars import split_off_scalars
from ..split.consumer.iterator import SplitIterator
from ..split.consumer.reading import Batching
from ..split.errors import SplitError, StateError
from ._compat import (
    accelerate_shares_rows,
    calling_fit_loop,
    check_accelerate_leaves_loaders,
    is_called_by,
    pytree,
)
from .collator import PackedCollator
from .tensors import to_tensors
from .workers import Workers

NO_PLACE = (
    "the checkpoint was saved mid-epoch and does not say which rows were trained on, which needs "
    "deterministic=True; resume from one that was saved after an epoch"
)


def data_loader(
    split: SplitIterator,
    batch_size: int,
    *,
    num_workers: int = 0,
    collate_fn: Callable[[pa.Table], Any] | None = None,
    drop_last: bool = False,
    device: torch.device | str | None = None,
    local_shuffle_buffer_size: int | None = None,
    local_shuffle_seed: int | None = None,
    **loader_options: Any,
) -> "SplitLoader":
    """A `torch.utils.data.DataLoader` whose every iteration reads the next epoch of `split`.

    >>> (split,) = streaming_split(ray.data.range(5), 1, deterministic=True)
    >>> [batch["id"].tolist() for batch in data_loader(split, 2)]
    [[0, 1], [2, 3], [4]]

    Args:
        num_workers: Processes that run `collate_fn`. The batches are the same for any number.
        collate_fn: Takes a batch as a `pyarrow.Table`. The default gives a dict of tensors.
        device: Where to move each batch's tensors. By default they stay on the CPU.
        local_shuffle_buffer_size: Draw rows at random from a buffer, as `iter_batches` does.
        local_shuffle_seed: The seed of that draw.
        **loader_options: For `DataLoader`, such as `pin_memory` or `persistent_workers`.
    """
    check_split(split)
    if batch_size is None:
        raise TypeError("batch_size must be a whole number, not None")
    if loader_options.get("shuffle"):
        raise ValueError(
            "a stream has no indices to shuffle; in place of shuffle=True, shuffle the Dataset or "
            "pass local_shuffle_buffer_size="
        )
    if not loader_options.get("in_order", True):
        raise ValueError("in_order=False would let the batches depend on the workers' timing")
    batching = Batching(batch_size, drop_last, 1, local_shuffle_buffer_size, local_shuffle_seed)
    kind = ResumableSplitLoader if split.options.deterministic else SplitLoader
    return kind(
        SplitRows(split, batching, None if device is None else torch.device(device)),
        batch_size,
        num_workers=num_workers,
        collate_fn=collate_fn or to_tensors,
        drop_last=drop_last,
        **loader_options,
    )


def check_split(split: Any) -> None:
    if not isinstance(split, SplitIterator):
        raise TypeError(
            f"split must be a SplitIterator, not a {type(split).__name__}; get one from "
            "streaming_split, or give the trainer dataset_config=EqualSplitConfig()"
        )


def moved(batch: Any, device: torch.device, non_blocking: bool = False) -> Any:
    """The batch on a device, except for the scalars that a model reads on the host."""

    def move(value: Any) -> Any:
        return value.to(device=device, non_blocking=non_blocking) if hasattr(value, "to") else value

    rest, put_back = split_off_scalars(batch)
    return put_back(pytree("tree_map")(move, rest))


def refuse_packs(collator: Any) -> None:
    """Raise if the collator makes packs. It is called under Accelerate's context parallelism."""
    if isinstance(collator, PackedCollator) and not collator.unpack:
        raise ValueError(
            "Accelerate's context parallelism drops the mask that keeps the sequences of a pack "
            "apart; use PackedCollator(unpack=True), or tensor or data parallelism"
        )


@dataclass(eq=False)
class SplitRows(IterableDataset[Any]):
    """A loader's `dataset`. Because it is iterable-style, no framework adds a sharding sampler."""

    split: SplitIterator
    batching: Batching = Batching()  # noqa: RUF009 (frozen)
    device: torch.device | None = None
    may_count: bool = True

    def __len__(self) -> int:
        if (rows := self.split.num_rows(count=self.may_count)) is None:
            raise TypeError(
                "the split has no length, because only running its pipeline could tell; pass "
                'epoch_rows="count", or a number as epoch_rows= or rows_per_split='
            )
        return rows

    def __iter__(self) -> NoReturn:
        raise SplitError(
            "something built a new DataLoader around the dataset of a data_loader(), which could "
            "shard or skip its rows a second time; iterate over the data_loader() itself"
        )

    def batches_of(self, rows: int) -> int:
        layout, size = self.split.options.layout, self.batching.batch_size or 1
        if layout.global_batch:  # No batch reaches across two steps.
            return rows // layout.share(1) * ceil_div(layout.share(1), size)
        return rows // size if self.batching.drop_last else ceil_div(rows, size)

    def follow_sampler(self, epoch: int) -> None:
        """Stands in for `sampler.set_epoch`, which Lightning calls before each epoch.

        Lightning stops at a loader's length, so its end-of-epoch state lies inside that epoch, and
        a resume has to be moved on. Without a length, it has begun the epoch before it names it.
        """
        loop, split = calling_fit_loop(), self.split
        if loop and loop.batches_done and not split.options.deterministic:
            raise StateError(NO_PLACE)
        if split.is_reading and split.num_rows() is None:
            if loop and loop.has_unloaded_states:
                raise StateError(
                    "Lightning began to read this loader before it had loaded the checkpoint, "
                    'because of estimated_stepping_batches; split with epoch_rows="count"'
                )
            return
        if loop:  # It skips this if `estimated_stepping_batches` has set the loader up early.
            loop.load_states()
        if split.options.deterministic or (loop and epoch >= split.next_epoch()):
            split.set_epoch(epoch)
        if loop and (rows := split.next_rows()):
            loop.set_length(loop.batches_done + self.batches_of(rows))


class _NoState(StateError, AttributeError):
    """An error for whoever asks for a state, and a plain "no" for whoever probes with `hasattr`."""


class SplitLoader(DataLoader[Any]):
    """What `data_loader` returns. It keeps the constructor of `DataLoader`, for Lightning."""

    dataset: SplitRows
    _is_accelerate_prepared = True  # `Accelerator.prepare` would shard it again.
    first_epoch = 0  # The split's epoch that `set_epoch(0)` names.
    changes: dict[str, Any] | None = None  # To the split's options, for the epochs that it reads.

    use_stateful_dataloader = True  # So `Accelerator.save_state` and `load_state` include it.

    def __init__(self, dataset: SplitRows, *args: Any, **kwargs: Any) -> None:
        super().__init__(dataset, *args, **kwargs)
        self.sampler.set_epoch = dataset.follow_sampler  # type: ignore[attr-defined]

    @property
    def split(self) -> SplitIterator:
        return self.dataset.split

    def __iter__(self) -> Generator[Any, None, None]:  # type: ignore[override]
        check_accelerate_leaves_loaders()
        if accelerate_shares_rows():
            refuse_packs(self.collate_fn)
        split = self.split
        # Ray's wrapper takes each batch a step early, and so does Lightning if it has no length.
        is_lightning = is_called_by(("lightning", "pytorch_lightning"))
        is_ahead = is_called_by(("ray.train.",)) or (is_lightning and split.num_rows() is None)

        def prepare(blocks: Iterator[Any]) -> Iterator[tuple[Any, int]]:
            if is_ahead:
                split.reads_ahead()
            return self._prepare(split.with_repeats(blocks))

        return split.read_epoch(self.dataset.batching, prepare, self.changes)

    def __len__(self) -> int:
        return self.dataset.batches_of(len(self.dataset))

    def lengths(self, epochs: int) -> list[int]:
        """The batches in each of the first `epochs`, which differ after a shuffle and `pack`."""
        len(self)  # Which raises if there is none.
        rows = (self.split.num_rows(self.first_epoch + epoch) for epoch in range(epochs))
        return [self.dataset.batches_of(count or 0) for count in rows]

    def set_epoch(self, epoch: int) -> None:
        """Name the epoch that the next iteration reads."""
        self.split.set_epoch(self.first_epoch + epoch)

    def __getattr__(self, name: str) -> Any:
        # Lightning saves the state of any loader that has these methods, so here they are absent.
        if name in ("state_dict", "load_state_dict"):
            if is_called_by(("accelerate.checkpointing",)):
                return self._epoch_state if name == "state_dict" else self._load_epoch_state
            raise _NoState(
                f"{name}() needs deterministic=True, and this loader's split has "
                "deterministic=False: another run would deal other rows"
            )
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _epoch_state(self) -> dict[str, Any]:
        split = self.split
        return {"epoch": split.next_epoch(), "is_within": split.has_more}

    def _load_epoch_state(self, state: Mapping[str, Any]) -> None:
        if state.get("is_within", True):
            raise StateError(NO_PLACE)
        if state["epoch"] >= self.split.next_epoch():
            self.split.set_epoch(state["epoch"])

    @cached_property
    def _workers(self) -> Workers:
        return Workers(self)  # Late, because Lightning sets `worker_init_fn` on a finished loader.

    def _prepare(self, blocks: Iterator[tuple[Any, int]]) -> Iterator[tuple[Any, int]]:
        """From blocks with their counts of repeats to batches with their counts of rows."""
        return ((self._on_device(batch), rows) for batch, rows in self._workers.collate(blocks))

    def _on_device(self, batch: Any) -> Any:
        device = self.dataset.device
        return batch if device is None else moved(batch, device, self.pin_memory)


class ResumableSplitLoader(SplitLoader):
    """What `data_loader` returns for a split with `deterministic=True`."""

    def state_dict(self) -> dict[str, Any]:
        """The split's state. It counts the batches that the loop has received, and no others."""
        return self.split.state_dict()

    def load_state_dict(
        self, state: Mapping[str, Any], *, check_stream: bool = True, remix: bool = False
    ) -> None:
        """Go on from `state`, with any number of ranks and of workers."""
        self.split.load_state_dict(state, check_stream=check_stream, remix=remix)
