"""The base class for callbacks of Ray's executor, which differs between Ray versions."""

from .fit import internals

with internals():
    from ray.data._internal.execution.execution_callback import ExecutionCallback

    # Under other names, our overrides would never be called.
    _OVERRIDDEN = (
        ExecutionCallback.before_execution_starts,
        ExecutionCallback.on_execution_step,
        ExecutionCallback.after_execution_succeeds,
        ExecutionCallback.after_execution_fails,
    )
