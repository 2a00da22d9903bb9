"""Keeps a split's state in a Trainer's checkpoints, and gives each epoch its own length."""

import json
import math
from pathlib import Path
from typing import Any

import transformers.trainer
from torch.utils.data import DataLoader
from transformers import Trainer, TrainerState
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import has_length

from ..._common.runs import ceil_div
from ...split.errors import StateError
from .._compat import replaced
from ..loader import ResumableSplitLoader, SplitRows
from .loaders import TrainerLoader

STATE_FILE = "split_state.json"


class SplitResume(Trainer):
    """Saves and loads the split's state with a checkpoint.

    The split then skips what was trained on, so the Trainer's own skipping is switched off.
    """

    _split_loader: TrainerLoader | None = None
    _lengths: list[int] | None = None  # The batches of each epoch, if they were counted.
    _checkpoint: str | None = None
    _remix = False
    _saved_epoch: int | None = None
    _fresh_state: dict[str, Any] | None = None  # The split's, before a checkpoint's was loaded.
    _before_step: tuple[int, dict[str, Any]] | None = None  # A step, and the state it began at.

    def get_batch_samples(self, *arguments: Any, **options: Any) -> Any:
        """A checkpoint may come after a step has fetched its rows, and before it has trained."""
        loader, step = self._split_loader, self.state.global_step
        if not (isinstance(loader, ResumableSplitLoader) and self.args.should_save):
            return super().get_batch_samples(*arguments, **options)
        state = loader.state_dict()
        batches, count = super().get_batch_samples(*arguments, **options)
        self._before_step = (step, state) if batches else None
        return batches, count

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> DataLoader[Any]:
        if self._split_loader is None:
            return super().get_resumed_dataloader(dataloader, num_batches)
        return dataloader

    def _save_rng_state(self, output_dir: str) -> None:
        super()._save_rng_state(output_dir)
        if isinstance(self._split_loader, ResumableSplitLoader) and self.args.should_save:
            step, state = self._before_step or (None, None)
            is_untrained = step == self.state.global_step
            saved = {
                "global_batch_size": self.get_total_train_batch_size(self.args),
                "split": state if is_untrained else self._split_loader.state_dict(),
            }
            Path(output_dir, STATE_FILE).write_text(json.dumps(saved))

    def _inner_training_loop(self, batch_size: int | None = None, *others: Any, **how: Any) -> Any:
        self._before_step = None
        self._checkpoint = how.get("resume_from_checkpoint")
        older: dict[str, Any] = {}  # Before the hook was added, the Trainer called this function.
        if isinstance(self.train_dataset, SplitRows) and not hasattr(
            Trainer, "get_resumed_dataloader"
        ):
            older["skip_first_batches"] = self.get_resumed_dataloader
        with replaced(transformers.trainer, **older):
            return super()._inner_training_loop(batch_size, *others, **how)

    def set_initial_training_values(self, args: Any, dataloader: Any) -> Any:
        """The state is loaded before the loader is asked for its length, which it may hold."""
        loader, self._saved_epoch = self._split_loader, None
        path = self._checkpoint and Path(self._checkpoint, STATE_FILE)
        if loader is not None and path and path.exists() and not args.ignore_data_skip:
            saved = json.loads(path.read_text())
            size = self.get_total_train_batch_size(args)
            is_fixed = loader.split.options.global_batch
            if saved["global_batch_size"] != size and not is_fixed:  # Or the split compares it.
                raise StateError(
                    f"the checkpoint has a global batch of {saved['global_batch_size']} rows and "
                    f"this job has {size}, but the Trainer finds its place by counting steps; "
                    "change gradient_accumulation_steps or per_device_train_batch_size to match"
                )
            if not (self._fresh_state or loader.split.next_epoch()):
                loader.set_epoch(0)  # After a look, the state would lie behind that batch.
                self._fresh_state = loader.state_dict()
            try:
                loader.load_state_dict(saved["split"], remix=self._remix)
            except StateError as error:
                raise StateError(str(error).replace("load_state_dict()", "the trainer")) from None
            self._saved_epoch = saved["split"]["epoch"]
        elif loader is not None and self._fresh_state:  # Or it would go on from that checkpoint.
            loader.load_state_dict(self._fresh_state)
        values = super().set_initial_training_values(args, dataloader)
        self._lengths = None
        if loader is None or loader.split.options.epoch_rows != "count" or args.max_steps > 0:
            return values
        self._lengths = loader.lengths(epochs := math.ceil(args.num_train_epochs))
        *whole, last = steps = list(map(self._steps_of, self._lengths or [0]))
        total = sum(whole) + math.ceil(last * (args.num_train_epochs - epochs + 1))
        if self._checkpoint and self._saved_epoch is not None:  # A remix changes what is left.
            taken = TrainerState.load_from_json(
                f"{self._checkpoint}/{TRAINER_STATE_NAME}"
            ).global_step
            epoch, done = self._place_in(self._lengths)
            total += taken - sum(steps[:epoch]) - done
        return *values[:-1], total

    def _steps_of(self, batches: int) -> int:
        return ceil_div(batches, self.args.gradient_accumulation_steps)

    def _run_epoch(self, *arguments: Any, **options: Any) -> Any:
        if self._lengths:
            batches = self._lengths[options["epoch"]]
            options |= {
                "steps_in_epoch": batches,
                "num_update_steps_per_epoch": self._steps_of(batches),
            }
        return super()._run_epoch(*arguments, **options)

    def _place_in(self, lengths: list[int]) -> tuple[int, int]:
        """The epoch to go on with, and its steps so far. A loaded state says what is left of it."""
        assert self._split_loader is not None
        epoch, done, rows = 0, self.state.global_step, self._split_loader.dataset
        steps = list(map(self._steps_of, lengths))
        if self._saved_epoch is not None and (epoch := self._saved_epoch) < len(steps):
            done = steps[epoch] - self._steps_of(rows.batches_of(rows.split.next_rows() or 0))
        while epoch < len(steps) and done >= steps[epoch] > 0:
            epoch, done = epoch + 1, done - steps[epoch]
        return epoch, done

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        """The epoch to begin with, and how many of its batches are done."""
        epoch, batches = super()._init_training_state(*arguments, **options)
        if self._lengths:
            epoch, steps = self._place_in(self._lengths)
            batches = (
                steps * self.args.gradient_accumulation_steps * (not self.args.ignore_data_skip)
            )
        if self._split_loader is not None and self._saved_epoch is None and batches:
            raise StateError(
                f"{self._checkpoint} was saved mid-epoch and has no {STATE_FILE}, which needs "
                "deterministic=True; pass ignore_data_skip=True to read that epoch again"
            )
        # Without a length, the Trainer takes all of training for one epoch.
        if self._saved_epoch is not None and not has_length(self._split_loader):
            return self._saved_epoch, batches
        return epoch, batches
