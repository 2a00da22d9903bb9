"""All that follows from the sequences' lengths. It needs neither Arrow nor Ray."""

from .cutting import Sizes, cut_to_fit
from .fixed_step import plan_step
from .plan import PackPlan, plan_packs
from .steps import Estimate, Job, estimate_windows
from .window import WindowPlan, lay_out

__all__ = [
    "Estimate",
    "Job",
    "PackPlan",
    "Sizes",
    "WindowPlan",
    "cut_to_fit",
    "estimate_windows",
    "lay_out",
    "plan_packs",
    "plan_step",
]
