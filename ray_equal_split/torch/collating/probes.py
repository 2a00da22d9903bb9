"""Finds out, by running a model on tiny packs, how it treats their sequences and its loss."""

import inspect
import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
import torch

from ..._common.names import ATTENTION_MASK, IGNORED, LABELS, POSITION_IDS, SEQ_LENGTHS, SEQ_SHARED
from ..._common.scalars import HOST_SCALARS
from ..labels import AVERAGES, OWN_TERM
from .choice import follows_columns, reaches_of, unwrapped

logger = logging.getLogger("ray_equal_split")

_OTHER, _PROBE = 7, 5  # The tokens of the sequence that changes, and of the one that is watched.
# Shares of the output's size. Rounding gives far less.
_MOVED = 1e-4
_MOVED_AMONG_EXPERTS = 0.05  # In low precision, where their batch sizes pick the kernels.
_UNLIKE_ALONE = 0.1
_MOST_TOKENS = 8192  # Of a window that a mask is checked against.

DATA_PARALLEL = "nn.DataParallel cuts every tensor of a batch in pieces, also the bounds of packs"
_ALWAYS_WORKS = "PackedCollator(unpack=True), which works with any model"
_WAYS_OUT = f"Use PackedCollator.for_model(model), or {_ALWAYS_WORKS}"


class NotIsolated(ValueError):
    """The check has run, and the model has failed it."""


def check_apart(model: torch.nn.Module, collate: Any) -> None:
    """Raise `NotIsolated` unless each sequence of a pack gets the output that it has alone."""
    inner = unwrapped(model)
    first, second, probe = _sequences(inner)
    name = type(inner).__name__
    sample = collate(_packs([probe]))
    if isinstance(model, torch.nn.DataParallel) and "cu_seq_lens_q" in sample:
        raise NotIsolated(f"{DATA_PARALLEL}. Use DistributedDataParallel, or {_ALWAYS_WORKS}")
    if follows_columns(getattr(inner, "config", None)) and POSITION_IDS in sample:
        raise NotIsolated(f"{name} attends by a token's column in its row. Use {_ALWAYS_WORKS}")

    def run(other: list[int]) -> torch.Tensor:
        """The probe's output in each of two packs, since one row alone is a special case."""
        batch = collate(pa.concat_tables([_packs([other, probe])] * 2))
        found = batch["input_ids"].unfold(1, _PROBE, 1) == torch.tensor(probe)
        rows, starts = found.all(-1).nonzero().unbind(1)
        output = _output(model, inner, batch)
        if output.shape[:2] == batch["input_ids"].shape and output.dim() > 2:
            return output[rows[:, None], starts[:, None] + torch.arange(_PROBE)]
        if starts.any():
            raise NotIsolated(
                f"{name} gives one output for a row, so the sequences of a pack would share it. "
                f"Use {_ALWAYS_WORKS}"
            )
        return output[rows]

    with left_as_it_was(model):
        try:
            before, again, after = run(first), run(first), run(second)
        except NotIsolated:
            raise
        except ValueError as error:  # Transformers refuses packs for some layers that lack kernels.
            raise NotIsolated(f"{name} refuses packs ({error}). Use {_ALWAYS_WORKS}") from error
        tolerance = max(_tolerance(model), 4 * _change(before, again))
        if not (moved := _change(before, after)) <= tolerance:
            raise NotIsolated(
                f"{name} lets one sequence of a pack see another: a change to the first moved the "
                f"second's output by {moved:.2%}. {_WAYS_OUT}"
            )
        if not (hasattr(inner, "config") and hasattr(inner, "main_input_name")):
            return  # It is not from Transformers, so it may not run on tokens alone.
        alone = _output(model, inner, {"input_ids": torch.tensor([probe])})
        if not (moved := _change(alone.expand_as(before), before)) <= _UNLIKE_ALONE:
            raise NotIsolated(
                f"{name} gives a sequence another output in a pack than alone, by {moved:.0%}: it "
                f"may count positions in its own way. Use {_ALWAYS_WORKS}"
            )
        mask = sample.get(ATTENTION_MASK)
        if mask is not None and not (torch.is_tensor(mask) and mask.dim() == 2):
            _check_mask(model, inner, collate, first + probe, shares=False)


def check_sharing(model: torch.nn.Module, collator: Any) -> None:
    """Raise unless a sequence that shares a prefix gets the output that it has alone."""
    inner = unwrapped(model)
    first, _, probe = _sequences(inner)
    with left_as_it_was(model):
        _check_mask(model, inner, collator, first + probe, shares=True)


def passes_check(model: torch.nn.Module, collator: Any) -> bool:
    """Whether all that the collator can make is right for the model. Any error counts as no."""
    try:
        check_apart(model, collator)
        if collator.causal and collator.mask_form:
            check_sharing(model, collator)
    except Exception as error:
        logger.debug("%r does not suit the model: %s", collator, error)
        return False
    return True


def probe_loss(model: torch.nn.Module) -> frozenset[str]:
    """Marks for what the model's loss does besides dividing a sum by `num_items_in_batch`."""
    device = next(model.parameters(), torch.zeros(0)).device
    ids = torch.tensor([_sequences(unwrapped(model))[0]], device=device)
    try:
        with left_as_it_was(model):
            summed, rest = (
                float(model(input_ids=ids, labels=ids, num_items_in_batch=count).loss)
                for count in (1, 10**12)
            )
    except Exception as error:  # It has no such loss, so the user brings one.
        logger.debug("The model gives no loss for tokens: %s", error)
        return frozenset()
    if abs(summed - rest) <= _MOVED_AMONG_EXPERTS * abs(summed):
        return frozenset([AVERAGES])
    return frozenset([OWN_TERM] * (abs(rest) > 1e-8))


def _check_mask(model: Any, inner: Any, collate: Any, ids: list[int], shares: bool) -> None:
    """A mask replaces the model's own, so it is tried on a sequence that outgrows any window."""
    config = inner.config.get_text_config()
    windows = [*reaches_of(config, causal=False).values(), getattr(config, "window_size", None)]
    window = max((size for size in windows if isinstance(size, int)), default=0)
    most = getattr(config, "max_position_embeddings", None) or _MOST_TOKENS
    if window >= most:
        window = 0
    if window > _MOST_TOKENS:
        raise NotIsolated(
            f"{type(inner).__name__} has a window of {window:,} tokens, too long to check the "
            f"collator's mask against. Use {_ALWAYS_WORKS}"
        )
    length = min(max(min(3 * window, window + 1024), 3 * _PROBE), most - _PROBE)
    draws = torch.randint(len(ids), (length,), generator=torch.Generator().manual_seed(0))
    tokens = [ids[draw] for draw in draws.tolist()]
    if shares:  # The second sequence takes all but its end from the first.
        packs = _packs([tokens[:-_PROBE] + ids[:_PROBE], tokens[-_PROBE:]])
        packs = packs.set_column(1, LABELS, [[[IGNORED] * (length + _PROBE)]])
        packs = packs.append_column(SEQ_SHARED, [[[0, length - _PROBE]]])
    else:
        packs = _packs([ids[:_PROBE], tokens])
    alone = _output(model, inner, {"input_ids": torch.tensor([tokens])}, last=_PROBE)
    packed = _output(model, inner, collate(packs), last=_PROBE)
    is_exact = all(p.dtype == torch.float32 and p.is_cpu for p in model.parameters())
    if not (moved := _change(alone, packed)) <= (_MOVED if is_exact else _MOVED_AMONG_EXPERTS):
        raise NotIsolated(
            f"{type(inner).__name__} gives a sequence of {length:,} tokens another output in a "
            f"pack than alone, by {moved:.2%}: the collator's mask may have replaced its sliding "
            f"window. {_WAYS_OUT}"
        )


def _packs(sequences: list[list[int]]) -> pa.Table:
    """One pack of these sequences."""
    tokens = [[token for sequence in sequences for token in sequence]]
    return pa.table({"input_ids": tokens, LABELS: tokens, SEQ_LENGTHS: [list(map(len, sequences))]})


def _sequences(model: Any) -> tuple[list[int], list[int], list[int]]:
    """Two versions of one sequence, and the probe. None has a token with a special meaning."""
    config = getattr(model, "config", None)
    parts = [config, config.get_text_config()] if hasattr(config, "get_text_config") else []  # type: ignore[union-attr]
    special = [v for part in parts for k, v in vars(part).items() if "token_i" in k]
    tables = (m.num_embeddings for m in model.modules() if isinstance(m, torch.nn.Embedding))
    size = getattr(parts[-1], "vocab_size", None) if parts else None
    ids = [token for token in range(1, size or next(tables, 20))[:999] if token not in special]
    ids = ids[-2 * _OTHER - _PROBE :]
    probe = ids[:1] + ids[1:_PROBE] * _PROBE
    rest = ids[1:] * 2 * _OTHER
    return rest[-_OTHER:], rest[-_OTHER - 1 : -1], probe[:_PROBE]


def _output(
    model: torch.nn.Module, inner: Any, batch: Mapping[str, Any], last: int = 0
) -> torch.Tensor:
    """The model's logits or hidden states. With `last`, only so many at the end of each row."""
    parameters = inspect.signature(inner.forward).parameters
    takes_all = any(p.kind is p.VAR_KEYWORD for p in parameters.values())
    device = next(model.parameters(), torch.zeros(0)).device
    inputs = {
        name: value.to(device) if hasattr(value, "to") and name not in HOST_SCALARS else value
        for name, value in batch.items()
        if (name in parameters or takes_all) and name != LABELS
    }
    if LABELS in parameters and parameters[LABELS].default is inspect.Parameter.empty:
        inputs[LABELS] = batch[LABELS].to(device)
    if last and "logits_to_keep" in parameters:
        inputs["logits_to_keep"] = last
    output = model(**inputs)
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    elif hasattr(output, "logits"):
        output = output.logits
    for value in output if isinstance(output, list | tuple) else [output]:
        if torch.is_tensor(value) and value.dim() > 1:
            whole = value.full_tensor() if hasattr(value, "full_tensor") else value
            return whole[:, -last:].float().cpu()
    raise TypeError(f"{type(inner).__name__} returns no logits or hidden states to compare")


def _change(before: torch.Tensor, after: torch.Tensor) -> float:
    """The difference, as a share of the size. Some logits are always infinite."""
    before, after = (values.nan_to_num(torch.nan, 0, 0) for values in (before, after))
    return float((after - before).norm() / before.norm().clamp(min=1e-30))


def _tolerance(model: torch.nn.Module) -> float:
    experts = (p for name, p in model.named_parameters() if "expert" in name)
    imprecise = any(p.dtype != torch.float32 or not p.is_cpu for p in experts)
    return _MOVED_AMONG_EXPERTS if imprecise else _MOVED


@contextmanager
def left_as_it_was(model: torch.nn.Module) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    gpus = {parameter.device.index for parameter in model.parameters() if parameter.is_cuda}
    try:
        with torch.random.fork_rng(gpus), torch.no_grad():
            model.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training
            # FSDP2 leaves the root's weights gathered until a backward pass, and an optimizer that
            # was made of those would train nothing.
            if type(module).__module__.startswith("torch.distributed") and hasattr(
                module, "reshard"
            ):
                module.reshard()  # type: ignore[operator]
