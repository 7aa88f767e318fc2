"""How one policy did in a simulation."""

from collections.abc import Mapping

import attrs

from holdoff.core.classify import ENDING


@attrs.frozen
class GateUse:
    held: int  # attempts that it delayed or refused
    shared: bool  # by all processes, through a server
    opened: int | None  # for a breaker


@attrs.frozen
class Result:
    """How one policy did. Times are seconds."""

    attempts: int
    amplification: float  # attempts for each client or job
    peak_load: int  # the most attempts that started in one second
    succeeded: int
    gave_up: int
    unfinished: int  # at `until`
    recovery: float | None
    p50: float | None  # from arrival to success
    p99: float | None
    give_ups: Mapping[str, int]  # by rule or gate
    gates: Mapping[str, GateUse]
    errors: Mapping[str, str]  # the failures that it met, by the workload's setting
    kinds: Mapping[str, str]  # what it calls them
    load: tuple[int, ...] = attrs.field(repr=False)  # attempts that started in each interval
    succeeded_load: tuple[int, ...] = attrs.field(repr=False)  # those of them that succeeded
    failed_load: tuple[int, ...] = attrs.field(repr=False)

    @property
    def warnings(self) -> list[str]:
        """The failures that the policy does not retry, which makes the rest say little about it."""
        return [
            f"does not retry {self.errors[setting]}, which it calls {kind}"
            for setting, kind in self.kinds.items()
            if kind in ENDING
        ]
