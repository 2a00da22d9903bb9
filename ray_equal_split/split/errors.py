"""The splitter's own errors. An error of the pipeline arrives as Ray raised it."""

SUPERSEDED = (
    "this loop over the split can no longer be used, because the split has begun another loop, "
    "or loaded a state"
)


class SplitError(RuntimeError):
    """Raised if a split cannot give the rows that it promised, as when its coordinator has died."""


class StateError(SplitError, ValueError):
    """A resume state cannot be taken, or does not fit the job that loads it."""


class OtherChange(SplitError):
    """The ranks of a job have not all made the same change at a step."""
