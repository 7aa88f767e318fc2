"""How a process ended."""

import os
import signal
from typing import Any

from holdoff.core.failure import Failure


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


def read_called_process_error(error: Any) -> Failure | None:
    # Only the program is named: its arguments may hold a secret.
    program = error.cmd[0] if isinstance(error.cmd, list | tuple) and error.cmd else ""
    return read_exit(error.returncode, where=os.path.basename(str(program)))
