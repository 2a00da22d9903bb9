"""Counts the steps that a run has left, by going through its epochs and phases as it will."""

from ..phases import Phases
from ..place import Place
from ..resume.origin import Origin


async def steps_left(origin: Origin, place: Place, phases: Phases, epochs: int, most: float) -> int:
    """The `phases` are numbered by the steps from `place`. It stops counting at `most` steps."""
    steps, ahead = 0, dict(phases)
    while place.is_before(epochs) and steps < most:
        if phase := ahead.pop(steps, None):
            origin = await origin.after((place.epoch, place.row), phase)
        size = await origin.length(place.epoch) or 0, origin.options.layout.step_rows
        taken = min(place.steps_left(*size), min(ahead, default=most) - steps)
        steps += int(taken)
        place = place.after(int(taken), *size) if taken else place.in_next_epoch()
    return int(min(steps, most))
