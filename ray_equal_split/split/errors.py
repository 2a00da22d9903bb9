"""The splitter's own errors. An error of the pipeline arrives as Ray raised it."""

SUPERSEDED = "this iteration was given up: the split has begun another, or loaded a state"


class SplitError(RuntimeError):
    """A split cannot go on with the rows that it was promised."""


class StateError(SplitError, ValueError):
    """A resume state cannot be taken, or does not fit the job that loads it."""


class OtherChange(SplitError):
    """The ranks of a job have not all made the same change at a step."""
