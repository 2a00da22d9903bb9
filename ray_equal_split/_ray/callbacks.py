"""The base class of objects that an executor tells of its start, its steps and its end."""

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
