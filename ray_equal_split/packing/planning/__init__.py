"""All that follows from the sequences' lengths. It needs neither Arrow nor Ray."""

from .plan import PackPlan, plan_packs
from .steps import Estimate, Job, estimate_windows
from .window import WindowPlan, cut, lay_out

__all__ = [
    "Estimate",
    "Job",
    "PackPlan",
    "WindowPlan",
    "cut",
    "estimate_windows",
    "lay_out",
    "plan_packs",
]
