"""Warns if a node is lost, since we can check only in part that Ray rebuilds the same rows."""

import asyncio
import time

from ... import _ray
from ..dataset import SplitDataset
from ..threads import in_thread
from .alerts import Alerts

_LOOK_EVERY_S = 10.0


class NodeWatch:
    """Warns once, if a node is lost under a pipeline that runs a function of the user's."""

    def __init__(self, data: SplitDataset, alerts: Alerts) -> None:
        self._stage, self._alerts = _ray.function_stage(data.ds), alerts
        self._lost_before = _ray.lost_nodes() if self._stage else set()
        self._looked_at = time.monotonic()

    def look_if_due(self) -> None:
        if self._stage and time.monotonic() - self._looked_at > _LOOK_EVERY_S:
            self._begin_to_look()

    async def look(self) -> None:
        if self._stage:
            await asyncio.wait([self._begin_to_look()], timeout=2)  # No rank should wait for it.

    def _begin_to_look(self) -> "asyncio.Task[None]":
        self._looked_at = time.monotonic()
        self._looking = asyncio.create_task(self._compare())
        return self._looking

    async def _compare(self) -> None:
        lost = await in_thread(_ray.lost_nodes) - self._lost_before
        if lost and self._stage:
            self._alerts.lost_node(min(lost), self._stage)
            self._stage = None
