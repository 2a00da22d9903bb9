"""The optimizer steps of a whole run, which are the same on any number of ranks."""

import copy
from collections import Counter, deque
from collections.abc import Iterator, Mapping
from functools import partial
from itertools import chain
from types import EllipsisType
from typing import Any, NamedTuple

import pyarrow as pa
import torch

from .._common.checks import true_or_false, whole_number
from ..split.consumer.iterator import SplitIterator
from ..split.consumer.prefetch import ahead
from ..split.consumer.stepping import StepReader
from ..split.errors import OtherChange
from ..split.phases import checked_phase, checked_phases
from ._compat import pytree
from .batching import Batcher, Collate, Counted
from .breakdown import Values
from .collating.scoring import Streak
from .counting import StepCounts, count_step
from .feed import Feed
from .mean_loss import MeanLoss
from .ranks import CPU, ranks_in
from .step import NO_COLUMN, Step
from .tensors import pinned
from .weighting import check_scored, weights_of
from .wrappers import device_of

_MOST_PINNED_BYTES = 2**28  # A larger step is pinned a batch at a time, when that is used.


class _Share(NamedTuple):
    """A rank's share of a step, collated."""

    table: pa.Table
    batcher: Batcher
    batches: list[Counted]


class Steps:
    """Iterates the optimizer steps of a split with a `global_batch`, from where that split is.

    Call `step.track(model(**batch).loss).backward()` on each batch of a step. Under DDP, FSDP or
    DeepSpeed the gradient is then that of the mean loss over the step's targets, on any number of
    ranks.

    >>> packs = ray.data.from_items([{"input_ids": [1, 2, 3], "seq_lengths": [3]}] * 5)
    >>> (split,) = streaming_split(packs, 1, global_batch=2)
    >>> from ray_equal_split.torch import PackedCollator
    >>> steps = Steps(split, torch.nn.Linear(1, 1), epochs=2, collate_fn=PackedCollator())
    >>> len(steps), [step.tokens for step in steps]
    (6, [4, 4, 2, 4, 4, 2])

    Args:
        model: Batches go to its device.
        batch_size: The most rows in a batch. It only bounds memory, and changes no result.
        epochs: Where the run ends. By default that is after one epoch, unless `max_steps` is given.
            With `None` it goes on for as long as there is data.
        max_steps: The run ends after exactly so many steps, counted over all resumes.
        phases: `{step: changes}`. From that step on, the run has another `global_batch`, other
            `weights` of its corpus, or another `max_length` of its packs.
        by: A per-sequence column, such as `source`, for `step.loss_by` and `tokens_by`.
        collate_fn: By default packs get `PackedCollator.for_model(model)`. Under `own_loss`, other
            rows get a tensor for each column, as in `data_loader`.
        group: The ranks whose gradients are averaged. By default all.
        remix: Load states with `remix=True`.
        own_loss: You compute the loss, and divide its sum by `batch["num_items_in_batch"]`. Any
            model will do then. If the rows are not tokens, that number counts rows.
        check_isolation: Before the first step, run the model on a few tiny packs, to establish that
            their sequences do not see each other and how its loss is weighted.

    Attributes:
        tokens_seen: The input tokens of all steps so far, over all resumes.
    """

    def __init__(
        self,
        split: SplitIterator,
        model: torch.nn.Module,
        batch_size: int = 1,
        *,
        epochs: int | EllipsisType | None = ...,
        max_steps: int | None = None,
        phases: Mapping[Any, Mapping[str, Any]] | None = None,
        by: str | None = None,
        collate_fn: Collate | None = None,
        group: Any = None,
        remix: bool = False,
        own_loss: bool = False,
        check_isolation: bool = True,
    ) -> None:
        self._feed = Feed(model, batch_size, collate_fn, group, check_isolation, by, own_loss)
        self._copies = self._feed.copies_of(split)
        self._remix = true_or_false("remix", remix)
        max_steps = None if max_steps is None else whole_number("max_steps", max_steps)
        if epochs is ...:
            epochs = None if max_steps else 1
        epochs = None if epochs is None else whole_number("epochs", epochs)
        plan = checked_phases({} if phases is None else phases)
        self._reader = StepReader(split, epochs, partial(_shares, self._feed), max_steps, plan)
        self._values = Values(by) if by else None
        self.tokens_seen, self._seen_by = 0, Counter[Any]()
        self._streak = Streak("steps")
        self._last_loss: MeanLoss | None = None
        self._taken = 0  # By this object, whatever state it has loaded.

    def __iter__(self) -> "Steps":
        return self

    def __next__(self) -> Step:
        if self._last_loss:  # This rank may have skipped that step's batches.
            self._last_loss.send()
        try:
            number, epoch, share = next(self._reader)
        except StopIteration:
            check_scored(self._streak.empty, self._streak.scored)
            raise
        except OtherChange:  # The peers are about to count this step, and must hear of it there.
            self._count(self._reader.taken, [])
            raise
        try:
            return self._step(number, epoch, share)
        except Exception:
            self._reader.fail()
            raise

    def _step(self, number: int, epoch: int, share: _Share) -> Step:
        model, group, device = self._feed.model, self._feed.group, device_of(self._feed.model)
        batcher = self._feed.batcher_for(share.table, self._taken)
        self._taken += 1
        if batcher is not share.batcher:  # The model has been checked again.
            share = _share_of(batcher, device, share.table)
        counts = self._count(number, share.batches)
        if not self._feed.own_loss:
            self._streak.count(counts.items > 0, "the labels and masks of the data")
        self.tokens_seen += counts.input_tokens
        self._seen_by.update(counts.input_tokens_by)
        own = [batch.items for batch in share.batches]
        self._last_loss = MeanLoss(counts.items, group, device, self._values)
        return Step(
            number,
            epoch,
            counts.tokens,
            counts.input_tokens,
            counts.sequences,
            counts.tokens_by if self._values else None,
            share.batches,
            weights_of(own, counts.items, ranks_in(group), batcher.is_mean),
            batcher.is_mean,
            model,
            self._last_loss,
        )

    def _count(self, number: int, batches: list[Counted]) -> StepCounts:
        ranks = self._feed.group, self._copies, device_of(self._feed.model)
        return count_step(batches, self._reader.schedule.at(number), self._values, *ranks)

    def change(self, **changes: Any) -> None:
        """Add a phase that begins with the next step. Every rank passes the same values.

        Args:
            **changes: Any of `global_batch`, `weights` and `max_length`.
        """
        self._reader.change(checked_phase(changes))

    @property
    def phases(self) -> dict[str, Any]:
        """All phases, planned and live, as JSON. A new run with these has the same steps."""
        phases = self._reader.schedule.from_step(0)
        return {str(step): copy.deepcopy(phase) for step, phase in phases.items()}

    @property
    def tokens_seen_by(self) -> dict[Any, int]:
        """`tokens_seen` for each value of the column `by`."""
        if not self._values:
            raise RuntimeError(NO_COLUMN)
        return dict(self._seen_by)

    def __len__(self) -> int:
        """The steps of all epochs. It may cost a pass over each, unless a loaded state has it."""
        return len(self._reader)

    def __bool__(self) -> bool:
        return True

    def state_dict(self) -> dict[str, Any]:
        """The place after the last step that was handed out. It is the same on every rank."""
        seen_by = sorted(self._seen_by.items(), key=repr)  # As pairs, since a value may be no text.
        return self._reader.state_dict(tokens=self.tokens_seen, by=self._feed.by, tokens_by=seen_by)

    def load_state_dict(self, state: Mapping[str, Any], *, check_stream: bool = True) -> None:
        """Go on from `state`, on any number of ranks. A split's own state starts at step 0.

        Args:
            check_stream: If false, accept rows whose content differs from that in the saved job, as
                after random augmentation. Their order must be the same.
        """
        check_stream = true_or_false("check_stream", check_stream)
        saved = self._reader.load_state_dict(state, self._remix, check_stream)
        self.tokens_seen = saved.get("tokens", 0)
        is_same_column = saved.get("by") == self._feed.by
        self._seen_by = Counter(dict(saved.get("tokens_by", ())) if is_same_column else {})


def _shares(feed: Feed, tables: Iterator[pa.Table]) -> Iterator[tuple[_Share, int]]:
    """Each step of an epoch, with its rows. A thread makes the next while one computes."""
    if (first := next(tables, None)) is None:
        return
    batcher, device = feed.batcher_for(first), device_of(feed.model)

    def collated() -> Iterator[tuple[_Share, int]]:
        # Freeing a step's tensors takes longer than handing it over, so this thread does that too.
        recent = deque[_Share](maxlen=2)
        for table in chain([first], tables):
            recent.append(_share_of(feed.batcher or batcher, device, table))
            yield recent[-1], len(table)

    yield from ahead(collated(), 1)


def _share_of(batcher: Batcher, device: torch.device, table: pa.Table) -> _Share:
    """Collate and pin here, because each torch call in the training thread releases the GIL."""
    batches = batcher(table)
    if device == CPU:
        return _Share(table, batcher, batches)
    leaves = pytree("tree_leaves")([counted.batch for counted in batches])
    if sum(getattr(leaf, "nbytes", 0) for leaf in leaves) <= _MOST_PINNED_BYTES:
        batches = [counted._replace(batch=pinned(counted.batch, device)) for counted in batches]
    return _Share(table, batcher, batches)
