"""From an example to its text, and to the ranges of that text which are scored."""

from .guard import BREAK, broken
from .renderer import Rendered, Renderer, render_text

__all__ = ["BREAK", "Rendered", "Renderer", "broken", "render_text"]
