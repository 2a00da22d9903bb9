"""Gives a `Trainer` loaders over splits, and checks the model before its first step."""

import copy
import math
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import pyarrow as pa
import torch
from ray.data.collate_fn import ArrowBatchCollateFn
from torch.utils.data import DataLoader
from transformers import Trainer, TrainingArguments
from transformers.trainer_utils import seed_worker

from ..._common.scalars import HOST_SCALARS, is_packed, split_off_scalars
from ...split.consumer.iterator import SplitIterator
from ...split.consumer.reading import Batching
from .._compat import check_hooks
from ..checking.isolation import DATA_PARALLEL
from ..checking.running import CannotTell, Runner
from ..checking.verdict import Checked, marks_for
from ..collator import PackedCollator
from ..labels import UNKNOWN_LOSS, marks_of
from ..loader import SplitRows, accumulation, refuse_packs
from .collating import NO_ULYSSES, RowCollator
from .evaluation import SplitEvaluation
from .loaders import EvaluationLoader, PredictionLoader, ResumableTrainerLoader, TrainerLoader
from .resume import SplitResume

_HOOKS = (
    "_get_dataloader",
    "_get_num_items_in_batch",
    "_init_training_state",
    "_inner_training_loop",
    "_prepare_inputs",
    "_run_epoch",
    "_save_rng_state",
    "_track_num_input_tokens",
    "get_batch_samples",
    "set_initial_training_values",
)


def arguments_for(split: Any, args: Any) -> Any:
    """On a split with a `global_batch`, a copy of `args` whose optimizer steps have those rows."""
    if not (isinstance(split, SplitIterator) and split.options.global_batch):
        return args
    args = copy.copy(args or TrainingArguments())
    given = args.gradient_accumulation_steps
    needed = accumulation(split, args.train_batch_size)
    if given not in (1, needed):
        raise ValueError(
            f"gradient_accumulation_steps={given} contradicts global_batch="
            f"{split.options.global_batch}, from which it follows; leave it out"
        )
    args.gradient_accumulation_steps, args.average_tokens_across_devices = needed, True
    return args


class SplitTraining(SplitEvaluation, SplitResume):
    """What lets a `Trainer` read from splits.

    Put it first among a trainer's bases, and end that trainer's `__init__` by calling
    `_take_splits`.
    """

    def _take_splits(
        self, train_dataset: Any, own_collator: bool, check: bool, remix: bool
    ) -> None:
        """Set the training data after `Trainer.__init__`.

        That would ask a split for its length, which may cost a pass that a checkpoint can spare.
        """
        check_hooks(Trainer, *_HOOKS)
        self._may_run_model = check
        self._remix = remix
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
        self._split_loader = loader if isinstance(loader, TrainerLoader) else None
        if self._split_loader is not None and not isinstance(loader, ResumableTrainerLoader):
            # A second `train()` counts from 0 again, and these epochs cannot run twice.
            unread = torch.tensor([self._split_loader.split.next_epoch()])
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
        args, shards = self.args, split.options.layout.shards
        kind: type[TrainerLoader] = PredictionLoader if description == "test" else EvaluationLoader
        if is_training := bool(options.get("is_training")):
            kind = ResumableTrainerLoader if split.options.deterministic else TrainerLoader
        workers = args.dataloader_num_workers
        rows = batch_size * (shards if kind is PredictionLoader else 1)
        # Only a schedule by epochs is worth a pass that counts them.
        may_count = is_training and args.max_steps <= 0
        loader = kind(
            SplitRows(split, Batching(rows, args.dataloader_drop_last), may_count=may_count),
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
        # `auto_find_batch_size` may have lowered the batch size.
        if is_training and split.options.global_batch:
            args.gradient_accumulation_steps = accumulation(split, batch_size)
        if isinstance(loader, PredictionLoader):
            loader.shard = split.options.shard_of(args.process_index)
        return loader

    def _check_ranks(self, split: SplitIterator) -> None:
        if split.world_size() != self.args.world_size:
            raise ValueError(
                f"the data has {split.world_size()} splits, but the Trainer sees "
                f"{self.args.world_size} process(es), so it would not train one model on all "
                "rows; on CPUs, pass TrainingArguments(use_cpu=True)"
            )
        tensor = self.get_tp_size()
        context = self.get_cp_size()
        replicas = split.options.copies
        sizes = f"the Trainer has tensor parallel size {tensor} and context parallel size {context}"
        advice = f"split with replicas={tensor * context}"
        is_in_runs = all(split.options.shard_of(n) == n // replicas for n in range(split.options.n))
        if replicas % (tensor * context) or not is_in_runs:
            raise ValueError(
                f"{sizes}, whose ranks need the same batches, but the splits have "
                f"replicas={split.options.replicas}; {advice}"
            )
        if replicas > tensor * context:
            raise ValueError(
                f"the splits have replicas={replicas}, but {sizes}, so data parallel ranks would "
                f"repeat each other's rows; {advice}"
            )

    def _table_collator(self) -> Callable[[pa.Table], Any]:
        collator, shares_rows = self.data_collator, self.get_cp_size() > 1
        parallel = getattr(self.accelerator, "parallelism_config", None)
        has_ulysses = bool(parallel and parallel.sp_enabled and parallel.sp_backend == "deepspeed")
        if isinstance(collator, PackedCollator) and has_ulysses:
            raise ValueError(NO_ULYSSES)
        if isinstance(collator, ArrowBatchCollateFn):
            if shares_rows:
                refuse_packs(collator)
            if shares_rows and isinstance(collator, PackedCollator):
                return replace(
                    collator, pad_to_multiple_of=self._width(collator.pad_to_multiple_of)
                )
            return collator
        find_own = self._checked_collator if collator is self._stock_collator else None
        return RowCollator(collator, find_own, shares_rows, has_ulysses)

    def _width(self, multiple: int | None) -> int | None:
        """Context parallelism cuts each row into two slices for each rank."""
        return (
            math.lcm(multiple or 1, 2 * self.get_cp_size()) if self.get_cp_size() > 1 else multiple
        )

    @property
    def _runnable_model(self) -> Any:
        is_sharded = self.is_fsdp_enabled or self.is_deepspeed_enabled
        return self.model_wrapped if is_sharded else self.model

    @cached_property
    def _checked(self) -> Checked:
        """What packs are collated with. It is made late, since it needs the wrapped model."""
        multiple = getattr(self.args, "pad_to_multiple_of", None)  # TRL has this option.
        options: dict[str, Any] = {
            "pad_to_multiple_of": self._width(None if multiple == "auto" else multiple)
        }
        if self.get_cp_size() > 1 or self.args.n_gpu > 1:
            options["unpack"] = True
        given = None if self.data_collator is self._stock_collator else self._table_collator()
        model = self._runnable_model
        may_run = self._may_run_model and Runner(model).takes("input_ids")
        switch = "Pass check_isolation=False to the trainer to skip this check"
        return Checked(PackedCollator, model, given, may_run, switch, options)

    def _checked_collator(self) -> Any:
        if self._checked.is_due(steps=0):
            self._checked.check()
        return self._checked.collate

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        checked, loader = vars(self).get("_checked"), self._split_loader
        if checked and loader is not None and checked.is_due(self.state.global_step):
            checked.check()
            if isinstance(loader.collate_fn, RowCollator) and loader.collate_fn.own:
                loader.collate_fn.own = checked.collate  # Workers get it with the next epoch.
        return super().get_batch_samples(*arguments, **options)

    @cached_property
    def _marks_under_given_collator(self) -> frozenset[str]:
        try:
            return marks_for(Runner(self._runnable_model), self.data_collator, training=True)
        except CannotTell:
            return frozenset([UNKNOWN_LOSS])

    def _loss_marks(self, batch: Any) -> frozenset[str]:
        if not self._has_stock_loss:
            return frozenset()
        is_given = isinstance(self.data_collator, PackedCollator) and self._checked.may_run
        marks = self._marks_under_given_collator if is_given else marks_of(batch)
        if UNKNOWN_LOSS in marks and self._may_run_model and self.model_accepts_loss_kwargs:
            raise ValueError(
                "could not establish how the model's loss is weighted on a small batch of tokens; "
                "pass a compute_loss_func. If the model divides its summed loss by "
                "num_items_in_batch, pass check_isolation=False"
            )
        return marks

    # Steps

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        if not is_packed(inputs):
            return super()._prepare_inputs(inputs)
        self._checked_collator()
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
