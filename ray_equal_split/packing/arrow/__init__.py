"""Packs as Arrow tables."""

from . import columns
from .packer import Packer

__all__ = ["Packer", "columns"]
