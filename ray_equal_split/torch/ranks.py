"""The sums over ranks that a step needs. Without a process group there is one rank."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist

from .._common.warn import warn
from ._compat import timeout_of
from .host_group import HostGroup

CPU = torch.device("cpu")

_host_groups = WeakKeyDictionary[Any, HostGroup | None]()


def ranks_in(group: Any) -> int:
    return dist.get_world_size(group) if dist.is_available() and dist.is_initialized() else 1


def device_for(group: Any, *wanted: torch.device) -> torch.device:
    """The first of the `wanted` devices on which the group can reduce a tensor.

    If it can use none of them, the result is the current device of a kind that it can use.
    """
    kinds = [each.partition(":")[0] for each in dist.get_backend_config(group).split(",")]
    return next((device for device in wanted if device.type in kinds), torch.device(kinds[0]))


def summed(numbers: Sequence[float], group: Any, device: torch.device) -> list[float]:
    """Each number, summed over the ranks. It waits for their hosts, but not for their `device`."""
    if ranks_in(group) == 1:
        return list(numbers)
    group, device = group or dist.group.WORLD, device_for(group, CPU, device)
    if device != CPU and group not in _host_groups:
        _host_groups[group] = _connected(group, device)
    if not (hosts := _host_groups.get(group)):
        return _summed_on(device, numbers, group)
    totals = torch.tensor(numbers, dtype=torch.float64, device=CPU)
    hosts.sum(totals)
    return totals.tolist()


def _summed_on(device: torch.device, numbers: Sequence[float], group: Any) -> list[float]:
    totals = torch.tensor(numbers, dtype=torch.float64, device=device)
    dist.all_reduce(totals, group=group)
    return totals.tolist()


def _connected(group: Any, device: torch.device) -> HostGroup | None:
    """None on every rank if one of them could not connect, as on a network that only NCCL knows."""
    _summed_on(device, [0], group)  # The ranks may arrive minutes apart.
    hosts, cause = None, "another rank could not connect"
    try:
        hosts = HostGroup(group, timeout_of(group, device))
    except (RuntimeError, AttributeError) as error:  # The second, for a backend with no options.
        cause = str(error)
    if not _summed_on(device, [hosts is None], group)[0]:
        return hosts
    warn(
        "Each step will wait for the GPU to count its tokens, because the ranks could not reach "
        f"each other through gloo: {cause}. Set GLOO_SOCKET_IFNAME to their network interface."
    )
    return None
