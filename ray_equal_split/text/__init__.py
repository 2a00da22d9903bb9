"""From documents, chats, answers and preference pairs to tokens and labels. See docs/text.md."""

import lazy_loader

# Only `tokenize` needs Ray.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
