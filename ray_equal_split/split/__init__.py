"""Equal splits of a stream of blocks. docs/design.md explains how the parts fit together."""

from .consumer import Batching, SplitIterator, start_shared_splits, start_splits, streaming_split
from .directory import progress_of_all
from .errors import SplitError, StateError
from .messages import EpochSummary
from .options import SplitOptions
from .progress import Progress, SplitProgress
from .resume import State

__all__ = [
    "Batching",
    "EpochSummary",
    "Progress",
    "SplitError",
    "SplitIterator",
    "SplitOptions",
    "SplitProgress",
    "State",
    "StateError",
    "progress_of_all",
    "start_shared_splits",
    "start_splits",
    "streaming_split",
]
