"""A split's own side: it fetches the rows that it is dealt, and makes batches of them."""

from .iterator import SplitIterator
from .reading import Batching
from .start import start_shared_splits, start_splits, streaming_split

__all__ = ["Batching", "SplitIterator", "start_shared_splits", "start_splits", "streaming_split"]
