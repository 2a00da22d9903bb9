"""Equal splits for Ray Train."""

from typing import Any, Literal

from ray.data import DataIterator, Dataset, ExecutionOptions
from ray.train import DataConfig

from . import _ray
from ._common.checks import whole_number
from .split.consumer.start import start_splits
from .split.options import SplitOptions


class EqualSplitConfig(DataConfig):
    """A `DataConfig` under which `ray.train.get_dataset_shard` returns a `SplitIterator`.

    The first three arguments are Ray's. `options` are those of `streaming_split`, and
    `per_dataset` overrides them by dataset name.

    >>> config = EqualSplitConfig(global_batch=256, per_dataset={"val": {"global_batch": 64}})
    """

    def __init__(
        self,
        datasets_to_split: Literal["all"] | list[str] = "all",
        execution_options: ExecutionOptions | dict[str, ExecutionOptions] | None = None,
        enable_shard_locality: bool = True,
        *,
        per_dataset: dict[str, dict[str, Any]] | None = None,
        **options: Any,
    ) -> None:
        super().__init__(datasets_to_split, execution_options, enable_shard_locality)
        if options.pop("dataset_checkpoint_configs", None):
            raise ValueError(
                "dataset_checkpoint_configs works only with Ray's own splitter; pass "
                "deterministic=True and use the shard's state_dict() and load_state_dict()"
            )
        self._split = None if datasets_to_split == "all" else list(datasets_to_split)
        self._local = enable_shard_locality
        self._options = options
        self._per_dataset = {name: options | own for name, own in (per_dataset or {}).items()}
        for chosen in (options, *self._per_dataset.values()):
            SplitOptions.check_without_n(chosen)
        self._check_names(self._split)

    @classmethod
    def for_training(
        cls, batch_size: int, grad_accum: int = 1, **options: Any
    ) -> "EqualSplitConfig":
        """A config that deals whole blocks, for a job with a fixed batch size on each rank.

        Prefer `global_batch`, under which a run does not depend on the number of ranks. With this
        config, each rank gets a whole number of optimizer steps and knows how many. No row is left
        out, padding rows stay out of the loss, and a checkpoint can resume mid-epoch.

        >>> config = EqualSplitConfig.for_training(batch_size=2, grad_accum=4)

        Args:
            batch_size: The rows in one rank's batch.
            grad_accum: The batches in an optimizer step.
            **options: As for `EqualSplitConfig`. They override this method's choices. Pass a number
                as `epoch_rows` if the Dataset is too large to be counted by an extra pass.
        """
        step = whole_number("batch_size", batch_size) * whole_number("grad_accum", grad_accum)

        def chosen(given: dict[str, Any]) -> dict[str, Any]:
            return {
                "epoch_rows": None if given.get("rows_per_split") else "count",
                "multiple_of": step,
                "remainder": "pad",
                "padding_column": None if given.get("remainder") == "drop" else "repeat",
                "deterministic": True,
            } | given

        shared = {name: options[name] for name in options.keys() & SplitOptions.__annotations__}
        per_dataset = {
            n: chosen(shared | own) for n, own in (options.get("per_dataset") or {}).items()
        }
        return cls(**chosen(options | {"per_dataset": per_dataset}))

    def _check_names(self, names: list[str] | None) -> None:
        if names is not None and (unknown := sorted(set(self._per_dataset) - set(names))):
            raise ValueError(f"per_dataset names {unknown}, but the datasets to split are {names}")

    def configure(
        self,
        datasets: dict[str, Dataset],
        world_size: int,
        worker_handles: list[Any] | None,
        worker_node_ids: list[str] | None,
        **kwargs: Any,
    ) -> list[dict[str, DataIterator]]:
        self._check_names(_ray.trainer_datasets())
        copies = {name: _ray.private_copy(ds) for name, ds in datasets.items()}
        workers = _ray.configure_unsplit(
            self,
            DataConfig.configure,
            copies,
            world_size,
            worker_handles,
            worker_node_ids,
            **kwargs,
        )
        for name in datasets:
            if self._split is None or name in self._split:
                options = SplitOptions(
                    world_size,
                    locality_hints=worker_node_ids if self._local else None,
                    **self._per_dataset.get(name, self._options),
                )
                ds = _ray.dataset_of(workers[0][name])
                is_read_first = name == "train" or len(datasets) == 1
                coordinator, splits = start_splits(ds, options, is_read_first)
                _ray.end_with_workers(coordinator)
                for worker, split in zip(workers, splits, strict=True):
                    worker[name] = split
        return workers
