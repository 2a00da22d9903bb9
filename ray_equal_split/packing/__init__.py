"""Sequence packing: many short sequences become few full rows.

`planning` decides from lengths alone, and `arrow` moves the tokens. Neither imports Ray, which
`pack` and `estimate` bring in when they are first used. Numba comes with the first kernel.
"""

from typing import TYPE_CHECKING

from .._lazy import lazy_names
from .arrow import Packer
from .counts import Counts
from .options import PackOptions
from .planning import Estimate, PackPlan, plan_packs, plan_step

if TYPE_CHECKING:
    from .estimation import estimate
    from .stage import pack

__all__ = [
    "Counts",
    "Estimate",
    "PackOptions",
    "PackPlan",
    "Packer",
    "estimate",
    "pack",
    "plan_packs",
    "plan_step",
]
__getattr__ = lazy_names(__name__, {"estimate": "packing.estimation", "pack": "packing.stage"})
