"""A `DataLoader` over a split, which training frameworks neither shard nor skip again."""

from collections.abc import Callable, Generator, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, tee
from typing import Any, NoReturn

import pyarrow as pa
import torch
from torch.utils.data import DataLoader, IterableDataset

from .._common.checks import true_or_false
from .._common.runs import ceil_div
from ..split.consumer.iterator import SplitIterator
from ..split.consumer.reading import Batching
from ..split.errors import SplitError, StateError
from ..split.messages import NEXT_EPOCH
from ._compat import (
    accelerate_shares_rows,
    accumulation_of_accelerate,
    followed_by_accelerate,
    is_called_by,
)
from .collator import PackedCollator
from .tensors import moved, to_tensors
from .weighting import weighted_steps
from .workers import Workers

NO_PLACE = (
    "the checkpoint was saved mid-epoch and does not say which rows were trained on, because its "
    "split had neither global_batch nor deterministic=True. Resume from a checkpoint that was "
    "saved after an epoch"
)
_RAYS_WRAPPER = "ray.train.torch.train_loop_utils:_WrappedDataLoader.__iter__"
_ACCELERATES_CHECKPOINTS = (
    "accelerate.checkpointing:save_accelerator_state",
    "accelerate.checkpointing:load_accelerator_state",
)


def data_loader(
    split: SplitIterator,
    batch_size: int,
    *,
    num_workers: int = 0,
    collate_fn: Callable[[pa.Table], Any] | None = None,
    drop_last: bool = False,
    device: torch.device | str | None = None,
    weighted: bool = False,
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
        weighted: For Lightning and Accelerate, which average the losses of `loader.grad_accum`
            batches. Each batch gets a `num_items_in_batch` that makes this average the mean over
            all tokens of the step, on any number of ranks.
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
    device = None if device is None else torch.device(device)
    return kind(
        SplitRows(split, batching, device, is_weighted=true_or_false("weighted", weighted)),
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
    is_weighted: bool = False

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
            steps, rest = divmod(rows, layout.own_rows)
            return steps * accumulation(self.split, size) + ceil_div(rest, size)
        return rows // size if self.batching.drop_last else ceil_div(rows, size)


def accumulation(split: SplitIterator, batch_size: int) -> int:
    """The batches in a full step, by the split's `global_batch` or else its `multiple_of`."""
    return ceil_div(split.options.layout.own_rows, batch_size)


class _NoState(StateError, AttributeError):
    """An error for whoever asks for a state, and a plain "no" for whoever probes with `hasattr`."""


class SplitLoader(DataLoader[Any]):
    """What `data_loader` returns. It keeps the constructor of `DataLoader`, for Lightning."""

    dataset: SplitRows
    first_epoch = 0  # The split's epoch that `set_epoch(0)` names.
    plan = NEXT_EPOCH

    # What Accelerate reads of a loader. If it built a new one anyway, `SplitRows` would raise.
    _is_accelerate_prepared = True  # `Accelerator.prepare` would shard it again.
    use_stateful_dataloader = True  # So `Accelerator.save_state` and `load_state` include it.
    remainder = -1  # `gather_for_metrics` has no rows to remove.

    @property
    def end_of_dataloader(self) -> bool:
        """Makes Accelerate end an epoch's last step, which may have fewer batches than the rest."""
        return self.split.has_ended_short

    @property
    def grad_accum(self) -> int:
        """The batches in an optimizer step. An epoch's last step may have fewer."""
        return accumulation(self.split, self.dataset.batching.batch_size or 1)

    def check_accumulation(self, batches: int, option: str) -> None:
        """Refuse a stack whose steps are not those for which the batches are weighted."""
        if self.dataset.is_weighted and batches != self.grad_accum:
            raise ValueError(
                f"the loader weights its batches for steps of {self.grad_accum} batches, which "
                f"follows from the split's global_batch or multiple_of, but {option} is {batches}; "
                f"pass {option}=loader.grad_accum"
            )

    @property
    def split(self) -> SplitIterator:
        return self.dataset.split

    def __iter__(self) -> Generator[Any, None, None]:  # type: ignore[override]
        if accelerate_shares_rows():
            refuse_packs(self.collate_fn)
        # Ray's wrapper takes each batch a step early, and has no hook through which to say so.
        return self._epoch(is_read_ahead=is_called_by(_RAYS_WRAPPER))

    def _epoch(self, is_read_ahead: bool) -> Generator[Any, None, None]:
        def prepare(tables: Iterator[pa.Table]) -> Iterator[tuple[Any, int]]:
            if is_read_ahead:
                self.split.reads_ahead()
            return self._prepare(tables)

        batches = self.split.read_tables(self.dataset.batching, prepare, self.plan)
        if (accumulated := accumulation_of_accelerate()) == 1:
            yield from batches
            return
        self.check_accumulation(accumulated, "gradient_accumulation_steps")
        with followed_by_accelerate(self):
            yield from batches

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
        # Accelerate calls them without asking, and gets a state that knows only the epoch.
        if name in ("state_dict", "load_state_dict"):
            if is_called_by(*_ACCELERATES_CHECKPOINTS):
                return self._epoch_state if name == "state_dict" else self._load_epoch_state
            raise _NoState(
                f"{name}() needs deterministic=True, and this loader's split has "
                "deterministic=False: a resumed job could give each rank other rows. Pass "
                "global_batch= or deterministic=True to the split"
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

    def _prepare(self, tables: Iterator[pa.Table]) -> Iterator[tuple[Any, int]]:
        """From tables to batches, each with its count of rows."""
        collated = self._workers.collate((table, len(table)) for table in tables)
        if not self.dataset.is_weighted:
            return ((self._on_device(batch), rows) for batch, rows in collated)
        for_batches, for_rows = tee(collated)
        batches = (self._on_device(batch) for batch, _ in for_batches)
        steps = weighted_steps(batches, self.grad_accum, divisor=self.grad_accum)
        return zip(chain.from_iterable(steps), (rows for _, rows in for_rows), strict=True)

    def _on_device(self, batch: Any) -> Any:
        device = self.dataset.device
        return batch if device is None else moved(batch, device)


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
