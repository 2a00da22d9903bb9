"""Sequence packing: many short sequences become few full rows.

`plan` and `window` decide from lengths alone, `packer` moves the tokens, and `stage` runs it on
Ray. Numba is imported only when a kernel is first needed.
"""

from .counts import Counts
from .estimation import Estimate, estimate
from .packer import Packer
from .plan import PackPlan, plan_packs
from .stage import pack

__all__ = ["Counts", "Estimate", "PackPlan", "Packer", "estimate", "pack", "plan_packs"]
