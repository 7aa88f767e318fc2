"""Monarch: supervision failures as `Failure`s, counted once for each death."""

import itertools
import re
from collections.abc import Iterator

from holdoff import extras
from holdoff.core.decision import NOTHING, Decision
from holdoff.core.failure import Failure
from holdoff.core.policy import PolicySource
from holdoff.drivers.tracker import Tracker
from holdoff.readers.monarch import mesh_of, read_mesh_failure, read_supervision_error

with extras.required("monarch"):
    from monarch._rust_bindings.monarch_hyperactor.supervision import MeshFailure, SupervisionError

__all__ = ["MeshTracker", "read_failure"]

_USERS: dict[str, Iterator[int]] = {}  # numbers the trackers that use each name, since a report gives only the name


def read_failure(failure: "MeshFailure | SupervisionError") -> Failure | None:
    """Read a report as `actor:Failed` or `actor:Stopped`, caused by its process's `signal:` or `exit:`.

    None for Monarch's hidden `logger` and `setup` meshes, whose reports repeat those of the actors beside them.
    """
    if isinstance(failure, MeshFailure):
        return read_mesh_failure(failure)
    if isinstance(failure, SupervisionError):
        return read_supervision_error(failure)
    raise TypeError(f"expected a MeshFailure or a SupervisionError, not {type(failure).__name__}")


class MeshTracker:
    """Decides for meshes that are respawned together. It never waits, and belongs to one actor.

    Monarch reports a death once for each mesh on the process and once to each pending call, perhaps after the
    respawn. So a mesh's name carries its attempt's number, and only an attempt's first report counts.
    """

    def __init__(self, policy: PolicySource, key: str = "mesh") -> None:
        self._tracker, self._key = Tracker(policy), key
        self._endings: dict[str, str] = {}  # of each name, to tell it from another tracker's
        self.attempt = 1  # the one that is running, or is to be spawned next

    def name(self, name: str) -> str:
        """The name under which to spawn a mesh of this attempt: `workers_attempt1` for `workers`.

        A second tracker in this process gets `workers_attempt1_2` for the same name.
        """
        if not re.fullmatch(r"[a-z][a-z0-9_-]{0,39}", name):  # Monarch would report it under another name
            raise ValueError(f"mesh name {name!r} is not a small letter, then up to 39 of a-z, 0-9, '_' and '-'")
        if name not in self._endings:
            number = next(_USERS.setdefault(name, itertools.count(1)))
            self._endings[name] = "" if number == 1 else f"_{number}"
        self._tracker.started(self._key, self.attempt)
        return f"{name}_attempt{self.attempt}{self._endings[name]}"

    def progress(self) -> None:
        """Note that this attempt has done real work."""
        self._tracker.progress(self._key, self.attempt)

    def failed(self, failure: "MeshFailure | SupervisionError") -> Decision | None:
        """The decision on an attempt's first report, and `none` on the others. None for a mesh it did not name."""
        if (read := read_failure(failure)) is None:
            return NOTHING
        named = re.fullmatch(r"(.*)_attempt([0-9]+)(_[0-9]+|)", mesh_of(failure))
        if named is None or self._endings.get(named[1]) != named[3]:
            return None
        if int(named[2]) != self.attempt:
            return NOTHING
        self.attempt += 1
        return self._tracker.failed(self._key, read, int(named[2]))
