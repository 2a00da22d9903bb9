"""Turns what the checks find into the collator for a model, or into an error."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pyarrow as pa
import torch

from ..._common.warn import warn
from ..collating.choice import Choice, Options
from ..labels import UNKNOWN_LOSS, UNSHIFTED
from .isolation import IgnoresContext, NotIsolated, check_apart, check_mask, packs_of, sequences_for
from .loss import loss_marks, shifts_labels
from .running import CannotTell, Runner

if TYPE_CHECKING:
    from ..collator import PackedCollator

WAYS_OUT = (
    "Use PackedCollator.for_model(model), or PackedCollator(unpack=True), which works with any "
    "model"
)


def _is_ours(collate: Any) -> bool:
    return hasattr(collate, "for_probes")


def check_layout(run: Runner, collate: Any, shares: bool = False) -> None:
    """Raise `NotIsolated` or `CannotTell` unless the collator's batches suit the model.

    With `shares`, that must also hold for packs that share prefixes.
    """
    if not _is_ours(collate):
        return check_apart(run, collate, collate)
    bare, in_rows = collate.for_probes(), collate.for_probes(flatten=False)
    layout = bare.flatten, bare.unpack, bare.causal, bare.seq_idx, bool(bare.mrope)

    def fault_in(shared: bool) -> str:
        try:
            check_mask(run, bare, shares=True) if shared else check_apart(run, bare, in_rows)
        except NotIsolated as error:
            return str(error)
        return ""

    for shared in [False, True][: 1 + bool(shares and bare.causal and bare.mask_form)]:
        mask = repr(bare.mask_form) if shared or not bare.causal else None
        if fault := run.once((layout, mask, shared), lambda: fault_in(shared)):  # noqa: B023
            raise NotIsolated(fault)


def marks_for(run: Runner, collate: Any, training: bool, rows: pa.Table | None = None) -> Any:
    """How the model's loss is weighted on this collator's batches. Raises `CannotTell`.

    `rows` are a few real ones, for a collator that does not take packs.
    """
    (other, *_), probe = sequences_for(run.inner)
    rows = packs_of([other, probe]) if rows is None else rows
    if _is_ours(collate):
        bare = collate.for_probes()
        question = "loss", bare.unpack, bare.causal, training
        return run.once(question, lambda: loss_marks(run, bare, rows, training))
    marks = loss_marks(run, collate, rows, training)
    is_aligned = run.takes("labels") and not shifts_labels(run, collate(rows))
    return marks | {UNSHIFTED} if is_aligned else marks


@dataclass
class Chosen:
    """The collator that `for_model` chooses.

    Attributes:
        is_final: False if the model could not be judged yet, and may be once it has been trained.
    """

    collator: "PackedCollator"
    is_final: bool = True


def choose(kind: "type[PackedCollator]", model: Any, options: Options, may_run: bool) -> Chosen:
    """The first layout that passes the check, or else the one that is always safe."""
    choice = Choice(model)

    def made(layout: Options) -> "PackedCollator":
        chosen = choice.usual() | layout | options
        is_unpacked = chosen.get("unpack") and (options.get("unpack") or "unpack" not in options)
        return kind(**chosen | {"flatten": False} if is_unpacked else chosen)

    if not (may_run and isinstance(model, torch.nn.Module)):
        return Chosen(made(choice.unchecked(may_run) | {"loss_marks": choice.loss_marks}))
    run = Runner(model)
    layout, fault = ({}, None) if options.get("unpack") else _first_safe(run, choice, made)
    if fault or options.get("unpack"):
        layout = choice.unpacked()
    if fault and "unpack" not in options:
        text = f"Each sequence gets a row of its own, which costs padding, because {fault}."
        run.once("warned", lambda: warn(text))
    try:
        marks = marks_for(run, made(layout), training=True)
    except CannotTell:
        is_meta = any(weights.is_meta for weights in model.parameters())
        marks = choice.loss_marks if is_meta else frozenset([UNKNOWN_LOSS])
    return Chosen(made(layout | {"loss_marks": marks}), not isinstance(fault, IgnoresContext))


def _first_safe(run: Runner, choice: Choice, made: Any) -> tuple[Options, ValueError | None]:
    fault: ValueError = NotIsolated(f"{run.name} takes no mask under FlashAttention")
    for layout in choice.candidates():
        try:
            check_layout(run, made(layout), shares=True)
        except (NotIsolated, CannotTell) as error:
            fault = type(error)(str(error))  # Without its traceback, which holds the model.
        else:
            return layout, None
    return {}, fault


@dataclass(eq=False)
class Checked:
    """The collator with which a model is trained on packs, for `Steps` and the trainers.

    Attributes:
        given: The user's collator, which is refused if it does not suit the model. Without one,
            `for_model` chooses with these `options`.
        switch: How this caller's user turns the check off, for an error.
        collate: The result.
    """

    kind: "type[PackedCollator]"
    model: torch.nn.Module
    given: Any
    may_run: bool
    switch: str
    options: Options = field(default_factory=dict)
    shares: bool = False
    collate: Any = None
    is_final: bool = False

    def is_due(self, steps: int) -> bool:
        """A model that could not be judged is checked again after 1, 2, 4, 8, ... steps."""
        return self.collate is None or (not self.is_final and steps.bit_count() == 1)

    def check(self) -> None:
        if self.given is None:
            chosen = choose(self.kind, self.model, self.options, self.may_run)
            self.collate, self.is_final = chosen.collator, chosen.is_final
            return
        self.collate, self.is_final = self.given, True
        run = Runner(self.model)
        # If the model takes no batch as it is, the user's own code decides what it gets.
        if not self.may_run or getattr(self.given, "unpack", False) or not run.takes("input_ids"):
            return
        try:
            check_layout(run, self.given, self.shares)
        except IgnoresContext:
            self.is_final = False  # A leak would be refused as soon as it could be seen.
        except NotIsolated as error:
            raise NotIsolated(f"{error}. {WAYS_OUT}. {self.switch}") from None
        except CannotTell as error:
            raise CannotTell(
                f"could not check that the model keeps the sequences of a pack apart: {error}. "
                f"{WAYS_OUT}. {self.switch}"
            ) from error
