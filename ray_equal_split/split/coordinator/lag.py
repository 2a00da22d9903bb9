"""What happens to a split that falls far behind its peers."""

import math
from collections import Counter
from collections.abc import Mapping

from ..dataset import SplitDataset
from .alerts import Alerts
from .feeder import Feeder
from .lifecycle import EpochRun, Lifecycle


def backlog_of(runs: Mapping[EpochRun, Feeder]) -> Counter[int]:
    """The bytes that are queued for each split, over all epochs."""
    backlog = Counter[int]()
    for feeder in runs.values():
        backlog.update(feeder.backlog)
    return backlog


def limit_lag(
    data: SplitDataset, lifecycle: Lifecycle, runs: Mapping[EpochRun, Feeder], alerts: Alerts
) -> bool:
    """Warn of each laggard or cut it off, and return whether the lifecycle may have changed.

    Call it when some split has nothing left to read, so that a backlog is a lag behind that one.
    """
    limit = data.options.max_lag_bytes or math.inf
    store = data.store_bytes if data.stored is None else math.inf
    bound = min(limit, store / 4)
    if math.isinf(bound):
        return False
    if sum(feeder.largest_backlog for feeder in runs.values()) <= bound:
        return False
    backlogs = {run: feeder.backlog for run, feeder in runs.items()}
    for split, queued in backlog_of(runs).items():
        if queued <= bound:
            continue
        owed = sum(backlogs[run].get(split, 0) for run in lifecycle.owed(split))
        if queued - owed > bound:
            lifecycle.release_unowed(split)
        if owed > limit:
            lifecycle.cut_off(
                split,
                f"split {split} was cut off: its {owed:,} unread bytes passed "
                f"max_lag_bytes={limit:,}; read it sooner, or raise the limit",
            )
        elif owed > store:
            alerts.spilling(split, owed, store)
    return True
