"""TRL's `SFTTrainer`, reading from splits. It needs the extra `trl`."""

import copy
from typing import Any

import pyarrow as pa
import torch
from datasets import Dataset
from trl import SFTConfig, SFTTrainer

from .._common.names import IGNORED, LABELS
from ..split import SplitIterator
from ._compat import private_attribute
from .trainer import SplitTraining

# Options of TRL's own preparation, which a split does not go through, and what does their job.
_PREPARATION = {
    "packing": "pack()",
    "eval_packing": "pack()",
    "padding_free": "PackedCollator(flatten=True)",
    "assistant_only_loss": "tokenize(), which scores only the assistant by default",
    "completion_only_loss": "tokenize(), which scores only the answer by default",
    "chat_template_path": "tokenize(chat_template=)",
}
_TOKEN_MEANS = ("entropy", "mean_token_accuracy")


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
        **options: Any,
    ) -> None:
        evals = eval_dataset.values() if isinstance(eval_dataset, dict) else [eval_dataset]
        given = [data for data in (train_dataset, *evals) if data is not None]
        datasets = train_dataset, eval_dataset
        if splits := sum(isinstance(data, SplitIterator) for data in given):
            if splits < len(given):
                raise TypeError("train_dataset and eval_dataset must all be splits, or none")
            args = _without_preparation(args, options.get("formatting_func"))
            # TRL takes only datasets of its own, and looks at the first row. To compute a
            # fingerprint, `datasets` would print bytecode, which Ray Train copies to its log.
            stand_in = Dataset(pa.table({"input_ids": [[0]], LABELS: [[0]]}), fingerprint="split")
            datasets = stand_in, None if eval_dataset is None else stand_in
        super().__init__(model, args, data_collator, *datasets, *others, **options)
        if splits:
            self.train_dataset, self.eval_dataset = None, eval_dataset
        self._take_splits(train_dataset, data_collator is not None, check_isolation)

    def _reject_skip_prepare_without_labels(self, datasets: dict[str, Any], *others: Any) -> None:
        own = {n: data for n, data in datasets.items() if not isinstance(data, SplitIterator)}
        super()._reject_skip_prepare_without_labels(own, *others)

    def prediction_step(self, model: Any, inputs: Any, *others: Any, **options: Any) -> Any:
        if self._evaluation and not self._evaluation.loader.rows:  # Or TRL's metrics count it.
            inputs = {**inputs, LABELS: torch.full_like(inputs[LABELS], IGNORED)}
        return super().prediction_step(model, inputs, *others, **options)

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
