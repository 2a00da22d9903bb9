"""From an example to its text, and to the ranges of that text which are scored."""

from .renderer import Rendered, Renderer, render_text

__all__ = ["Rendered", "Renderer", "render_text"]
