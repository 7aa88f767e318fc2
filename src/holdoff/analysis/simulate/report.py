"""What a simulation found, as data and as a table."""

import os
from collections.abc import Iterator, Mapping
from typing import Any

import attrs

from holdoff.analysis.simulate.result import Result
from holdoff.analysis.simulate.workloads import Fleet, Traffic, Workload
from holdoff.analysis.words import counted
from holdoff.core.classify import ENDING
from holdoff.core.failure import Failure
from holdoff.core.values import spell

_FAILURE_NAMES = {
    "error": "the service's failure",
    "overload_error": "its failure when full",
    "timeout": "a time-out",
    "crash_error": "a crash",
    "preemption_error": "a preemption",
}


@attrs.frozen
class Simulation:
    """Each policy's `Result`, by name. `str` gives the table."""

    workload: Workload
    seed: int
    interval: int  # seconds for each entry of a result's `load`
    results: Mapping[str, Result]

    def plot(self, path: str | os.PathLike[str]) -> None:
        """Draw each policy's load over time, to a `.png` or `.svg` file. Needs the extra `plot`."""
        from holdoff.analysis.simulate import plot

        plot.save(self, path)

    def to_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        settings = attrs.asdict(self.workload, recurse=False)
        return {
            "workload": {
                "type": type(self.workload).__name__.lower(),
                **{name: str(value) if isinstance(value, Failure) else value for name, value in settings.items()},
            },
            "seed": self.seed,
            "interval": self.interval,
            "results": {
                name: {**attrs.asdict(result), "warnings": result.warnings} for name, result in self.results.items()
            },
        }

    def __str__(self) -> str:
        lines = [str(self.workload), f"{_deployment(self.workload)} Seed {self.seed}.", "", *self._table()]
        for name, result in self.results.items():
            lines += ["", name, *(f"  {line}" for line in self._details(result))]
        return "\n".join(lines)

    def _table(self) -> Iterator[str]:
        cells_by_name = {name: _cells(result) for name, result in self.results.items()}
        rows = [("policy", *next(iter(cells_by_name.values())))]
        rows += [(name, *by_column.values()) for name, by_column in cells_by_name.items()]
        first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
        for name, *cells in rows:
            yield "  ".join([name.ljust(first), *map(str.rjust, cells, widths)])

    def _details(self, result: Result) -> Iterator[str]:
        for setting, error in result.errors.items():
            kind = result.kinds[setting]
            yield f"{_FAILURE_NAMES[setting]} is {error}: {kind}" + (", so NOT RETRIED" if kind in ENDING else "")
        for gate, use in result.gates.items():
            shared = ", shared by all processes," if use.shared else ""
            opened = "" if use.opened is None else f" opened {counted(use.opened, 'time')}, and"
            yield f"{gate}{shared}{opened} held back {counted(use.held, 'attempt')}"
        for gate, limits in result.limits.items():
            if found := [limit for limit in limits if limit is not None]:
                yield f"{gate} moved between {min(found):,.1f} and {max(found):,.1f}, and ended at {found[-1]:,.1f}"
        if result.give_ups:
            yield "gave up by " + ", ".join(f"{rule} ({count:,})" for rule, count in result.give_ups.items())
        if result.unfinished and not result.server:  # steady traffic always has calls under way
            yield f"{result.unfinished:,} had not ended when the run stopped at {spell(self.workload.until)}"


def _cells(result: Result) -> dict[str, str]:
    """A row of the table, by column."""
    attempts = {"attempts": f"{result.attempts:,}", "amplification": f"{result.amplification:.2f}x"}
    ends = {"succeeded": f"{result.succeeded:,}", "gave up": f"{result.gave_up:,}"}
    times = {"p50": _time(result.p50), "p99": _time(result.p99)}
    if (server := result.server) is None:
        return attempts | {"peak load": f"{result.peak_load:,}/s"} | ends | {"recovery": _time(result.recovery)} | times
    shares = {"failed": server.failed, "used": server.used, "fairness": server.fairness}
    use = {column: "-" if share is None else f"{share:.1%}" for column, share in shares.items()}
    return (
        {"attempts": attempts["attempts"]}
        | ends
        | use
        | {"latency": _time(server.latency)}
        | times
        | {"p99.9": _time(server.p999)}
    )


def _deployment(workload: Workload) -> str:
    where = "1 process" if workload.processes == 1 else f"{workload.processes:,} processes, each with its own gates"
    if isinstance(workload, Fleet):
        return f"Launched from {where}; a job that a gate refuses waits."
    if isinstance(workload, Traffic):
        return f"{counted(workload.workers, 'worker')} in {'each of ' * (workload.processes > 1)}{where}."
    if workload.driver == "call":
        return f"Calls from {where}; one that a budget or breaker refuses gives up."
    workers = f" with {counted(workload.workers, 'worker')}" if workload.workers else ""
    return f"A queue{workers} in {where}; an item that a gate refuses waits."


def _time(seconds: float | None) -> str:
    return "-" if seconds is None else spell(seconds)
