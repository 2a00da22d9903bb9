"""The optimizer steps of a whole run, which are the same on any number of ranks."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from torch.nn.parallel import DistributedDataParallel

from .. import _ray
from .._common.arrow import values_of
from .._common.checks import true_or_false, whole_number
from .._common.names import LABELS, SEQ_LENGTHS
from .._common.repeats import repeats_in, with_repeats
from ..split.consumer.iterator import SplitIterator
from ..split.consumer.prefetch import ahead
from ..split.consumer.reading import Batching
from ..split.errors import SplitError
from ..split.messages import EVERY_ROW
from ._compat import pytree
from .collating.probes import left_as_it_was
from .collator import PackedCollator
from .labels import AVERAGES, PAIRS, PAIRS_REFUSED, marks_of
from .loader import check_split, moved
from .weighting import (
    check_loss,
    check_scored,
    for_weighting,
    ranks_in,
    summed,
    targets_in,
    weight_of,
)

Collate = Callable[[pa.Table], Any]

_TINY = 2.0**-20
_MOST_COPIED_BYTES = 2**28  # A larger step goes to the device a batch at a time.


class _Collated(NamedTuple):
    """A rank's share of a step."""

    batches: list[Any]
    device: torch.device | None  # To which they have been copied.
    marks: frozenset[str]
    tokens: int  # That it scores.
    sequences: int


@dataclass(eq=False, repr=False)
class Step:
    """One optimizer step. Iterate over it for its batches.

    Attributes:
        number: The steps before it, over all epochs and resumes.
        epoch: From 0.
        tokens: Those that it scores, on all ranks.
        sequences: Its real sequences, on all ranks.
    """

    number: int
    epoch: int
    tokens: int
    sequences: int
    _batches: list[dict[str, Any]]
    _device: torch.device | None  # On which they lie.
    _model: torch.nn.Module
    _group: Any
    _tracked: list[torch.Tensor] = field(default_factory=list)
    _loss: float | None = None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        """Under DDP, only the last batch synchronizes the gradients."""
        ddp, self._tracked = getattr(self._model, "_orig_mod", self._model), []
        for left, batch in zip(reversed(range(len(self))), self._batches, strict=True):
            holds_back = left and isinstance(ddp, DistributedDataParallel)
            with ddp.no_sync() if holds_back else contextlib.nullcontext():  # type: ignore[operator]
                device = _device_of(self._model)
                yield dict(batch) if device == self._device else moved(batch, device)
        if self._tracked:  # Here, since one rank alone may read `loss`.
            (total,) = summed([float(torch.stack(self._tracked).sum())], self._group)
            self._loss = total / ranks_in(self._group)

    def __len__(self) -> int:
        """Its batches on each rank."""
        return len(self._batches)

    def track(self, loss: torch.Tensor) -> torch.Tensor:
        """Note a batch's loss, and return it."""
        self._tracked.append(loss.detach().float())
        return loss

    @property
    def loss(self) -> float:
        """The mean over all ranks' scored tokens, once the loop over its batches has ended."""
        if self._loss is None:
            raise RuntimeError(
                "step.loss is known after the loop over its batches, if that calls step.track(loss)"
            )
        return self._loss


class Steps:
    """Iterates the optimizer steps of a split with a `global_batch`, from where it is.

    Call `step.track(model(**batch).loss).backward()` on each batch of a step. Under DDP or FSDP the
    gradient is then that of the mean loss over the step's scored tokens, on any number of ranks.

    >>> packs = ray.data.from_items([{"input_ids": [1, 2, 3], "seq_lengths": [3]}] * 5)
    >>> (split,) = streaming_split(packs, 1, global_batch=2)
    >>> steps = Steps(split, torch.nn.Linear(1, 1), epochs=2, collate_fn=PackedCollator())
    >>> len(steps), [step.tokens for step in steps]
    (6, [4, 4, 2, 4, 4, 2])

    Args:
        model: Batches go to its device.
        batch_size: The most rows in a batch. It only bounds memory, and changes no result.
        epochs: Where the run ends. With `None` it goes on for as long as there is data.
        collate_fn: By default, `PackedCollator.for_model(model)`.
        group: The ranks whose gradients are averaged. By default all.
        remix: Load states with `remix=True`.
        own_loss: You weight the loss yourself, so any model will do, and batches need no labels.
    """

    def __init__(
        self,
        split: SplitIterator,
        model: torch.nn.Module,
        batch_size: int = 1,
        *,
        epochs: int | None = 1,
        collate_fn: Collate | None = None,
        group: Any = None,
        remix: bool = False,
        own_loss: bool = False,
    ) -> None:
        self._copies = _copies_in(group, split)
        if not split.options.global_batch:
            raise ValueError(
                "Steps needs to know the rows of a step; pass global_batch= to EqualSplitConfig, "
                "distributed_split or streaming_split"
            )
        self._split, self._model, self._group = split, model, group
        self._size = whole_number("batch_size", batch_size)
        self._epochs = None if epochs is None else whole_number("epochs", epochs)
        self._remix = true_or_false("remix", remix)
        self._own_loss = true_or_false("own_loss", own_loss)
        self._collate = collate_fn or PackedCollator.for_model(model)
        self._number, self._rest, self._has_failed = 0, self._steps(), False

    def __iter__(self) -> "Steps":
        return self

    def __next__(self) -> Step:
        if self._has_failed:
            raise SplitError("these steps have ended with an error; load a state to go on")
        self._has_failed = True
        step = next(self._rest, None)
        self._has_failed = False
        if step is None:
            raise StopIteration
        return step

    def __len__(self) -> int:
        """The steps of all epochs. It may cost a pass over each, unless a loaded state has it."""
        if self._epochs is None:
            raise TypeError("Steps with epochs=None have no length")
        return self._number + self._split.steps_left(self._epochs)

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """The place after the last step that was handed out. It is the same on every rank."""
        return self._split.state_dict() | {"step": self._number}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from `state`, on any number of ranks. A split's own state counts steps from 0."""
        self._split.load_state_dict(state, remix=self._remix)
        self._number = state.get("step", 0)
        self._rest = self._steps()
        self._has_failed = False

    def _steps(self) -> Iterator[Step]:
        split, group = self._split, self._group
        end = math.inf if self._epochs is None else self._epochs
        is_whole = not split.state_dict()["rows"]
        while (epoch := split.next_epoch()) < end:
            first, scored = self._number, 0
            for own in split.read_epoch(Batching(), self._collated, None, epoch + 1 < end):
                if not self._own_loss:
                    check_loss(own.marks, accumulates=True, is_shared=True)
                tokens, sequences = map(int, summed([own.tokens, own.sequences], group))
                batches = [batch | weight_of(tokens, group) for batch in own.batches]
                counts = tokens // self._copies, sequences // self._copies
                self._number, scored = self._number + 1, scored + tokens
                yield Step(
                    self._number - 1, epoch, *counts, batches, own.device, self._model, group
                )
            if not self._own_loss:
                check_scored(self._number - first, scored)
            if is_whole and first == self._number and self._epochs is None:
                return
            is_whole = True

    def _collated(self, steps: Iterator[Any]) -> Iterator[tuple[_Collated, int]]:
        """Each step, with its rows. The next is made while one computes.

        All calls of torch belong here. In the caller's thread, each would give up the GIL to this.
        """
        device = _device_of(self._model)

        def collate(block: Any) -> tuple[_Collated, int]:
            table, size = _ray.to_arrow(block), self._size
            batches = [self._collate(table[at : at + size]) for at in range(0, len(table), size)]
            real = table[: int((~repeats_in(table)).sum())]
            is_packed = SEQ_LENGTHS in table.column_names
            sequences = len(values_of(real[SEQ_LENGTHS]) if is_packed else real)
            labelled = (batch for batch in batches if LABELS in batch or not self._own_loss)
            marks = marks_of(batches[0])
            tokens = sum(map(targets_in, labelled))
            batches = [for_weighting(batch, self._own_loss) for batch in batches]
            if (
                sum(getattr(x, "nbytes", 0) for x in pytree("tree_leaves")(batches))
                > _MOST_COPIED_BYTES
            ):
                return _Collated(batches, None, marks, tokens, sequences), len(table)
            copies = [moved(batch, device) for batch in batches]
            return _Collated(copies, device, marks, tokens, sequences), len(table)

        return ahead(map(collate, steps), 1)


def validation_loss(
    split: SplitIterator,
    model: torch.nn.Module,
    batch_size: int = 1,
    *,
    collate_fn: Collate | None = None,
    group: Any = None,
) -> float:
    """The mean loss over the scored tokens of one epoch. Every rank calls it, and gets the same.

    Each row counts once, at any world size. The model's mode and the random state are kept.

    Args:
        collate_fn: By default, `PackedCollator.for_model(model)`.
        group: The ranks that read the splits. By default all.
    """
    _copies_in(group, split)
    collate = collate_fn or PackedCollator.for_model(model)

    def prepare(blocks: Iterator[Any]) -> Iterator[tuple[Any, int]]:
        for block, repeats in split.with_repeats(blocks):
            yield collate(with_repeats(_ray.to_arrow(block), repeats)), len(block)

    total, tokens = 0.0, 0
    with left_as_it_was(model):
        for batch in split.read_epoch(
            Batching(whole_number("batch_size", batch_size)), prepare, EVERY_ROW
        ):
            count, marks = targets_in(batch), marks_of(batch)
            if PAIRS in marks:
                raise ValueError(PAIRS_REFUSED)
            # Beside a sum that is divided by so little, a term such as a router's vanishes.
            loss = model(**moved(batch, _device_of(model)), num_items_in_batch=_TINY).loss
            total += float(loss) * (count if AVERAGES in marks else _TINY) if count else 0
            tokens += count
    total, scored = summed([total, tokens], group)
    if not scored:
        raise ValueError("the validation data scores no token; look at its labels and masks")
    return total / scored


def _copies_in(group: Any, split: SplitIterator) -> int:
    """How many ranks of the group read each shard."""
    check_split(split)
    ranks, shards = ranks_in(group), split.options.layout.shards
    if ranks % shards:
        raise ValueError(
            f"the data has {shards} shards, but there are {ranks} ranks to share a step; call "
            "init_process_group() first, or pass the data-parallel ranks as group="
        )
    return ranks // shards


def _device_of(model: torch.nn.Module) -> torch.device:
    return next((weights.device for weights in model.parameters()), torch.device("cpu"))
