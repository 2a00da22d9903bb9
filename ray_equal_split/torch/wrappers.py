"""What we need to know of DDP, FSDP, DeepSpeed, PEFT and `torch.compile` around a model."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel

from .ranks import CPU


def device_of(model: torch.nn.Module) -> torch.device:
    return next((weights.device for weights in model.parameters()), CPU)


def is_a(value: Any, module: str, *classes: str) -> bool:
    """`isinstance`, for classes of a module that is not worth importing just to ask."""
    found = (getattr(sys.modules.get(module), name, None) for name in classes)
    return isinstance(value, tuple(filter(None, found)))


def is_engine(model: Any) -> bool:
    return is_a(model, "deepspeed", "DeepSpeedEngine")


def is_fsdp2(module: Any) -> bool:
    packages = "torch.distributed.fsdp", "torch.distributed._composable.fsdp"
    return any(is_a(module, package, "FSDPModule") for package in packages)


def unwrapped(model: Any) -> Any:
    """The model inside DDP, FSDP, DeepSpeed, `torch.compile` and PEFT."""
    for name in ("module", "_orig_mod", "_fsdp_wrapped_module"):
        if isinstance(inner := dict(model.named_children()).get(name), torch.nn.Module):
            return unwrapped(inner)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def sharding_groups(model: Any) -> list[Any]:
    """The process groups over which its weights are spread, so that a forward pass needs them."""
    if is_engine(model):
        return [model.data_parallel_group] * model.zero_optimization_partition_weights()
    if is_a(model, "torch.distributed.fsdp", "FullyShardedDataParallel"):
        return [model.process_group]
    meshes = (each.device_mesh for each in model.parameters() if hasattr(each, "device_mesh"))
    return next((mesh.get_all_groups() for mesh in meshes), [])


def has_collectives(model: torch.nn.Module) -> bool:
    """Whether its forward or backward pass talks to other ranks."""
    model = getattr(model, "_orig_mod", model)
    is_replicated = isinstance(model, DistributedDataParallel) or is_engine(model)
    return is_replicated or bool(sharding_groups(model))


def accumulating(model: torch.nn.Module, is_last: bool) -> AbstractContextManager[Any]:
    """The context for the forward and backward pass of one of a step's batches."""
    model = getattr(model, "_orig_mod", model)
    if is_engine(model):
        return _on_engine(model, is_last)
    # With a static graph, DDP fails under `no_sync`. Averaging after each batch is right too.
    if isinstance(model, DistributedDataParallel) and not (is_last or model.static_graph):
        return model.no_sync()
    return nullcontext()


@contextmanager
def _on_engine(engine: Any, is_last: bool) -> Iterator[None]:
    """DeepSpeed counts batches to find a step's end, and divides each loss by their number.

    Our steps vary in their number of batches, and their losses are weighted already. So the engine
    is told where a step ends, and for the time of a batch it believes that it accumulates one.
    """
    if getattr(engine, "managed_gradient_accumulation", lambda: True)():
        engine.set_gradient_accumulation_boundary(is_last)
    configured = engine.train_batch_size()
    engine.set_train_batch_size(configured // engine.gradient_accumulation_steps())
    try:
        yield
    finally:
        engine.set_train_batch_size(configured)
