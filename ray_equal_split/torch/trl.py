"""TRL's `SFTTrainer`, reading from splits. It needs the extra `trl`."""

import copy
from typing import Any

import pyarrow as pa
import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from .._common.names import ATTENTION_MASK, IGNORED, LABELS
from .._common.scalars import is_packed
from ..split.consumer.iterator import SplitIterator
from ._compat import private_attribute
from .labels import OWN_TERM
from .trainer.base import SplitTraining, arguments_for

# Options of TRL's own preparation, which a split does not go through, and what does their job.
_PREPARATION = {
    "packing": "pack()",
    "eval_packing": "pack()",
    "padding_free": "PackedCollator(flatten=True)",
    "assistant_only_loss": "tokenize(), which trains only on the assistant by default",
    "completion_only_loss": "tokenize(), which trains only on the answer by default",
    "chat_template_path": "tokenize(chat_template=)",
}
_TOKEN_MEANS = ("entropy", "mean_token_accuracy")


class _MaskHidden(dict[str, Any]):
    """A batch that does not own up to its mask, which is no list of its tokens."""

    def __contains__(self, name: object) -> bool:
        return name != ATTENTION_MASK and super().__contains__(name)


class SplitSFTTrainer(SplitTraining, SFTTrainer):
    """An `SFTTrainer` that takes splits of tokens or of packs, as `SplitTrainer` does.

    The splits are used as they are: `tokenize` and `pack` stand in for TRL's preparation. All
    other arguments, such as `peft_config`, are TRL's.
    """

    def __init__(
        self,
        model: Any,
        args: Any = None,
        data_collator: Any = None,
        train_dataset: Any = None,
        eval_dataset: Any = None,
        *others: Any,
        check_isolation: bool = True,
        remix: bool = False,
        **options: Any,
    ) -> None:
        evals = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        given = [data for data in (train_dataset, *evals) if data is not None]
        datasets = train_dataset, eval_dataset
        if splits := sum(isinstance(data, SplitIterator) for data in given):
            if splits < len(given):
                raise TypeError("train_dataset and eval_dataset must all be splits, or none")
            args = _without_preparation(args, options.get("formatting_func"))
            args = arguments_for(train_dataset, args)
            # TRL takes only datasets of its own, and looks at the first row. To compute a
            # fingerprint, `datasets` would print bytecode, which Ray Train copies to its log.
            stand_in = Dataset(pa.table({"input_ids": [[0]], LABELS: [[0]]}), fingerprint="split")
            datasets = stand_in, None if eval_dataset is None else stand_in
        super().__init__(model, args, data_collator, *datasets, *others, **options)
        if splits:
            self.train_dataset, self.eval_dataset = None, eval_dataset
        self._take_splits(train_dataset, data_collator is not None, check_isolation, remix)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *others: Any) -> None:
        own = {n: data for n, data in datasets.items() if not isinstance(data, SplitIterator)}
        super()._reject_skip_prepare_without_labels(own, *others)

    def _loss_marks(self, batch: Any) -> frozenset[str]:
        """TRL computes the loss itself, and adds a router's term whatever the config says."""
        has_router = self.compute_loss_func is None and getattr(self, "aux_loss_enabled", False)
        return frozenset([OWN_TERM] * has_router)

    def prediction_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        if self._evaluation and not self._evaluation.loader.real.rows:  # Or TRL's metrics count it.
            inputs = {**inputs, LABELS: torch.full_like(inputs[LABELS], IGNORED)}
        return super().prediction_step(model, inputs, *others, **options)

    def compute_loss(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        """TRL counts the tokens of a batch by its mask, or else counts its padding too."""
        before = private_attribute(self, "_total_train_tokens", "trl")
        result = super().compute_loss(
            model, _MaskHidden(inputs) if is_packed(inputs) else inputs, *others, **options
        )
        if self.model.training and self._real and self._split_loader is not None:  # type: ignore[union-attr]
            own = torch.tensor(
                [-1 if self._real.tokens is None else self._real.tokens], device=self.args.device
            )
            if (counts := self.accelerator.gather(own)).min() >= 0:
                self._total_train_tokens = (
                    before + int(counts.sum()) // self._split_loader.split.options.copies
                )
                self._metrics["train"]["num_tokens"] = [self._total_train_tokens]
        return result

    def _weigh_own_metrics(self, weights: torch.Tensor) -> None:
        means = private_attribute(self, "_metrics", "trl")["eval"]
        for name in _TOKEN_MEANS:
            if steps := means[name][len(means[name]) - len(weights) :]:
                means[name] = [float(weights @ weights.new_tensor(steps) / weights.sum())]
            else:
                del means[name]


def _without_preparation(args: Any, formatting_func: Any) -> SFTConfig:
    if formatting_func:
        raise ValueError("formatting_func is not applied to splits; use read_corpus(transform=)")
    if not isinstance(args, SFTConfig):
        args = SFTConfig(**args.to_dict() | {"hub_token": args.hub_token}) if args else SFTConfig()
    for name, instead in _PREPARATION.items():
        if getattr(args, name):
            raise ValueError(f"SFTConfig's {name} is not applied to splits; use {instead}")
    args = copy.copy(args)
    args.dataset_kwargs = (args.dataset_kwargs or {}) | {"skip_prepare_dataset": True}
    return args
