"""Ends a coordinator that belongs to no rank, as under `torchrun`, when all ranks have left Ray."""

import asyncio
from collections.abc import Awaitable, Callable, Sequence

from ... import _ray
from ..threads import in_thread

_LOOK_EVERY_S = 2


async def follow_jobs(
    jobs: Sequence[str], close: Callable[[int], Awaitable[None]], end: Callable[[], Awaitable[None]]
) -> None:
    """`close` each split when its job ends, and `end` when the last one has."""
    remaining = dict(enumerate(jobs))
    while live := await in_thread(_ray.live_jobs) & set(jobs):
        for split in [split for split, job in remaining.items() if job not in live]:
            del remaining[split]
            await close(split)
        await asyncio.sleep(_LOOK_EVERY_S)
    await end()
