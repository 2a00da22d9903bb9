"""The differences between the versions of a corpus's row order. A state names its version."""

from typing import NamedTuple


class Rules(NamedTuple):
    """The defaults are those of a new job."""

    version: int = 2
    drops_copies: bool = True  # A link to a listed file, and a cache of `datasets`, are no data.
    measures_growth: bool = True  # A unit that decodes to far more than it stores counts so.
    trims_spaces: bool = True  # In CSV that is typed as "a, b", the space is no part of a cell.
    limits_keys: bool = True  # Objects that each have other keys are JSON text.
    shuffles_first: bool = True  # `tokenize` follows the shuffle, so dropped rows move no window.
    recounts: bool = True  # A remix takes each source's tokens from today's sample.


NEWEST = Rules()
BY_VERSION = {1: Rules(1, False, False, False, False, False, False), 2: NEWEST}
