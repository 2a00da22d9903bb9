"""What the callback in `_lightning.py` does with the `data_loader`s of a Lightning `Trainer`."""

from typing import Any

from ..split.errors import StateError
from ._compat import FitLoop, pytree
from .loader import NO_PLACE, SplitLoader


def begin_epoch(trainer: Any) -> None:
    """Name the epoch to each split, and tell Lightning how many batches it has.

    Lightning stops at a loader's length, so the state that it saves at an epoch's end lies inside
    that epoch, and a resume has to be moved on.
    """
    loop = FitLoop(trainer.fit_loop)
    note_read_ahead(trainer)
    for loader in _ours(loop.loaders):
        if trainer.lightning_module.automatic_optimization:
            loader.check_accumulation(trainer.accumulate_grad_batches, "accumulate_grad_batches")
        split, epoch = loader.split, trainer.current_epoch
        if loop.batches_done and not split.options.deterministic:
            raise StateError(NO_PLACE)
        if split.is_reading and split.num_rows() is None:  # Lightning has begun the epoch already.
            if loop.has_unloaded_states:
                raise StateError(
                    "Lightning began to read this loader before it had loaded the checkpoint, "
                    'because of estimated_stepping_batches; split with epoch_rows="count"'
                )
            continue
        loop.load_states()  # Lightning skips this after `estimated_stepping_batches`.
        if split.options.deterministic or epoch >= split.next_epoch():
            split.set_epoch(epoch)
        if rows := split.next_rows():
            loop.set_length(loop.batches_done + loader.dataset.batches_of(rows))


def note_read_ahead(trainer: Any) -> None:
    """A batch that Lightning has only fetched must not count in the state of a checkpoint."""
    loop = FitLoop(trainer.fit_loop)
    for loader in _ours(loop.loaders) if loop.holds_next_batch else ():
        loader.split.reads_ahead()


def rewind_validation(trainer: Any) -> None:
    """The next validation reads the same rows, if the split can give them again."""
    for loader in _ours(pytree("tree_leaves")(trainer.val_dataloaders)):
        if loader.split.options.deterministic:
            loader.set_epoch(0)


def _ours(loaders: list[Any]) -> list[SplitLoader]:
    return [loader for loader in loaders if isinstance(loader, SplitLoader)]
