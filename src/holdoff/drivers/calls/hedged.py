"""The attempts of a decorated async function, each as a race."""

from typing import Any

from holdoff import marks
from holdoff.core.failure import Failure
from holdoff.drivers.calls.functions import Function
from holdoff.drivers.calls.run import Run, as_failure
from holdoff.drivers.racing import TaskRace
from holdoff.engine.race import Send, is_hedged
from holdoff.readers.exceptions import read_for


def hedged(run: Run, function: Function) -> Function:
    """What to call in place of `function` for each attempt of this run."""
    read_result = run.options.read_result
    verdicts: dict[int, Failure | None] = {}  # by the id of a value, so that the caller's reader sees each once

    def judge(send: Send) -> Failure | None:
        if isinstance(send.error, Exception):
            return read_for(send.error, run.policy, marks.since(run.last_mark))
        verdict = verdicts[id(send.value)] = as_failure(read_result(send.value)) if read_result else None
        return verdict

    def attempt(*args: Any, **kwargs: Any) -> Any:
        verdicts.clear()
        if not is_hedged(run):
            return function(*args, **kwargs)
        return TaskRace(run, lambda number: function(*args, **kwargs), judge).run(run.watchdog)

    if read_result is not None:
        run.options = run.options._replace(
            read_result=lambda value: verdicts[id(value)] if id(value) in verdicts else read_result(value)
        )
    return attempt
