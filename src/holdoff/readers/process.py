"""How a process ended."""

import os
import signal
from typing import Any

import attrs

from holdoff.core.failure import Body, Failure

_TAIL = 16_384


def read_exit(returncode: int, *, where: str = "") -> Failure | None:
    """The failure for a return code: `exit:N`, or `signal:NAME` for `subprocess`'s negative one. None for 0."""
    if returncode >= 0:
        return Failure(f"exit:{returncode}", where=where) if returncode else None
    try:
        name = signal.Signals(-returncode).name.removeprefix("SIG")
    except ValueError:
        name = ""
    if not name or name.startswith("RT"):
        name = str(-returncode)
    return Failure(f"signal:{name}", f"killed by signal {-returncode}", where=where)


def with_output(failure: Failure | None, *outputs: object) -> Failure | None:
    """An `exit:N` with the end of what the process printed, which patterns match and nothing shows or stores."""
    tails = [each[-_TAIL:] for each in outputs if each and isinstance(each, str | bytes)]
    if failure is None or failure.message or not tails:
        return failure
    text = "\n".join(each if isinstance(each, str) else each.decode(errors="replace") for each in tails)
    return attrs.evolve(failure, message=Body(text))


def read_called_process_error(error: Any) -> Failure | None:
    # Only the program is named: its arguments may hold a secret.
    program = error.cmd[0] if isinstance(error.cmd, list | tuple) and error.cmd else ""
    failure = read_exit(error.returncode, where=os.path.basename(str(program)))
    return with_output(failure, error.stdout, error.stderr)
