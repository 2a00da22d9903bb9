"""Runs a model on small batches, and leaves it as it was, also when it raises."""

import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .._compat import check_hooks
from ..ranks import CPU, device_for
from ..tensors import moved
from ..wrappers import device_of, is_a, is_engine, is_fsdp2, sharding_groups, unwrapped

T = TypeVar("T")

_MOST_RESTORED = 2**20  # Elements of a buffer. Larger ones are weights, which no forward changes.
_KNOWN: "weakref.WeakKeyDictionary[torch.nn.Module, dict[Hashable, Any]]"
_KNOWN = weakref.WeakKeyDictionary()


class CannotTell(ValueError):
    """The check could not run, or could not have seen what it looks for."""


class Runner:
    """Calls a model with the entries of a batch that its `forward` takes.

    DDP and `torch.compile` are left out. They change no result, and a call would change their
    state. Every other wrapper is part of the model that is checked.

    Attributes:
        inner: The model without any wrapper, whose config and signature say what it takes.
    """

    def __init__(self, model: torch.nn.Module) -> None:
        while isinstance(model, DistributedDataParallel) or "_orig_mod" in model._modules:
            (model,) = model.children()
        self.model, self.inner = model, unwrapped(model)
        self.name = type(self.inner).__name__
        self.parameters = inspect.signature(self.inner.forward).parameters

    def takes(self, name: str) -> bool:
        kinds = (parameter.kind for parameter in self.parameters.values())
        return name in self.parameters or inspect.Parameter.VAR_KEYWORD in kinds

    def requires(self, name: str) -> bool:
        return name in self.parameters and self.parameters[name].default is inspect.Parameter.empty

    def __call__(self, batch: Mapping[str, Any]) -> Any:
        """The model's output. Each call has the same dropout."""
        if any(weights.is_meta for weights in self.model.parameters()):
            raise CannotTell(f"{self.name} is on the meta device, so it cannot be run yet")
        inputs = moved(dict(batch), device_of(self.model))
        on_gpus = (torch.cuda.default_generators[index] for index in _gpus_of(self.model))
        for generator in (torch.default_generator, *on_gpus):
            generator.manual_seed(0)
        try:
            return self.model(**{name: inputs[name] for name in inputs if self.takes(name)})
        except Exception as error:
            _recover(self.model)
            raise CannotTell(f"{self.name} raised {error!r:.300} on a small batch") from error

    def largest(self, value: float) -> float:
        """Over the ranks that share its weights. They must all make the same calls of it."""
        for group in sharding_groups(self.model):
            found = torch.tensor(value, device=device_for(group, CPU, device_of(self.model)))
            dist.all_reduce(found, dist.ReduceOp.MAX, group)
            value = float(found)
        return value

    def once(self, question: Hashable, find: Callable[[], T]) -> T:
        """The answer, which is kept until the model is patched, moved or configured otherwise."""
        parts = [(type(m).forward, id(vars(m).get("forward"))) for m in self.model.modules()]
        weights = {(each.dtype, each.device) for each in self.model.parameters()}
        config = getattr(self.inner, "config", None)
        settings = repr(config), getattr(config, "_attn_implementation", None)
        key = question, hash(tuple(parts)), frozenset(weights), repr(settings)
        known = _KNOWN.setdefault(self.model, {})
        if key not in known:
            known[key] = find()
        return known[key]

    @contextmanager
    def in_mode(self, training: bool) -> Iterator[None]:
        """Like `left_as_it_was`. Small batches must not make a compiled model compile again."""
        with left_as_it_was(self.model, training), ExitStack() as stack:
            if hasattr(torch.compiler, "set_stance"):
                stack.enter_context(torch.compiler.set_stance("force_eager"))
            yield

    @contextmanager
    def with_no_zero_weights(self) -> Iterator[None]:
        """A layer that starts at zero hides its leak until it is trained, so give it noise."""
        keeps_copies = is_engine(self.model) or any(
            is_a(part, "torch.distributed.fsdp", "FullyShardedDataParallel")
            for part in self.model.modules()
        )
        trained = (each.data for each in self.model.parameters() if each.requires_grad)
        local = (each.to_local() if hasattr(each, "to_local") else each for each in trained)
        zeros = [] if keeps_copies else [x for x in local if not (x.is_meta or x.any())]
        try:
            for weights in zeros:
                weights.normal_(0, 0.1, generator=torch.Generator(weights.device).manual_seed(0))
            yield
        finally:
            for weights in zeros:
                weights.zero_()


@contextmanager
def left_as_it_was(model: torch.nn.Module, training: bool = False) -> Iterator[None]:
    """Without gradients and in this mode. Modes, buffers and the random state are then put back."""
    modes = {module: module.training for module in model.modules()}
    small = (each for each in model.buffers() if training and each.numel() <= _MOST_RESTORED)
    buffers = [(each, each.clone()) for each in small]
    with torch.random.fork_rng(_gpus_of(model)), torch.no_grad():
        try:
            if not (training and model.training):  # The user may keep some parts in evaluation.
                model.train(training)
            yield
        finally:
            for buffer, saved in buffers:
                buffer.data.copy_(saved)
            for module, mode in modes.items():
                module.training = mode
                # FSDP2 leaves the root's weights gathered until a backward pass, and an optimizer
                # that was made of those would train nothing.
                if is_fsdp2(module):
                    module.reshard()  # type: ignore[operator]


def _recover(model: Any) -> None:
    """A forward pass that has raised leaves a sharded model in the middle of that pass."""
    if is_fsdp2(model):
        check_hooks(type(model), "reset_iter_state")
        model.reset_iter_state()
    elif is_engine(model):
        model.empty_partition_cache()
    else:
        for child in model.children():
            _recover(child)


def _gpus_of(model: torch.nn.Module) -> set[int]:
    return {weights.device.index for weights in model.parameters() if weights.is_cuda}
