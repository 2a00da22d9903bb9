"""Finds out, by running it, whether a model keeps the sequences of a pack apart."""

import copy
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import torch

from .._common.names import LABELS, SEQ_LENGTHS
from .._common.scalars import HOST_SCALARS
from .collator import PackedCollator

_OTHER, _PROBE = 7, 5  # The tokens of the sequence that changes, and of the one that is watched.
# Shares of the output's size. Rounding gives far less.
_MOVED = 1e-4
_MOVED_AMONG_EXPERTS = 0.05  # In low precision, where their batch sizes pick the kernels.
_UNLIKE_ALONE = 0.1

_ALWAYS_WORKS = "PackedCollator(unpack=True), which works with any model"


class NotIsolated(ValueError):
    """The check has run, and the model has failed it."""


def check_isolation(
    model: torch.nn.Module, collator: Callable[[pa.Table], Mapping[str, Any]] | None = None
) -> None:
    """Raise a `ValueError` unless `model` treats each sequence of a pack as if it were alone.

    It runs the model on two tiny packs, changes one sequence, and looks at the output of another.
    The model and the random state stay as they were. A sharded model needs the call on every rank.

    >>> class Cumulative(torch.nn.Embedding):
    ...     def forward(self, input_ids):
    ...         return super().forward(input_ids).cumsum(1)
    >>> check_isolation(Cumulative(50, 8), PackedCollator(unpack=True))
    >>> check_isolation(Cumulative(50, 8))  # doctest: +ELLIPSIS, +IGNORE_EXCEPTION_DETAIL
    Traceback (most recent call last):
    NotIsolated: Cumulative lets one sequence of a pack see another...

    Args:
        model: It gets the entries of the batch that its `forward` takes, and gives an output for
            each position.
        collator: The one that training uses. By default, `PackedCollator()`.
    """
    inner, collate = _unwrapped(model), _for_bare_packs(collator or PackedCollator())
    first, second, probe = _sequences(inner)

    def run(other: list[int]) -> torch.Tensor:
        """The probe's output in each of two packs, since one row alone is a special case."""
        packs = {"input_ids": [other + probe] * 2, SEQ_LENGTHS: [[_OTHER, _PROBE]] * 2}
        batch = collate(pa.table(packs | {LABELS: packs["input_ids"]}))
        found = batch["input_ids"].unfold(1, _PROBE, 1) == torch.tensor(probe)
        rows, starts = found.all(-1).nonzero().unbind(1)
        output = _output(model, inner, batch)
        if output.shape[:2] == batch["input_ids"].shape and output.dim() > 2:
            return output[rows[:, None], starts[:, None] + torch.arange(_PROBE)]
        if starts.any():
            raise NotIsolated(
                f"{type(inner).__name__} gives one output for a row, so the sequences of a pack "
                f"would share it. Use {_ALWAYS_WORKS}"
            )
        return output[rows]

    with _left_as_it_was(model):
        try:
            before, again, after = run(first), run(first), run(second)
        except NotIsolated:
            raise
        except ValueError as error:  # Transformers refuses packs for some layers that lack kernels.
            name = type(inner).__name__
            raise NotIsolated(f"{name} refuses packs ({error}). Use {_ALWAYS_WORKS}") from error
        tolerance = max(_tolerance(model), 4 * _change(before, again))
        if not (moved := _change(before, after)) <= tolerance:
            raise NotIsolated(
                f"{type(inner).__name__} lets one sequence of a pack see another: a change to the "
                f"first moved the second's output by {moved:.2%}. {_way_out(inner, collate)}"
            )
        if hasattr(inner, "config") and hasattr(inner, "main_input_name"):  # From Transformers.
            alone = _output(model, inner, {"input_ids": torch.tensor([probe])})
            if not (moved := _change(alone.expand_as(before), before)) <= _UNLIKE_ALONE:
                raise NotIsolated(
                    f"{type(inner).__name__} gives a sequence another output in a pack than alone, "
                    f"by {moved:.0%}: it may count positions in its own way. Use {_ALWAYS_WORKS}"
                )


def _unwrapped(model: Any) -> Any:
    """The model inside DDP, FSDP, DeepSpeed, `torch.compile` and PEFT."""
    for name in ("module", "_orig_mod"):
        if isinstance(inner := dict(model.named_children()).get(name), torch.nn.Module):
            return _unwrapped(inner)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def _for_bare_packs(collator: Any) -> Any:
    """The same layout, for packs that have only tokens and labels."""
    if isinstance(collator, PackedCollator):
        collator = copy.copy(collator)
        collator.column, collator.pad_to = "input_ids", None
        collator.mask_column = collator.padding_column = None
        collator.extra_columns = collator.sequence_columns = ()
    return collator


def _sequences(model: Any) -> tuple[list[int], list[int], list[int]]:
    """Two versions of one sequence, and the probe. None has a token with a special meaning."""
    config = getattr(model, "config", None)
    parts = [config, config.get_text_config()] if hasattr(config, "get_text_config") else []  # type: ignore[union-attr]
    special = [v for part in parts for k, v in vars(part).items() if "token_i" in k]
    tables = (m.num_embeddings for m in model.modules() if isinstance(m, torch.nn.Embedding))
    size = getattr(parts[-1], "vocab_size", None) if parts else None
    ids = [token for token in range(1, size or next(tables, 20))[:999] if token not in special]
    ids = ids[-2 * _OTHER - _PROBE :]
    probe, rest = ids[:1] + ids[1:_PROBE] * _PROBE, ids[1:] * 2 * _OTHER
    return rest[-_OTHER:], rest[-_OTHER - 1 : -1], probe[:_PROBE]


def _output(model: torch.nn.Module, inner: Any, batch: Mapping[str, Any]) -> torch.Tensor:
    parameters = inspect.signature(inner.forward).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    device = next(model.parameters(), torch.zeros(0)).device
    inputs = {
        name: value.to(device) if torch.is_tensor(value) and name not in HOST_SCALARS else value
        for name, value in batch.items()
        if (name in parameters or takes_all) and name != LABELS
    }
    if LABELS in parameters and parameters[LABELS].default is inspect.Parameter.empty:
        inputs[LABELS] = batch[LABELS].to(device)
    output = model(**inputs)
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    elif hasattr(output, "logits"):
        output = output.logits
    for value in output if isinstance(output, list | tuple) else [output]:
        if torch.is_tensor(value) and value.dim() > 1:
            return (value.full_tensor() if hasattr(value, "full_tensor") else value).float().cpu()
    raise TypeError(f"{type(inner).__name__} returns no logits or hidden states to compare")


def _change(before: torch.Tensor, after: torch.Tensor) -> float:
    """The difference, as a share of the size. Some logits are always infinite."""
    before, after = (values.nan_to_num(torch.nan, 0, 0) for values in (before, after))
    return float((after - before).norm() / before.norm().clamp(min=1e-30))


def _tolerance(model: torch.nn.Module) -> float:
    experts = (p for name, p in model.named_parameters() if "expert" in name)
    imprecise = any(p.dtype != torch.float32 or not p.is_cpu for p in experts)
    return _MOVED_AMONG_EXPERTS if imprecise else _MOVED


def _way_out(model: Any, collator: Any) -> str:
    def unset(option: str, default: Any) -> bool:
        return getattr(collator, option, default) == default

    names = " ".join({type(module).__name__ for module in model.modules()})
    if any(hasattr(module, "get_rope_index") for module in model.modules()) and unset(
        "mrope", None
    ):
        option = "PackedCollator(mrope=model.config)"
    elif any(layer in names for layer in ("Conv1d", "Mamba", "Delta")) and unset("seq_idx", False):
        option = "PackedCollator(seq_idx=True) if the model's fused kernels are installed"
    elif hasattr(model, "can_generate") and not model.can_generate() and unset("causal", True):
        option = "PackedCollator(causal=False) if it is an encoder"
    else:
        return f"Use {_ALWAYS_WORKS}"
    return f"Use {option}, or {_ALWAYS_WORKS}"


@contextmanager
def _left_as_it_was(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    try:
        with torch.random.fork_rng(gpus), torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training
