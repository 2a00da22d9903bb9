"""The private names of torch and the training stacks that we use. One that has gone is an error."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from importlib.metadata import version
from operator import attrgetter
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


def gloo_group_beside(group: Any, name: str, rank: int, size: int, timeout: timedelta) -> Any:
    """Connects some ranks of `group`. `new_group` would need every rank of the job to call it."""
    dist = import_module("torch.distributed")
    store = private_attribute(dist.distributed_c10d, "_get_process_group_store", "torch")(group)
    own_store = dist.PrefixStore(f"ray_equal_split/{name}", store)
    return dist.ProcessGroupGloo(own_store, rank, size, timeout=timeout)


def timeout_of(group: Any, device: Any) -> timedelta:
    """How long the user lets a collective of this process group take."""
    backend = private_attribute(group, "_get_backend", "torch")(device)
    return private_attribute(backend.options, "_timeout", "torch")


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


def is_called_by(*functions: str) -> bool:
    """Whether the function that asks was called by one of these, each named as "module:name".

    It is the last resort for a framework that has no extension point. It compares the very
    function, so no name in the user's own code can change the answer.
    """
    caller = sys._getframe(2).f_code
    for function in functions:
        module, _, name = function.partition(":")
        try:
            if module in sys.modules and attrgetter(name)(sys.modules[module]).__code__ is caller:
                return True
        except AttributeError:
            raise _gone(module.partition(".")[0], function) from None
    return False


def accumulation_of_accelerate() -> int:
    """The batches that this process's `Accelerator` accumulates, or 1 if there is none."""
    if not (module := sys.modules.get("accelerate.state")):
        return 1
    check_hooks(module.GradientState, "_shared_state")
    return module.GradientState().num_steps if module.GradientState._shared_state else 1


@contextmanager
def followed_by_accelerate(loader: Any) -> Iterator[None]:
    """Accelerate ends a step where `loader.end_of_dataloader` is true, as with its own loaders."""
    state = sys.modules["accelerate.state"].GradientState()
    check_hooks(type(state), "_add_dataloader", "_remove_dataloader")
    state._add_dataloader(loader)
    try:
        yield
    finally:
        state._remove_dataloader(loader)


def accelerate_shares_rows() -> bool:
    """Whether this process has an `Accelerator` with context parallelism."""
    if not (module := sys.modules.get("accelerate.state")):
        return False
    check_hooks(module.AcceleratorState, "_shared_state")
    config = module.AcceleratorState._shared_state.get("parallelism_config")
    return bool(config and config.cp_enabled)


class FitLoop:
    """What our callback needs of Lightning's training loop.

    Attributes:
        loaders: All that it reads.
    """

    def __init__(self, loop: Any) -> None:
        check_hooks(type(loop), "_load_combined_loader_states")
        self._loop = loop
        self._combined = private_attribute(loop, "_combined_loader", "lightning")
        self._fetcher = private_attribute(loop, "_data_fetcher", "lightning")
        self.loaders: list[Any] = self._combined.flattened

    @property
    def holds_next_batch(self) -> bool:
        """If Lightning knows no length, it fetches a batch ahead to find an epoch's end."""
        return bool(getattr(self._fetcher, "batches", None))

    @property
    def has_unloaded_states(self) -> bool:
        unloaded = private_attribute(self._loop, "_combined_loader_states_to_load", "lightning")
        return self._loop.restarting and bool(unloaded)

    def load_states(self) -> None:
        """Has Lightning load its loaders' states now, if it has not yet."""
        self._loop._load_combined_loader_states()

    @property
    def batches_done(self) -> int:
        """Of the epoch that begins, if Lightning resumes within it."""
        batches, epochs = self._loop.epoch_loop.batch_progress, self._loop.epoch_progress.current
        is_within = self._loop.restarting and not batches.is_last_batch
        return batches.current.processed if is_within and epochs.processed < epochs.started else 0

    def set_length(self, batches: int) -> None:
        """Lightning asks for a loader's length once, and ends every epoch by that count."""
        loop, trainer = self._loop, self._loop.trainer
        limit = trainer.limit_train_batches
        batches = min(batches, limit) if isinstance(limit, int) else int(batches * limit)
        if not batches or len(self.loaders) > 1:  # Several share one length.
            return
        loop.max_batches = self._combined.limits[0] = self._fetcher.length = batches
        if isinstance(trainer.val_check_interval, float) and trainer.val_check_batch:
            trainer.val_check_batch = max(1, int(batches * trainer.val_check_interval))


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    """Give attributes other values for a while. They must exist."""
    before = {name: getattr(owner, name) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        vars(owner).update(before)
