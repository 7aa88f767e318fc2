"""Gates as another package would write them. Their annotations are text, which the loader must resolve."""

from __future__ import annotations

import enum
from datetime import date, time, timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import attrs

import holdoff

if TYPE_CHECKING:
    from decimal import Decimal


@attrs.define
class Watcher(holdoff.Gate):
    """Sees every attempt."""

    seen: int = attrs.field(init=False, default=0)

    def admit(self, request, now):
        self.seen += 1
        return holdoff.Permit()


@attrs.define
class Pause(Watcher):
    """Rests once a day."""

    role = "pause"

    start: time
    length: timedelta = timedelta(hours=1)


@attrs.define
class Quota(Watcher):
    role = "limiter"

    calls: int = attrs.field(metadata={"doc": "Calls a day."})


class Mode(enum.Enum):
    FAST = "fast"
    DRY_RUN = 2


@attrs.define
class Everything(Watcher):
    role = "everything"

    region: str = "eu"
    count: int = 0
    ratio: float = 0.0
    strict: bool = False
    patience: timedelta | None = None
    level: Literal["low", "high"] = "low"
    mode: Mode = Mode.FAST
    ports: tuple[int, ...] = ()
    until: date | None = None
    file: Path | None = None
    price: Decimal | None = None
    size: int = attrs.field(default="1", converter=int)
    token: str = attrs.field(default="hunter2", repr=False)


def _convert(value):
    return {}["key"] if value == "converter" else value


@attrs.define
class Touchy(Watcher):
    """Raises in the place that its setting names."""

    role = "touchy"

    where: str = attrs.field(default="nowhere", converter=_convert)

    def __attrs_post_init__(self):
        if self.where == "constructor":
            raise OSError("no device")

    def retuned(self, now):
        if self.where == "retuned":
            raise RuntimeError("busy")


@attrs.define
class Typed(Watcher):
    type: str = ""


@attrs.define
class Vault(Watcher):
    pin: int = attrs.field(default=0, repr=False)
    token: str = attrs.field(default="t-0", repr=False, validator=attrs.validators.matches_re(r"t-\d"))
    shares: dict[str, int] = attrs.field(factory=dict)


class Undecorated(holdoff.Gate):
    def __init__(self, limit=1):
        self.limit = limit


TYPES = {"watcher": Watcher, "pause": Pause, "quota": Quota, "everything": Everything, "touchy": Touchy}
BROKEN = {"missing": "no_such_package:Gate", "rule": "holdoff:TotalLimit", "typed": Typed}
