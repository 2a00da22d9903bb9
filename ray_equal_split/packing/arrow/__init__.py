"""Packs as Arrow tables."""

from . import columns
from .packer import Packer
from .sizes import sizes_from, sizes_table

__all__ = ["Packer", "columns", "sizes_from", "sizes_table"]
