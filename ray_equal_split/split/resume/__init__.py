"""Resume states, and how to tell whether one fits a stream. All of it is pure."""

from .fingerprint import Sampler, hash_rows, identify_files
from .mismatch import check_before_run, other_chunks, other_length, other_rows
from .state import Files, Seek, State

__all__ = [
    "Files",
    "Sampler",
    "Seek",
    "State",
    "check_before_run",
    "hash_rows",
    "identify_files",
    "other_chunks",
    "other_length",
    "other_rows",
]
