"""The callback that Lightning loads into every `Trainer`, through this package's entry points.

It keeps Lightning's count of epochs and batches in step with a `data_loader`. In a program that has
made no such loader it does nothing, and imports neither Ray nor the rest of this package.
"""

import functools
import sys
from importlib import import_module
from typing import Any


def for_lightning() -> Any:
    return _callback_class("lightning.pytorch")()


def for_pytorch_lightning() -> Any:
    return _callback_class("pytorch_lightning")()


def _follow(event: str, trainer: Any) -> None:
    if f"{__package__}.torch.loader" in sys.modules:
        getattr(import_module(".torch.lightning", __package__), event)(trainer)


@functools.cache
def _callback_class(package: str) -> type:
    """Each of Lightning's two packages accepts only subclasses of its own `Callback`."""
    base: Any = import_module(package).Callback

    class SplitCallback(base):
        def on_train_start(self, trainer: Any, *_: Any) -> None:
            _follow("begin_epoch", trainer)  # A resume in mid-epoch does not call the next hook.

        def on_train_epoch_start(self, trainer: Any, *_: Any) -> None:
            _follow("begin_epoch", trainer)

        def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
            _follow("note_read_ahead", trainer)

        def on_validation_end(self, trainer: Any, *_: Any) -> None:
            _follow("rewind_validation", trainer)

        def __reduce__(self) -> tuple[Any, ...]:
            return for_pytorch_lightning if package == "pytorch_lightning" else for_lightning, ()

    return SplitCallback
