"""Finds out, by running a model on tiny packs, whether their sequences see each other.

A pack holds some other sequence, and then a *probe*. If the other sequence changes, the probe's
output must stay as it is. If the probe's own beginning changes, the rest of its output must move:
otherwise the model ignores all context so far, and a leak could not have been seen.
"""

from collections.abc import Mapping
from typing import Any

import pyarrow as pa
import torch

from ..._common.names import ATTENTION_MASK, IGNORED, LABELS, POSITION_IDS, SEQ_LENGTHS, SEQ_SHARED
from ..collating.choice import Choice, follows_columns, reaches_of
from ..wrappers import device_of
from .running import CannotTell, Runner

_OTHER, _PROBE = 7, 5  # The tokens of the sequence that changes, and of the one that is watched.
_LEAST_LEAK = 1e-5  # A share of the output's size. Less than this is rounding in any model.
_LEAST_DIFFERENCE = 1e-4  # The same, between batches of different shapes.
_MARGIN = 4  # By which a leak must exceed the rounding that was measured.
_MOST_TOKENS = 8192  # Of a window that a mask is checked against.
_MOST_TOKENS_IF_LISTED = 256  # The release tests hold a listed family to its windows.

DATA_PARALLEL = "nn.DataParallel cuts every tensor of a batch in pieces, also the bounds of packs"


class NotIsolated(ValueError):
    """The check has run, and the model has failed it."""


class IgnoresContext(CannotTell):
    """No leak was found, but none could have been. That may change once the model is trained."""


def check_apart(run: Runner, collate: Any, in_rows: Any) -> None:
    """Raise unless each sequence of a pack gets the output that it has alone.

    `in_rows` is a collator like `collate` that gives each pack a row of its own.
    """
    (first, *others), probe = sequences_for(run.inner)
    sample = _collated(collate, [probe])
    if isinstance(run.model, torch.nn.DataParallel) and "cu_seq_lens_q" in sample:
        raise NotIsolated(f"{DATA_PARALLEL}, where DistributedDataParallel would not")
    if follows_columns(getattr(run.inner, "config", None)) and POSITION_IDS in sample:
        raise NotIsolated(
            f"{run.name} attends by a token's column in its row, and not by its position in its "
            "sequence"
        )

    def after(other: list[int], own: list[int] = probe) -> torch.Tensor:
        """The probe's output in each of two packs, since one row alone is a special case."""
        return _watched(run, _collated(collate, [other, own], [other, own]), own)

    def beside(other: list[int]) -> torch.Tensor:
        return _watched(run, _collated(in_rows, [first, probe], [other, other[:_PROBE]]), probe)

    tolerance = _LEAST_LEAK
    for training in (True, False):
        with run.with_no_zero_weights(), run.in_mode(training):
            before = after(first)
            moved = _change(run, before, after(others[0]))
            if moved <= _LEAST_LEAK:
                continue
            # In a mixture of experts, other tokens change the experts' batches and so the rounding.
            # Tokens in another row do that too, and cannot leak. A leak shows in every trial.
            moved = min(moved, _change(run, before, after(others[1])))
            usual = beside(first)
            rounding = max(_change(run, usual, beside(other)) for other in others)
            tolerance = max(_LEAST_LEAK, _MARGIN * rounding)
            if not moved <= tolerance:
                raise NotIsolated(
                    f"{run.name} lets one sequence of a pack see another: a change to the first "
                    f"moved the second's output by {moved:.2%}"
                )
    with run.in_mode(training=False):
        before, changed = after(first), after(first, first[:2] + probe[2:])
        unchanged = slice(2 if before.dim() > 2 else 0, None)  # The tokens that are the same.
        if not _change(run, before[:, unchanged], changed[:, unchanged]) > 2 * tolerance:
            raise IgnoresContext(
                f"the output of {run.name} hardly depends on a token's context, as when its "
                "attention starts at zero, so a leak between sequences could not be seen"
            )
        # A model that is not from Transformers may not run on tokens alone.
        if not (hasattr(run.inner, "config") and hasattr(run.inner, "main_input_name")):
            return
        if moved := _unlike_alone(run, probe, before, tolerance):
            raise NotIsolated(
                f"{run.name} gives a sequence another output in a pack than alone, by {moved:.2%}: "
                "it may count positions in its own way"
            )
    mask = sample.get(ATTENTION_MASK)
    if mask is not None and not (torch.is_tensor(mask) and mask.dim() == 2):
        check_mask(run, collate, shares=False)


def check_mask(run: Runner, collate: Any, shares: bool) -> None:
    """A mask replaces the model's own, so it is tried on a sequence that outgrows any window.

    If it `shares`, that sequence takes all but its end from the one before it.
    """
    config = run.inner.config.get_text_config()
    windows = [*reaches_of(config, causal=False).values(), getattr(config, "window_size", None)]
    window = max((size for size in windows if isinstance(size, int)), default=0)
    most = getattr(config, "max_position_embeddings", None) or _MOST_TOKENS
    if window >= most or (window > _MOST_TOKENS_IF_LISTED and Choice(run.model).is_listed):
        window = 0
    if window > _MOST_TOKENS:
        raise CannotTell(f"{run.name} has a window of {window:,} tokens, too long to check")
    (first, *_), probe = sequences_for(run.inner)
    ids = first + probe
    length = min(max(min(3 * window, window + 1024), 3 * _PROBE), most - _PROBE)
    draws = torch.randint(len(ids), (length,), generator=torch.Generator().manual_seed(0))
    tokens = [ids[draw] for draw in draws.tolist()]
    if shares:
        packs = packs_of([tokens[:-_PROBE] + ids[:_PROBE], tokens[-_PROBE:]])
        packs = packs.set_column(1, LABELS, [[[IGNORED] * (length + _PROBE)]])
        packs = packs.append_column(SEQ_SHARED, [[[0, length - _PROBE]]])
    else:
        packs = packs_of([ids[:_PROBE], tokens])
    with run.in_mode(training=False):
        packed = _output(run, collate(packs), last=_PROBE)
        moved = _unlike_alone(run, tokens, packed, _LEAST_LEAK)
    if moved:
        raise NotIsolated(
            f"{run.name} gives a sequence of {length:,} tokens another output in a pack than "
            f"alone, by {moved:.2%}: the collator's mask may have replaced its sliding window"
        )


def _unlike_alone(run: Runner, tokens: list[int], packed: torch.Tensor, tolerance: float) -> float:
    """By how much the sequence's last outputs differ from those alone, or 0 if that is rounding."""
    ids = torch.tensor([tokens])
    inputs = {"input_ids": ids}
    if run.requires(POSITION_IDS):
        inputs[POSITION_IDS] = torch.arange(len(tokens))[None]
    alone = _output(run, inputs, last=_PROBE)
    moved = _change(run, alone.expand_as(packed), packed)
    if moved <= max(tolerance, _LEAST_DIFFERENCE):
        return 0.0
    # Other shapes get other kernels, which round at other places. To see what that can do to this
    # model's output, move each of its embeddings by about one step of its precision.
    dtypes = {alone.dtype, *(each.dtype for each in run.model.parameters())}
    step = max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point)
    if alone.dtype == torch.float32 and device_of(run.model).type == "cuda":
        step = max(step, 2**-10)  # It may multiply matrices in TF32.

    def jitter(module: Any, given: Any, embeddings: torch.Tensor) -> torch.Tensor:
        return embeddings * (1 + step * torch.randn_like(embeddings))

    with run.inner.get_input_embeddings().register_forward_hook(jitter):
        rounding = _change(run, alone, _output(run, inputs, last=_PROBE))
    return 0.0 if moved <= _MARGIN * max(rounding, 2 * step) else moved


def packs_of(*packs: list[list[int]]) -> pa.Table:
    """A table with a pack of each list of sequences."""
    tokens = [[token for sequence in pack for token in sequence] for pack in packs]
    lengths = [list(map(len, pack)) for pack in packs]
    return pa.table({"input_ids": tokens, LABELS: tokens, SEQ_LENGTHS: lengths})


def _collated(collate: Any, *packs: list[list[int]]) -> Mapping[str, Any]:
    try:
        return collate(packs_of(*packs))
    except Exception as error:
        raise CannotTell(f"the collator raised {error!r:.300} on packs of tokens alone") from error


def sequences_for(model: Any) -> tuple[list[list[int]], list[int]]:
    """Three versions of one sequence, and the probe. None has a token with a special meaning."""
    config = getattr(model, "config", None)
    parts = [config, config.get_text_config()] if hasattr(config, "get_text_config") else []  # type: ignore[union-attr]
    special = [v for part in parts for k, v in vars(part).items() if "token_i" in k]
    tables = (m.num_embeddings for m in model.modules() if isinstance(m, torch.nn.Embedding))
    size = getattr(parts[-1], "vocab_size", None) if parts else None
    ids = [token for token in range(1, size or next(tables, 20))[:999] if token not in special]
    ids = ids[-2 * _OTHER - _PROBE :]
    probe = ids[:1] + ids[1:_PROBE] * _PROBE
    rest = ids[1:] * 2 * _OTHER
    return [rest[::-1][shift : shift + _OTHER] for shift in range(3)], probe[:_PROBE]


def _watched(run: Runner, batch: Mapping[str, Any], probe: list[int]) -> torch.Tensor:
    """The output at the probe's tokens, wherever those lie in the batch."""
    if "input_ids" not in batch:
        raise CannotTell("the collator's batches have no input_ids")
    found = batch["input_ids"].unfold(1, _PROBE, 1) == torch.tensor(probe)
    rows, starts = found.all(-1).nonzero().unbind(1)
    output, width = _output(run, batch), batch["input_ids"].shape[1]
    if output.dim() > 2 and output.shape[1] >= width:  # A soft prompt comes before the tokens.
        return output[:, -width:][rows[:, None], starts[:, None] + torch.arange(_PROBE)]
    if starts.any():
        raise NotIsolated(
            f"{run.name} gives one output for a row, so the sequences of a pack would share it"
        )
    return output[rows]


def _output(run: Runner, batch: Mapping[str, Any], last: int = 0) -> torch.Tensor:
    """The model's logits or hidden states. With `last`, only so many at the end of each row."""
    inputs = {name: batch[name] for name in batch if name != LABELS}
    if run.requires(LABELS):
        inputs[LABELS] = batch.get(LABELS, batch["input_ids"])
    if last and "logits_to_keep" in run.parameters:
        inputs["logits_to_keep"] = last
    output = run(inputs)
    if isinstance(output, Mapping):
        output = [output["logits"]] if "logits" in output else list(output.values())
    elif hasattr(output, "logits"):
        output = output.logits
    for value in output if isinstance(output, list | tuple) else [output]:
        if torch.is_tensor(value) and value.dim() > 1:
            whole = value.full_tensor() if hasattr(value, "full_tensor") else value
            return (whole[:, -last:] if whole.dim() > 2 else whole).cpu()
    raise CannotTell(f"{run.name} returns no logits or hidden states to compare")


def _change(run: Runner, before: torch.Tensor, after: torch.Tensor) -> float:
    """The difference, as a share of the size. Some logits are always infinite."""
    before, after = (values.float().nan_to_num(torch.nan, 0, 0) for values in (before, after))
    change = (after - before).norm() / before.norm().clamp(min=1e-30)
    return run.largest(float(change.nan_to_num(torch.inf)))
