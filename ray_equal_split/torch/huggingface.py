"""The Hugging Face `Trainer`, reading from splits. It needs the extra `transformers`."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from ray.data.collate_fn import ArrowBatchCollateFn
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import has_length, seed_worker

from ..split import SplitIterator, StateError
from ._compat import check_hooks
from .loader import ResumableSplitLoader, SplitLoader, SplitRows, data_loader

STATE_FILE = "split_state.json"
_HOOKS = "_get_dataloader", "get_resumed_dataloader", "_save_rng_state", "_init_training_state"


class SplitTrainer(Trainer):
    """A `Trainer` that takes a `SplitIterator` as `train_dataset` or `eval_dataset`.

    Each rank reads its own split, and no column is removed. With `deterministic=True` checkpoints
    hold the split's state, and `train(resume_from_checkpoint=...)` goes on from the next row.

    A `data_collator` that is an `ArrowBatchCollateFn`, as `PackedCollator` is, gets a
    `pyarrow.Table`. Any other gets a list of rows.
    """

    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        *others: Any,
        **options: Any,
    ) -> None:
        check_hooks(Trainer, *_HOOKS)
        if isinstance(train_dataset, SplitIterator):
            train_dataset = SplitRows(train_dataset)  # `Trainer` asks for its length.
        super().__init__(model, args, data_collator, train_dataset, *others, **options)
        self._split_loader: SplitLoader | None = None

    def get_train_dataloader(self) -> DataLoader[Any]:
        loader = super().get_train_dataloader()
        self._split_loader = loader if isinstance(loader, SplitLoader) else None
        return loader

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, *others: Any, **options: Any
    ) -> DataLoader[Any]:
        split = dataset.split if isinstance(dataset, SplitRows) else dataset
        if not isinstance(split, SplitIterator):
            return super()._get_dataloader(dataset, description, batch_size, *others, **options)
        args, collator = self.args, self.data_collator
        if split.world_size() != args.world_size:
            raise ValueError(
                f"the data has {split.world_size()} splits, but the Trainer sees "
                f"{args.world_size} process(es), so it would not train one model on all rows; "
                "on CPUs, pass TrainingArguments(use_cpu=True)"
            )
        takes_tables = isinstance(collator, ArrowBatchCollateFn)
        workers = args.dataloader_num_workers
        return data_loader(
            split,
            batch_size,
            collate_fn=collator if takes_tables else partial(_collate_rows, collator),
            drop_last=args.dataloader_drop_last,
            num_workers=workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            worker_init_fn=partial(seed_worker, num_workers=workers, rank=args.process_index),
        )

    # Resume. The split skips what was trained on, so the Trainer must not skip it again.

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> DataLoader[Any]:
        if self._split_loader is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        return dataloader

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if isinstance(self._split_loader, ResumableSplitLoader) and self.args.should_save:
            saved = {
                "global_batch_size": self.get_total_train_batch_size(self.args),
                "split": self._split_loader.state_dict(),
            }
            Path(output_dir, STATE_FILE).write_text(json.dumps(saved))

    def _init_training_state(
        self, max_steps: int, steps_per_epoch: int, epochs: int, checkpoint: str | None, trial: Any
    ) -> tuple[int, int]:
        """The epoch to begin with, and how many of its batches are done."""
        epoch, batches = super()._init_training_state(
            max_steps, steps_per_epoch, epochs, checkpoint, trial
        )
        loader = self._split_loader
        if loader is None or checkpoint is None or self.args.ignore_data_skip:
            return epoch, batches
        if not (path := Path(checkpoint, STATE_FILE)).exists():
            if batches:
                raise StateError(
                    f"{checkpoint} was saved mid-epoch and has no {STATE_FILE}, which needs "
                    "deterministic=True; pass ignore_data_skip=True to read that epoch again"
                )
            return epoch, batches
        saved = json.loads(path.read_text())
        if saved["global_batch_size"] != (size := self.get_total_train_batch_size(self.args)):
            raise StateError(
                f"the checkpoint has a global batch of {saved['global_batch_size']} rows and this "
                f"job has {size}, but the Trainer finds its place by counting steps; change "
                "gradient_accumulation_steps or per_device_train_batch_size to match"
            )
        loader.load_state_dict(saved["split"])
        # Without a length, the Trainer takes all of training for one epoch.
        return epoch if has_length(loader) else saved["split"]["epoch"], batches


def _collate_rows(collator: Callable[[list[dict[str, Any]]], Any], table: pa.Table) -> Any:
    return collator(table.to_pylist())
