"""From text and its scored ranges to token ids and labels."""

from .encoder import Disagreement, Encoder, why_slow
from .labels import Tokens, documents_to_tokens, to_tokens
from .model import Model

__all__ = [
    "Disagreement",
    "Encoder",
    "Model",
    "Tokens",
    "documents_to_tokens",
    "to_tokens",
    "why_slow",
]
