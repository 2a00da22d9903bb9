"""The phases of a run: which options change at which step. It is pure."""

import numbers
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .._common.checks import known_options, whole_number
from .._common.seekable import Change
from .errors import StateError

Phase = dict[str, Any]  # New values of some options, as plain JSON.
Phases = dict[int, Phase]  # By the number of the first step that has those values.


def change_in(phase: Phase) -> Change:
    """The part of a phase that is the corpus's business, and not the splitter's."""
    return Change(*(phase.get(name) for name in Change._fields))


def checked_phase(given: Any) -> Phase:
    if not isinstance(given, Mapping):
        raise TypeError(
            f"a phase must be a dict such as {{'global_batch': 512}}, not {given!r:.80}"
        )
    known_options(given, ("global_batch", *Change._fields))
    phase: Phase = {n: whole_number(n, value) for n, value in given.items() if n != "weights"}
    if "weights" in given:
        if not isinstance(weights := given["weights"], Mapping):
            raise TypeError(f"a phase's weights must be {{name: share}}, not {weights!r:.80}")
        phase["weights"] = {name: _share(name, share) for name, share in weights.items()}
    return phase


def _share(name: str, share: Any) -> float:
    share = share.item() if hasattr(share, "item") else share  # From NumPy or torch.
    if isinstance(share, bool) or not isinstance(share, numbers.Real):
        raise TypeError(f"weights[{name!r}] must be a number of 0 or more, not {share!r}")
    return share if isinstance(share, int) else float(share)


def checked_phases(given: Any) -> Phases:
    """The steps may be text, as they are after a trip through JSON."""
    if not isinstance(given, Mapping):
        raise TypeError(f"phases must be {{step: changes}}, not {given!r:.80}")
    phases = Phases()
    for key, phase in given.items():
        is_digits = isinstance(key, str) and key.replace("_", "").isdecimal()
        step = whole_number("the step of a phase", int(key) if is_digits else key, least=0)
        if step in phases:
            raise ValueError(f"phases names step {step} twice")
        phases[step] = checked_phase(phase)
    return phases


@dataclass(frozen=True)
class Schedule:
    """The phases that a script has planned, and those that were added while it ran.

    They are kept apart so that the script still fits a state in which a live change has overruled
    one of its values.

    >>> schedule = Schedule({5: {"global_batch": 8}}).with_live(5, {"max_length": 64})
    >>> schedule.from_step(3)
    {5: {'global_batch': 8, 'max_length': 64}}
    """

    planned: Phases = field(default_factory=dict)
    live: Phases = field(default_factory=dict)

    def at(self, step: int) -> Phase:
        return self.planned.get(step, {}) | self.live.get(step, {})

    def from_step(self, first: int) -> Phases:
        """The phases that begin at this step or later, in order."""
        steps = sorted(step for step in self.planned | self.live if step >= first)
        return {step: phase for step in steps if (phase := self.at(step))}

    def with_live(self, step: int, phase: Phase) -> "Schedule":
        return replace(self, live=self.live | {step: self.live.get(step, {}) | phase})

    def saved_at(self, step: int) -> dict[str, Any]:
        """What a state keeps after so many steps. The plan beyond that belongs to the script."""
        begun = {first: phase for first, phase in self.planned.items() if first < step}
        parts = {"planned": begun, "live": self.live}
        return {name: sorted(phases.items()) for name, phases in parts.items() if phases}

    def resumed(self, saved: Mapping[str, Any], step: int) -> "Schedule":
        """The saved past, and this plan's future. Raises if the plan contradicts that past."""
        past = Schedule(dict(saved.get("planned", ())), dict(saved.get("live", ())))
        for first in (first for first in sorted(self.planned) if first < step):
            for name, value in self.planned[first].items():
                had = past.at(first).get(name)
                if value not in (had, past.planned.get(first, {}).get(name)):
                    raise StateError(
                        f"phases sets {name}={value} at step {first:,}, but the state has taken "
                        f"{step:,} steps, and at that one it "
                        f"{'changed no ' + name if had is None else f'set {name}={had}'}. Leave "
                        f"that phase out, or move it to step {step:,} or later"
                    )
        ahead = {first: phase for first, phase in self.planned.items() if first >= step}
        return replace(past, planned=past.planned | ahead)
