"""Sums the losses that the ranks have tracked in a step, without making any of them wait."""

from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from .batching import Counted
from .breakdown import Values
from .ranks import CPU, device_for, ranks_in
from .tensors import on_device

NOT_KNOWN = (
    "step.loss is known after the loop over its batches has ended, and only if that loop calls "
    "step.track(loss)"
)


class MeanLoss:
    """A step's loss over all ranks, from exactly one collective that does not block.

    Every rank sends its part whether or not it has tracked anything, and only a rank that reads the
    result waits for it. So what one rank does within a step cannot make another one hang here.

    Attributes:
        tracked: The items of each batch that has a loss, by its number.
    """

    def __init__(self, items: int, group: Any, device: torch.device, values: Values | None) -> None:
        self._items, self._group, self._device, self._values = items, group, device, values
        self._names = list(values.places) if values else []
        self.tracked: dict[int, int] = {}
        self._losses: list[torch.Tensor] = []
        # For each batch with logits: the places of its values of `by`, and their summed losses.
        self._losses_by: list[tuple[list[int], torch.Tensor]] = []
        self._targets_by = np.zeros(len(self._names))
        self._with_logits = set[int]()
        self._is_sent = False
        self._sum: torch.Tensor | None = None
        self._sending: Any = None

    def begin(self) -> None:
        """A step that was put aside, as by `list(steps)`, has sent an empty part already."""
        self._is_sent, self._sum = False, None

    def add(self, number: int, batch: Counted, loss: Any, logits: torch.Tensor | None) -> None:
        if self._is_sent:
            return
        self._losses.append(loss.detach().to(self._device, torch.float32).sum())
        self.tracked[number] = batch.items
        if self._values and batch.by and logits is not None and number not in self._with_logits:
            self._with_logits.add(number)
            places = self._values.places_of(batch.by)
            if batch.targets:
                self._losses_by.append((places, batch.by.losses(logits).to(self._device)))
                self._targets_by[places] += batch.by.targets

    def send(self) -> None:
        if not self._is_sent and ranks_in(self._group) > 1:
            self._sum = self._own_part().to(device_for(self._group, self._device, CPU))
            self._sending = dist.all_reduce(self._sum, group=self._group, async_op=True)
        self._is_sent = True

    def _own_part(self) -> torch.Tensor:
        """It is put together on the device, and nothing is read back from there."""
        device = self._device
        share = sum(self.tracked.values()) / max(1, self._items)
        lacking = len(self.tracked) - len(self._with_logits)
        counts = torch.tensor([share, len(self.tracked), lacking, *self._targets_by], device=CPU)
        sums_by = torch.zeros(len(self._names), dtype=torch.float32, device=device)
        for places, losses in self._losses_by:
            sums_by.index_add_(0, on_device(torch.tensor(places), device), losses.float())
        total = sum(self._losses, sums_by.new_zeros(1))
        return torch.cat([total, on_device(counts.float(), device), sums_by])

    def mean(self) -> float:
        """Over the batches that were tracked."""
        total, share, *_ = self._result()
        return total / ranks_in(self._group) / (share or 1)

    def means_by(self) -> dict[Any, float]:
        _, _, _, lacking, *rest = self._result()
        if lacking:
            raise RuntimeError(
                "step.loss_by needs the model's logits, so call step.track(model(**batch)) with "
                "the whole output. A fused loss, such as Liger's, returns no logits"
            )
        count = len(self._names)
        found = zip(self._names, rest[:count], rest[count:], strict=True)
        return {name: total / targets for name, targets, total in found if targets}

    def _result(self) -> list[float]:
        self.send()
        if self._sum is None:
            self._sum = self._own_part()
        if self._sending:
            self._sending.wait()
        result = self._sum.tolist()
        if not result[2]:
            raise RuntimeError(NOT_KNOWN)
        return result
