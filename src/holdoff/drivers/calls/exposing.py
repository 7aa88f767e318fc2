"""`current_attempt`: how a decorated function reaches its attempt."""

from holdoff.drivers.calls.attempts import Attempt
from holdoff.drivers.calls.functions import exposed


def current_attempt() -> Attempt:
    """The attempt that is running, inside a function decorated with `retry(..., expose_attempt=True)`.

    It is that of the nearest such function, in the same thread or in a task made from it.
    """
    run = exposed.get()
    if run is None or run.decision is not None:
        raise RuntimeError("no attempt is running here; decorate the function with retry(..., expose_attempt=True)")
    number = run.number  # 0 for a first call that has gone ahead of its gates

    def is_running() -> bool:
        return run.decision is None and run.state.attempts < number

    def settle(cost: float) -> bool:
        if is_running():
            run.settle(cost)
        return is_running() or not number

    return Attempt(number or 1, run.timeout, lambda: run.made_progress() if is_running() else None, settle)
