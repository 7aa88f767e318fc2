"""Monarch's supervision failures. The actor is blamed, and what happened to its process is the cause.

Monarch gives all of this as text only: a heading that names the actor, then the reason, indented.
"""

import re
from typing import Any

from holdoff.core.failure import Failure
from holdoff.readers.process import read_exit

# <root>.<app.Worker workers{'procs': 1/2}> gives the last name with its rank, unless it is Monarch's own.
_ACTOR = re.compile(r"<(?!monarch\._src\.)[^\s<>]+ ([^<>]+)> (?:and all its descendants have failed|has status):$")
_HIDDEN = re.compile(r"The actor (?:logger-|.*<monarch\._src\.\S+ setup\b)")
_CALL = re.compile(r"Endpoint call (.+?)\.\w+\(\) failed, ")
_PROCESS = "the process this actor was running on "
_ENDED = re.compile(_PROCESS + r"(?:failed: Killed\(sig=(\d{1,3})\b|exited with non-zero code (\d{1,10})\b)")
_TRACEBACK = "Traceback (most recent call last):"
# The line that follows a traceback's frames, at the margin of the reason.
_RAISED = re.compile(r"^    .*\n  ([A-Za-z_][\w.]*)(?:: (.*))?$", re.MULTILINE)


def read_mesh_failure(failure: Any) -> Failure | None:
    """Read a `MeshFailure`. None for Monarch's hidden meshes, whose deaths are reported for the user's too."""
    report, mesh = failure.report(), mesh_of(failure)
    return None if mesh in ("logger", "setup") and _HIDDEN.match(report) else _read_report(report, mesh)


def read_supervision_error(error: BaseException) -> Failure:
    return _read_report(str(error), mesh_of(error))


def mesh_of(failure: Any) -> str:
    """The name that the failed mesh was spawned under, or "" if an error does not say."""
    if isinstance(failure, BaseException):
        return call[1] if (call := _CALL.match(str(failure))) else ""
    return re.sub(r"-[A-Za-z0-9]+$", "", failure.mesh_name)  # Monarch adds an id


def _read_report(report: str, mesh: str) -> Failure:
    heading, _, body = report.partition("\n")
    where = actor[1] if (actor := _ACTOR.search(heading)) else mesh
    reason = body.strip() or heading
    # Only the start of the reason is Monarch's own. The rest may quote anything.
    if ended := _ENDED.match(reason):
        return Failure("actor:Failed", where=where, cause=read_exit(-int(ended[1]) if ended[1] else int(ended[2])))
    if reason.startswith("stopped: process exited cleanly"):
        return Failure("actor:Stopped", where=where, cause=Failure("exit:0"))
    if reason.partition("\n")[0].endswith(_TRACEBACK) and (raised := _RAISED.findall(body)):
        return Failure("actor:Failed", where=where, cause=_read_exception(*raised[-1]))
    return Failure("actor:Stopped" if reason.startswith("stopped") else "actor:Failed", reason, where=where)


def _read_exception(name: str, message: str) -> Failure:
    """The failure for an actor's exception. `sys.exit(3)` spares the process, but is still read as `exit:3`."""
    if name == "SystemExit" and re.fullmatch(r"[0-9]{0,10}", message):
        return Failure(f"exit:{int(message or 0)}", "SystemExit")
    return Failure(f"python:{name}", message)
