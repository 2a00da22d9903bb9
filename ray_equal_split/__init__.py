"""Equal, resumable splits and fast sequence packing for Ray Data."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .packing import Estimate, Packer, PackPlan, estimate, pack, plan_packs
    from .split import EpochSummary, SplitError, SplitIterator, StateError, streaming_split
    from .train import EqualSplitConfig

__all__ = [
    "EpochSummary",
    "EqualSplitConfig",
    "Estimate",
    "PackPlan",
    "Packer",
    "SplitError",
    "SplitIterator",
    "StateError",
    "estimate",
    "pack",
    "plan_packs",
    "streaming_split",
]

# Each half loads on first use: the splitter never pays for Numba, nor the packer for Ray Train.
_MODULES = {
    ".packing": ("Estimate", "PackPlan", "Packer", "estimate", "pack", "plan_packs"),
    ".split": ("EpochSummary", "SplitError", "SplitIterator", "StateError", "streaming_split"),
    ".train": ("EqualSplitConfig",),
}


def __getattr__(name: str) -> Any:
    for module, names in _MODULES.items():
        if name in names:
            return getattr(import_module(module, __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__
