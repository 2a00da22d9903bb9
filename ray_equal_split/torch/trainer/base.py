"""Gives a `Trainer` loaders over splits, and checks the model before its first step."""

import inspect
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import torch
from ray.data.collate_fn import ArrowBatchCollateFn
from torch.utils.data import DataLoader
from transformers import Trainer
from transformers.trainer_utils import seed_worker

from ..._common.names import POSITION_IDS, SEQ_LENGTHS, SEQ_SHARED
from ..._common.scalars import HOST_SCALARS, is_packed, split_off_scalars
from ...split import Batching, SplitIterator
from .._compat import check_hooks
from ..collating.choice import Choice, unwrapped
from ..collator import PackedCollator
from ..isolation import DATA_PARALLEL, NotIsolated, check_isolation
from ..loader import ResumableSplitLoader, SplitLoader, SplitRows, refuse_packs
from .evaluation import EvaluationLoader, SplitEvaluation
from .resume import SplitResume

_HOOKS = (
    "_get_dataloader",
    "_get_num_items_in_batch",
    "_init_training_state",
    "_inner_training_loop",
    "_prepare_inputs",
    "_save_rng_state",
    "get_batch_samples",
    "set_initial_training_values",
)
_NO_ULYSSES = (
    "DeepSpeed's Ulysses sequence parallelism cannot take packs from the Trainer: its loader cuts "
    "every tensor as rows x width, and it drops the mask that keeps sequences apart. Train on rows "
    "that are not packed, or use shard_batch in a loop of your own"
)


class SplitTraining(SplitEvaluation, SplitResume):
    """What lets a `Trainer` read from splits.

    Put it first among a trainer's bases, and end that trainer's `__init__` by calling
    `_take_splits`.
    """

    def _take_splits(self, train_dataset: Any, own_collator: bool, check: bool) -> None:
        """Set the training data after `Trainer.__init__`.

        That would ask a split for its length, which may cost a pass that a checkpoint can spare.
        """
        check_hooks(Trainer, *_HOOKS)
        self._check_pending = self._may_run_model = check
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
        parallel = getattr(self.accelerator, "parallelism_config", None)
        has_ulysses = bool(parallel and parallel.sp_enabled and parallel.sp_backend == "deepspeed")
        if isinstance(collator, PackedCollator) and has_ulysses:
            raise ValueError(_NO_ULYSSES)
        if isinstance(collator, ArrowBatchCollateFn):
            if shares_rows:
                refuse_packs(collator)
            return collator
        packed = self._own_collator if collator is self._stock_collator else None
        return _RowCollator(collator, packed, shares_rows, has_ulysses)

    @cached_property
    def _own_collator(self) -> PackedCollator:
        """The collator for packs, if the user has passed none."""
        model: Any = self.model
        multiple = getattr(self.args, "pad_to_multiple_of", None)  # TRL has this option.
        options: dict[str, Any] = {"pad_to_multiple_of": None if multiple == "auto" else multiple}
        if self.get_cp_size() > 1 or self.args.n_gpu > 1:
            options["unpack"] = True
        takes_tokens = "input_ids" in inspect.signature(unwrapped(model).forward).parameters
        if Choice(model).is_known or (self._may_run_model and takes_tokens):
            return PackedCollator.for_model(model, **options)
        return PackedCollator(plain_scalars=True, **options)

    # Steps

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if not is_packed(inputs):
            return super()._prepare_inputs(inputs)
        if self._check_pending:
            self._check_pending = False
            self._check_isolation()
        scalars = (name for name in HOST_SCALARS if torch.is_tensor(inputs.get(name)))
        inputs = inputs | {name: inputs[name].item() for name in scalars}
        if self.args.n_gpu > 1:
            inputs = self._for_data_parallel(inputs)
        rest, put_back = split_off_scalars(inputs)
        return put_back(super()._prepare_inputs(rest))

    def _for_data_parallel(self, inputs: dict[str, Any]) -> dict[str, Any]:
        """The batch without its bounds, which eager attention and SDPA do not need."""
        attention = getattr(getattr(self.model, "config", None), "_attn_implementation", None)
        if attention not in ("eager", "sdpa"):
            raise ValueError(
                f"{DATA_PARALLEL}, which this model may need; start one process for each GPU, or "
                "use PackedCollator(unpack=True)"
            )
        return {n: v for n, v in inputs.items() if not n.startswith(("cu_seq_lens", "max_length_"))}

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


@dataclass
class _RowCollator:
    """Gives a table to a collator of rows, and packs to `packed` if there is one."""

    collator: Callable[[list[dict[str, Any]]], Any]
    packed: PackedCollator | None
    shares_rows: bool
    has_ulysses: bool

    def __call__(self, table: pa.Table) -> Any:
        if SEQ_LENGTHS not in table.column_names:
            return self.collator(table.to_pylist())
        if self.has_ulysses:
            raise ValueError(_NO_ULYSSES)
        if self.packed:
            return self.packed(table)
        if SEQ_SHARED in table.column_names:
            raise ValueError(
                "the packs come from share_prefix=True, which the data_collator cannot honour; "
                "leave it out, or pass PackedCollator.for_model(model)"
            )
        batch = self.collator(table.to_pylist())
        tokens = batch.get("input_ids") if hasattr(batch, "get") else None
        if tokens is not None and len(tokens) < sum(map(len, table[SEQ_LENGTHS].to_pylist())):
            if self.shares_rows:
                refuse_packs(PackedCollator())
            if POSITION_IDS not in batch:
                warnings.warn(
                    "the data_collator makes no position_ids for packs, so their sequences see "
                    "each other; leave it out, or pass a PackedCollator",
                    stacklevel=2,
                )
        return batch
