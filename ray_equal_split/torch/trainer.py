"""What our trainers add to a Hugging Face `Trainer`, or to a subclass of it."""

import json
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import torch
import transformers.trainer
from ray.data.collate_fn import ArrowBatchCollateFn
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import has_length, seed_worker

from .._arrow import IGNORED, LABELS
from .._scalars import HOST_SCALARS
from ..packing.arrow.columns import SEQ_LENGTHS
from ..split import Batching, SplitIterator, StateError
from ._compat import check_hooks
from .collator import PackedCollator
from .evaluation import Evaluation, EvaluationLoader
from .isolation import NotIsolated, check_isolation
from .loader import ResumableSplitLoader, SplitLoader, SplitRows, refuse_packs

STATE_FILE = "split_state.json"
_HOOKS = (
    "_get_dataloader",
    "_get_num_items_in_batch",
    "_init_training_state",
    "_inner_training_loop",
    "_prepare_inputs",
    "_save_rng_state",
    "set_initial_training_values",
)


class SplitTraining(Trainer):
    """It comes first among a trainer's bases, whose `__init__` ends by calling `_take_splits`."""

    _split_loader: SplitLoader | None = None
    _evaluation: Evaluation | None = None
    _checkpoint: str | None = None
    _saved_epoch: int | None = None

    def _take_splits(self, train_dataset: Any, own_collator: bool, check: bool) -> None:
        """The base class would ask a split for its length, which a checkpoint may yet give."""
        check_hooks(Trainer, *_HOOKS)
        self._check_pending = check
        self._stock_collator = None if own_collator else self.data_collator
        if isinstance(train_dataset, SplitIterator):
            self.train_dataset = SplitRows(train_dataset)
            counts = train_dataset.options.epoch_rows == "count"
            if self.args.max_steps <= 0 and not counts and train_dataset.num_rows() is None:
                raise ValueError(
                    "the split has no length, and the learning-rate schedule needs one; split "
                    'with epoch_rows="count", or pass max_steps'
                )

    # Loaders

    def get_train_dataloader(self) -> DataLoader[Any]:
        loader = super().get_train_dataloader()
        self._split_loader = loader if isinstance(loader, SplitLoader) else None
        if self._split_loader is not None and not isinstance(loader, ResumableSplitLoader):
            # A second `train()` counts from 0 again, and these epochs cannot run twice.
            unread = torch.tensor([self._split_loader.dataset.split.next_epoch()])
            first = self.accelerator.gather(unread.to(self.args.device)).max()
            self._split_loader.first_epoch = int(first)
        return loader

    def _get_dataloader(
        self, dataset: Any, description: str, batch_size: int, *others: Any, **options: Any
    ) -> DataLoader[Any]:
        split = dataset.split if isinstance(dataset, SplitRows) else dataset
        if not isinstance(split, SplitIterator):
            return super()._get_dataloader(dataset, description, batch_size, *others, **options)
        self._check_ranks(split)
        args, kind = self.args, ResumableSplitLoader if split.options.deterministic else SplitLoader
        workers = args.dataloader_num_workers
        return (kind if options.get("is_training") else EvaluationLoader)(
            SplitRows(split, Batching(batch_size, args.dataloader_drop_last)),
            batch_size,
            collate_fn=self._table_collator(),
            drop_last=args.dataloader_drop_last,
            num_workers=workers,
            pin_memory=args.dataloader_pin_memory,
            persistent_workers=args.dataloader_persistent_workers,
            prefetch_factor=args.dataloader_prefetch_factor,
            multiprocessing_context=args.dataloader_multiprocessing_context,
            worker_init_fn=partial(seed_worker, num_workers=workers, rank=args.process_index),
        )

    def _check_ranks(self, split: SplitIterator) -> None:
        if split.world_size() != self.args.world_size:
            raise ValueError(
                f"the data has {split.world_size()} splits, but the Trainer sees "
                f"{self.args.world_size} process(es), so it would not train one model on all "
                "rows; on CPUs, pass TrainingArguments(use_cpu=True)"
            )
        # DeepSpeed's sequence parallelism is not among these: it shares out each rank's batch.
        tensor, context, replicas = self.get_tp_size(), self.get_cp_size(), split.options.replicas
        sizes = f"the Trainer has tensor parallel size {tensor} and context parallel size {context}"
        advice = f"split with replicas={tensor * context}"
        if replicas % (tensor * context):
            raise ValueError(
                f"{sizes}, whose ranks need the same batches, but the splits have "
                f"replicas={replicas}; {advice}"
            )
        if replicas > tensor * context:
            warnings.warn(
                f"the splits have replicas={replicas}, but {sizes}, so data parallel ranks "
                f"repeat each other's rows; {advice}",
                stacklevel=2,
            )

    def _table_collator(self) -> Callable[[pa.Table], Any]:
        collator, shares_rows = self.data_collator, self.get_cp_size() > 1
        if isinstance(collator, ArrowBatchCollateFn):
            if shares_rows:
                refuse_packs(collator)
            return collator
        packed = None
        if collator is self._stock_collator:
            packed = PackedCollator(unpack=shares_rows, plain_scalars=True)
        return _RowCollator(collator, packed, shares_rows)

    # Steps

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if isinstance(inputs, dict) and "cu_seq_lens_q" in inputs:
            if self._check_pending:
                self._check_pending = False
                self._check_isolation()
            scalars = (name for name in HOST_SCALARS if torch.is_tensor(inputs.get(name)))
            inputs = inputs | {name: inputs[name].item() for name in scalars}
        return super()._prepare_inputs(inputs)

    def _check_isolation(self) -> None:
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        model: Any = self.model_wrapped if is_sharded else self.model
        switch = "Pass check_isolation=False to the trainer to skip this check"
        collate = self._table_collator()
        if isinstance(collate, _RowCollator) and collate.packed:
            collate = collate.packed
        try:
            check_isolation(model, collate)
        except NotIsolated as error:
            warnings.warn(f"{error}, as data_collator. {switch}", stacklevel=2)
        except Exception as error:  # The model needs more than tokens. Training may still work.
            warnings.warn(
                f"could not check that {type(self.model).__name__} keeps the sequences of a pack "
                f"apart ({error!r}); PackedCollator(unpack=True) is safe with any model. {switch}",
                stacklevel=2,
            )

    # Evaluation

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        how = dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix
        if not isinstance(dataloader, EvaluationLoader):
            return super().evaluation_loop(*how)
        evaluation, metrics = Evaluation(dataloader, self.accelerator), self.compute_metrics
        if metrics and self.args.batch_eval_metrics:  # Only Accelerate's loaders say when they end.
            metrics = partial(_with_last_step, metrics, dataloader)
        during = {"gather_function": evaluation.gather, "compute_metrics": metrics}
        with (
            _replaced(self, _evaluation=evaluation, **during),
            _replaced(self.args, average_tokens_across_devices=False),
        ):
            output: Any = super().evaluation_loop(*how)
        totals = evaluation.totals()
        self._weigh_own_metrics(totals[:, 1])
        loss, weight, rows = totals.sum(0)
        if (name := f"{metric_key_prefix}_loss") in output.metrics:
            output.metrics[name] = float(loss / weight)
        if (summary := dataloader.dataset.split.summary()) and summary.total_dropped:
            warnings.warn(
                f"{description.lower()} left out {summary.total_dropped:,} rows, which do not "
                'divide among the ranks; split this dataset with remainder="pad"',
                stacklevel=2,
            )
        return output._replace(num_samples=round(float(rows)))

    def _weigh_own_metrics(self, weights: torch.Tensor) -> None:
        """For a trainer that keeps a mean for each step, over so many tokens."""

    def prediction_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        if not (evaluation := self._evaluation):
            return super().prediction_step(model, inputs, *others, **options)
        weight: torch.Tensor | int = evaluation.loader.rows
        labels = inputs.get(LABELS)
        if torch.is_tensor(labels) and labels.dim() > 1 and not labels.is_floating_point():
            labels = labels[..., 1:] if self._loss_shifts_labels else labels
            weight = (inputs.get("shift_labels", labels) != IGNORED).sum()
        elif torch.is_tensor(labels) and labels.dim():
            weight = len(labels) if labels.is_floating_point() else (labels != IGNORED).sum()
        outputs = super().prediction_step(model, inputs, *others, **options)
        evaluation.add(outputs[0], weight)
        return outputs

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: torch.device) -> Any:
        count = super()._get_num_items_in_batch(batch_samples, device)
        if count is None:
            return None
        # In evaluation it is this rank's own, and tensor parallel ranks each score all of them.
        count = torch.as_tensor(count * self.get_tp_size() if self._evaluation else count)
        return torch.where(count > 0, count, 1)  # Or a step of repeats alone has a loss of 0 / 0.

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

    def _inner_training_loop(self, batch_size: int | None = None, *others: Any, **how: Any) -> Any:
        self._checkpoint = how.get("resume_from_checkpoint")
        older: dict[str, Any] = {}  # Before the hook was added, the Trainer called this function.
        if isinstance(self.train_dataset, SplitRows) and not hasattr(
            Trainer, "get_resumed_dataloader"
        ):
            older["skip_first_batches"] = self.get_resumed_dataloader
        with _replaced(transformers.trainer, **older):
            return super()._inner_training_loop(batch_size, *others, **how)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The state is loaded before the loader is asked for its length, which it may hold."""
        loader, self._saved_epoch = self._split_loader, None
        path = self._checkpoint and Path(self._checkpoint, STATE_FILE)
        if loader is not None and path and path.exists() and not args.ignore_data_skip:
            saved = json.loads(path.read_text())
            if saved["global_batch_size"] != (size := self.get_total_train_batch_size(args)):
                raise StateError(
                    f"the checkpoint has a global batch of {saved['global_batch_size']} rows and "
                    f"this job has {size}, but the Trainer finds its place by counting steps; "
                    "change gradient_accumulation_steps or per_device_train_batch_size to match"
                )
            loader.load_state_dict(saved["split"])
            self._saved_epoch = saved["split"]["epoch"]
        return super().set_initial_training_values(args, dataloader)

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        """The epoch to begin with, and how many of its batches are done."""
        epoch, batches = super()._init_training_state(*arguments, **options)
        if self._split_loader is not None and self._saved_epoch is None and batches:
            raise StateError(
                f"{self._checkpoint} was saved mid-epoch and has no {STATE_FILE}, which needs "
                "deterministic=True; pass ignore_data_skip=True to read that epoch again"
            )
        # Without a length, the Trainer takes all of training for one epoch.
        if self._saved_epoch is not None and not has_length(self._split_loader):
            return self._saved_epoch, batches
        return epoch, batches


@dataclass
class _RowCollator:
    """Gives a table to a collator of rows, and packs to `packed` if there is one."""

    collator: Callable[[list[dict[str, Any]]], Any]
    packed: PackedCollator | None
    shares_rows: bool

    def __call__(self, table: pa.Table) -> Any:
        if SEQ_LENGTHS not in table.column_names:
            return self.collator(table.to_pylist())
        if self.packed:
            return self.packed(table)
        batch = self.collator(table.to_pylist())
        tokens = batch.get("input_ids") if hasattr(batch, "get") else None
        if tokens is not None and len(tokens) < sum(map(len, table[SEQ_LENGTHS].to_pylist())):
            if self.shares_rows:
                refuse_packs(PackedCollator())
            if "position_ids" not in batch:
                warnings.warn(
                    "the data_collator makes no position_ids for packs, so their sequences see "
                    "each other; leave it out, or pass a PackedCollator",
                    stacklevel=2,
                )
        return batch


def _with_last_step(compute: Any, loader: EvaluationLoader, outputs: Any, **_: Any) -> Any:
    return compute(outputs, compute_result=loader.is_last)


@contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
