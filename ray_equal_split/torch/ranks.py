"""The sums over ranks that a step needs. Without a process group there is one rank."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

CPU = torch.device("cpu")


def ranks_in(group: Any) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def device_for(group: Any, *wanted: torch.device) -> torch.device:
    """The first of the `wanted` devices on which the group can reduce a tensor.

    If it can use none of them, the result is the current device of a kind that it can use.
    """
    kinds = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]
    return next((device for device in wanted if device.type in kinds), torch.device(kinds[0]))


def summed(numbers: Sequence[float], group: Any, device: torch.device) -> list[float]:
    """Each number, summed over the ranks. NCCL cannot use the CPU, so it gets the `device`."""
    if ranks_in(group) == 1:
        return list(numbers)
    totals = torch.tensor(numbers, dtype=torch.float64, device=device_for(group, CPU, device))
    dist.all_reduce(totals, group=group)
    return totals.tolist()
