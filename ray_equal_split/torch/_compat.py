"""The private names of torch and the training stacks that we use. One that has gone is an error."""

import inspect
import sys
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib import import_module
from importlib.metadata import version
from itertools import compress, islice
from typing import Any


def _gone(package: str, name: str) -> RuntimeError:
    return RuntimeError(
        f"ray_equal_split does not fit the internals of {package} {version(package)}, which lacks "
        f"{name}; install an older {package}, or a newer ray_equal_split"
    )


def pytree(name: str) -> Callable[..., Any]:
    """One of torch's functions on the leaves of nested dicts, lists and tuples."""
    try:
        return getattr(import_module("torch.utils._pytree"), name)
    except (ImportError, AttributeError) as error:
        raise _gone("torch", f"torch.utils._pytree.{name}") from error


def check_hooks(base: type, *names: str) -> None:
    """A method that overrides one which `base` no longer has would silently never be called."""
    for name in names:
        if not hasattr(base, name):
            raise _gone(base.__module__.partition(".")[0], f"{base.__name__}.{name}")


def private_attribute(owner: Any, name: str, package: str) -> Any:
    """An attribute that `package` gives its objects, under a name that it is free to change."""
    if not hasattr(owner, name):
        raise _gone(package, f"{type(owner).__name__}.{name}")
    return getattr(owner, name)


def check_accelerate_leaves_loaders() -> None:
    """If Accelerate stopped reading this mark, it would shard our loaders a second time."""
    if accelerator := getattr(sys.modules.get("accelerate.accelerator"), "Accelerator", None):
        code = inspect.unwrap(accelerator.prepare_data_loader).__code__
        if "_is_accelerate_prepared" not in (*code.co_consts, *code.co_names):
            raise _gone("accelerate", "the mark _is_accelerate_prepared on loaders")


def accelerate_shares_rows() -> bool:
    """Whether this process has an `Accelerator` with context parallelism."""
    if not (module := sys.modules.get("accelerate.state")):
        return False
    check_hooks(module.AcceleratorState, "_shared_state")
    config = module.AcceleratorState._shared_state.get("parallelism_config")
    return bool(config and config.cp_enabled)


class FitLoop:
    """What a loader needs of Lightning's training loop, at the start of an epoch.

    Attributes:
        load_states: Has Lightning load its loaders' states now, if it has not yet.
        has_unloaded_states: Whether there are such states.
        batches_done: Of the epoch, if Lightning resumes within it.
    """

    def __init__(self, loop: Any) -> None:
        check_hooks(type(loop), "_load_combined_loader_states")
        self._loop = loop
        self.load_states: Callable[[], None] = loop._load_combined_loader_states
        unloaded = private_attribute(loop, "_combined_loader_states_to_load", "lightning")
        self.has_unloaded_states = loop.restarting and bool(unloaded)
        progress = loop.epoch_loop.batch_progress
        is_within = loop.restarting and not progress.is_last_batch
        is_ended = loop.epoch_progress.current.processed >= loop.epoch_progress.current.started
        self.batches_done: int = progress.current.processed if is_within and not is_ended else 0

    def set_length(self, batches: int) -> None:
        """Lightning asks for a loader's length once, and ends every epoch by that count."""
        loop, trainer = self._loop, self._loop.trainer
        limit = trainer.limit_train_batches
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        loaders = private_attribute(loop, "_combined_loader", "lightning")
        if not batches or len(loaders.flattened) > 1:  # Several share one length.
            return
        loop.max_batches = loaders.limits[0] = batches
        private_attribute(loop, "_data_fetcher", "lightning").length = batches
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch:
            trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))


def is_called_by(modules: tuple[str, ...]) -> bool:
    """Whether the caller of the function that asks lies in one of these modules or packages."""
    return sys._getframe(2).f_globals.get("__name__", "").startswith(modules)


def calling_fit_loop() -> FitLoop | None:
    """The loop that is calling a sampler. Lightning gives a loader no other way to reach it."""
    callers = [frame for frame, _ in islice(traceback.walk_stack(sys._getframe(2)), 5)]
    packages = [frame.f_globals.get("__name__", "") for frame in callers]
    in_trainer = [name.startswith(("lightning.pytorch", "pytorch_lightning")) for name in packages]
    for frame in compress(callers, in_trainer):
        loop: Any = frame.f_locals.get("self")
        if fit_loop := getattr(getattr(loop, "trainer", None), "fit_loop", None):
            return FitLoop(loop) if loop is fit_loop else None
    if packages[0].startswith(("lightning", "pytorch_lightning")) and any(in_trainer):
        raise _gone(packages[0].partition(".")[0], "a loop with trainer.fit_loop behind set_epoch")
    return None


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give attributes other values for a while. They must exist."""
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
