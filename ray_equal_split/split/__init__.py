"""Equal splits of a stream of blocks. docs/design.md explains how the modules fit together."""

from .errors import SplitError, StateError
from .iterator import SplitIterator, streaming_split
from .messages import EpochSummary

__all__ = ["EpochSummary", "SplitError", "SplitIterator", "StateError", "streaming_split"]
