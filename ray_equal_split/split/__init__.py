"""Equal splits of a stream of blocks. docs/design.md explains how the parts fit together."""

from .consumer import Batching, SplitIterator, start_splits, streaming_split
from .errors import SplitError, StateError
from .messages import EpochSummary
from .options import SplitOptions

__all__ = [
    "Batching",
    "EpochSummary",
    "SplitError",
    "SplitIterator",
    "SplitOptions",
    "StateError",
    "start_splits",
    "streaming_split",
]
