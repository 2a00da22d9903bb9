"""What the Hugging Face and TRL trainers share."""

from .base import SplitTraining
from .resume import STATE_FILE

__all__ = ["STATE_FILE", "SplitTraining"]
