"""The one way in which the package warns: a Python warning, in the user's own process."""

import warnings
from collections import deque

_for_splits: deque[str] | None = None


def warn(*texts: str) -> None:
    if _for_splits is not None:
        _for_splits.extend(texts)
        return
    for text in texts:
        warnings.warn(text, stacklevel=2)


def keep_for_splits() -> deque[str]:
    """In a coordinator, whose log nobody reads: from now on, warnings wait in this queue."""
    global _for_splits
    _for_splits = deque()
    return _for_splits
