"""The Hugging Face `Trainer`, reading from splits. It needs the extra `transformers`."""

from typing import Any

from ..split.consumer.iterator import SplitIterator
from .trainer.base import SplitTraining, arguments_for

__all__ = ["SplitTrainer"]


class SplitTrainer(SplitTraining):
    """A `Trainer` that takes a `SplitIterator` as `train_dataset` or `eval_dataset`.

    Each rank reads its own split, and no column is removed. Under a `global_batch` the accumulation
    follows from it, and `train(resume_from_checkpoint=...)` goes on at any world size.

    Args:
        data_collator: An `ArrowBatchCollateFn`, as `PackedCollator` is, gets a `pyarrow.Table`.
            Any other gets a list of rows. By default, packs get `PackedCollator.for_model`.
        check_isolation: Raise before the first step if the model lets the sequences of a pack see
            each other.
        remix: Load a checkpoint's state with `remix=True`.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *others: Any,
        check_isolation: bool = True,
        remix: bool = False,
        **options: Any,
    ) -> None:
        plain = None if isinstance(train_dataset, SplitIterator) else train_dataset
        args = arguments_for(train_dataset, args)
        super().__init__(model, args, data_collator, plain, *others, **options)
        self._take_splits(train_dataset, data_collator is not None, check_isolation, remix)
