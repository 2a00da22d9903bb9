"""Sums numbers over the ranks on their CPUs, for a process group that can only use GPUs.

A sum through NCCL waits behind all the work that is queued on the GPU, and the host would have to
wait for it at the start of each step. So the ranks open gloo connections of their own. Gloo
connects every pair in a group, which would not do for thousands of ranks. They therefore form a
tree of small groups: sums go up to the root, and the result comes down again.
"""

from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._compat import gloo_group_beside

_FAN_OUT = 32
_CONNECT_TIMEOUT = timedelta(seconds=60)


def levels_of(rank: int, size: int) -> Iterator[range]:
    """The groups that a rank is in, from the leaves up. The first rank of each is in the next too.

    >>> list(levels_of(32, size=70))
    [range(32, 64), range(0, 70, 32)]
    """
    stride = 1
    while stride < size and rank % stride == 0:
        first = rank - rank % (stride * _FAN_OUT)
        if len(members := range(first, min(size, first + stride * _FAN_OUT), stride)) > 1:
            yield members
        stride *= _FAN_OUT


class HostGroup:
    """The ranks of `group`. All of them must make this at about the same time."""

    def __init__(self, group: Any, timeout: timedelta) -> None:
        rank, size = dist.get_rank(group), dist.get_world_size(group)
        self._levels = [
            gloo_group_beside(group, str(ranks), ranks.index(rank), len(ranks), _CONNECT_TIMEOUT)
            for ranks in levels_of(rank, size)
        ]
        self._timeout = _CONNECT_TIMEOUT
        self.sum(torch.zeros(1))  # Gloo may connect only now.
        self._timeout = timeout

    def sum(self, numbers: torch.Tensor) -> None:
        """In place, like `all_reduce`."""
        up, down = dist.ReduceOptions(), dist.BroadcastOptions()
        up.timeout = down.timeout = self._timeout
        for level in self._levels:
            level.reduce([numbers], up).wait()
        for level in reversed(self._levels):
            level.broadcast([numbers], down).wait()
