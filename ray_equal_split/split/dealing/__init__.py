"""Who gets which rows. All of it is pure: no Ray, no threads, no clock."""

from .dealer import Deal, Dealer, too_short
from .history import History
from .layout import Layout
from .position import Position

__all__ = ["Deal", "Dealer", "History", "Layout", "Position", "too_short"]
