"""Equal, resumable splits and fast sequence packing for Ray Data."""

from typing import TYPE_CHECKING

from ._lazy import lazy_names
from ._moved import keep_old_paths

if TYPE_CHECKING:
    from .corpus import CorpusDescription, Source, SourceDescription, describe_corpus, read_corpus
    from .packing import Estimate, Packer, PackPlan, estimate, pack, plan_packs, plan_step
    from .replay import source_rows
    from .split import (
        EpochSummary,
        Progress,
        SplitError,
        SplitIterator,
        SplitProgress,
        StateError,
        streaming_split,
    )
    from .train import EqualSplitConfig

__version__ = "0.3.0"

__all__ = [
    "CorpusDescription",
    "EpochSummary",
    "EqualSplitConfig",
    "Estimate",
    "PackPlan",
    "Packer",
    "Progress",
    "Source",
    "SourceDescription",
    "SplitError",
    "SplitIterator",
    "SplitProgress",
    "StateError",
    "describe_corpus",
    "estimate",
    "pack",
    "plan_packs",
    "plan_step",
    "read_corpus",
    "source_rows",
    "streaming_split",
]

# Each part loads on first use: the splitter never pays for Numba, nor the packer for Ray Train.
_PARTS = {
    "corpus": (
        "CorpusDescription",
        "Source",
        "SourceDescription",
        "describe_corpus",
        "read_corpus",
    ),
    "packing": ("Estimate", "PackPlan", "Packer", "estimate", "pack", "plan_packs", "plan_step"),
    "replay": ("source_rows",),
    "split": (
        "EpochSummary",
        "Progress",
        "SplitProgress",
        "SplitError",
        "SplitIterator",
        "StateError",
        "streaming_split",
    ),
    "train": ("EqualSplitConfig",),
}
__getattr__ = lazy_names(__name__, {name: part for part in _PARTS for name in _PARTS[part]})
keep_old_paths()


def __dir__() -> list[str]:
    return __all__
