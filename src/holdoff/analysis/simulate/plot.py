"""One panel for each policy, on the same scales: attempts over time, and how many of them failed."""

import io
import math
import operator
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Protocol

from holdoff import extras
from holdoff.analysis.simulate.result import Result
from holdoff.analysis.simulate.workloads import Fleet, Outage, Traffic, Workload, outage_end
from holdoff.core.values import spell

with extras.required("plot"):
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure  # not pyplot, which keeps global state and may want a screen
    from matplotlib.layout_engine import ConstrainedLayoutEngine

FORMATS = ("png", "svg")
# Blue and orange stay apart for readers who are colour-blind.
_SUCCEEDED, _FAILED, _RUNNING, _DOWN = "#1f6fb2", "#f0a35e", "#a9b4c0", "#e9e9ec"
_INK, _FAINT, _ALARM = "#1d1d22", "#5c5c66", "#b3261e"
_TITLE_WIDTH = 115  # characters
_UNITS = ((86400, "days"), (3600, "hours"), (60, "minutes"), (1, "seconds"))


class Plottable(Protocol):
    """What is drawn of a `Simulation`."""

    @property
    def workload(self) -> Workload: ...
    @property
    def interval(self) -> int: ...
    @property
    def results(self) -> Mapping[str, Result]: ...


def format_of(path: str | os.PathLike[str]) -> str:
    """The format for a plot's path. Raises if it could not be written, so that no long run is spent on it."""
    file = Path(path)
    if (suffix := file.suffix[1:].lower()) not in FORMATS:
        raise ValueError(f"{file}: a plot's name must end in .png or .svg")
    if not file.parent.is_dir():
        raise ValueError(f"{file}: there is no folder {file.parent}")
    return suffix


def save(simulation: Plottable, path: str | os.PathLike[str]) -> None:
    suffix, picture = format_of(path), io.BytesIO()
    draw(simulation).savefig(picture, format=suffix, dpi=150)
    Path(path).write_bytes(picture.getvalue())  # only now, so that a failure leaves the old picture


def draw(simulation: Plottable) -> Figure:
    workload, results = simulation.workload, simulation.results
    figure = Figure(figsize=(9, 1.2 + 1.6 * len(results)), layout=ConstrainedLayoutEngine(w_pad=0.12, h_pad=0.08))
    panels = figure.subplots(len(results), sharex=True, sharey=True, squeeze=False)[:, 0]
    span: float = simulation.interval * len(next(iter(results.values())).load)
    if isinstance(workload, Outage):
        span = max([span, *(outage_end(workload) + r.recovery for r in results.values() if r.recovery is not None)])
    unit, unit_name = next(pair for pair in _UNITS if span >= 4 * pair[0] or pair[0] == 1)
    peak = max(result.peak_load for result in results.values())
    for panel, (name, result) in zip(panels, results.items(), strict=True):
        _draw_load(panel, simulation, result, unit)
        panel.set_title(name, loc="left", fontweight="bold", fontsize=13, color=_INK, parse_math=False)
        panel.set_title(_summary(result), loc="right", fontsize=10.5, color=_FAINT)
        panel.spines[["top", "right"]].set_visible(False)
        panel.tick_params(colors=_FAINT)
        if isinstance(workload, Outage):
            _draw_service(panel, workload, result, unit, span)
            if workload.capacity <= 4 * peak:  # far above the load, it would flatten the rest
                panel.axhline(workload.capacity, color=_INK, linestyle="--", linewidth=0.8, label="capacity", zorder=4)
        if isinstance(workload, Traffic) and workload.quota:
            _draw_stages(panel, workload.quota, workload.until / unit, "quota")
        _draw_limits(panel, simulation, result, unit)
    if isinstance(workload, Traffic) and workload.quota:  # or the first burst would flatten the rest
        panels[0].set_ylim(0, min(panels[0].get_ylim()[1], 2.5 * max(workload.quota)))
    if isinstance(workload, Outage) and workload.backlog:  # room for the verdict, above a load that stays high
        panels[0].set_ylim(0, 1.25 * panels[0].get_ylim()[1])
    panels[-1].set_xlim(0, span * 1.02 / unit)
    panels[-1].set_xlabel(unit_name, color=_FAINT)
    what = f"launches in each {spell(simulation.interval)}" if isinstance(workload, Fleet) else "attempts a second"
    figure.supylabel(what, fontsize=10, color=_FAINT)
    title = str(workload) if len(str(workload)) <= _TITLE_WIDTH else str(workload).replace(". ", ".\n", 1)
    figure.suptitle(title, wrap=True, fontsize=11, color=_INK)
    keys = {label: key for axes in figure.axes for key, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(keys.values(), keys, loc="outside lower center", ncols=5, frameon=False)
    return figure


def _draw_load(panel: Axes, simulation: Plottable, result: Result, unit: int) -> None:
    per = 1 if isinstance(simulation.workload, Fleet) else simulation.interval
    edges = [n * simulation.interval / unit for n in range(len(result.load) + 1)]
    ended = list(map(operator.add, result.succeeded_load, result.failed_load))
    layers = [("succeeded", _SUCCEEDED, result.succeeded_load), ("failed", _FAILED, ended)]
    if any(other.unfinished and not other.server for other in simulation.results.values()):
        layers.append(("still running", _RUNNING, result.load))
    for depth, (label, color, counts) in enumerate(layers):  # each shows only above the one before
        panel.stairs([count / per for count in counts], edges, fill=True, color=color, label=label, zorder=3 - depth)


def _draw_limits(panel: Axes, simulation: Plottable, result: Result, unit: int) -> None:
    """A rate shares the scale of the load. Any other limit gets a scale of its own, on the right."""
    workload, right = simulation.workload, None
    for gate, limits in result.limits.items():
        times = [(n + 1) * simulation.interval / unit for n in range(len(limits))]
        heights = [math.nan if limit is None else limit for limit in limits]
        if gate.partition(".")[0] == "limiter":
            per = simulation.interval if isinstance(workload, Fleet) else 1
            panel.plot(times, [per * rate for rate in heights], color=_INK, linewidth=1.3, label="limit", zorder=5)
            continue
        if right is None:
            right = panel.twinx()
            right.set_ylabel("in flight", color=_ALARM)
            right.spines["top"].set_visible(False)
            if isinstance(workload, Traffic) and workload.slots:
                _draw_stages(right, workload.slots, workload.until / unit, "slots")
        right.plot(times, heights, color=_ALARM, linewidth=1.3, label=f"{gate} limit")
    if right is not None:
        right.set_ylim(bottom=0)


def _draw_stages(panel: Axes, heights: Sequence[float], until: float, label: str) -> None:
    edges = [until * n / len(heights) for n in range(len(heights) + 1)]
    panel.stairs(heights, edges, baseline=None, color=_ALARM, linestyle="--", linewidth=1.1, label=label, zorder=4)


def _draw_service(panel: Axes, outage: Outage, result: Result, unit: int, span: float) -> None:
    if outage.down_for and outage.down_at < span:
        panel.axvspan(
            outage.down_at / unit, min(outage_end(outage), 2 * span) / unit, color=_DOWN, label="service down", zorder=0
        )
    if result.recovery is not None:
        at, text, color = outage_end(outage) + result.recovery, f"recovered in {spell(result.recovery)}", _SUCCEEDED
        # Giving up on everyone is a quick way to recover, but not with a backlog, where new clients must succeed.
        if result.gave_up and not outage.backlog:
            text, color = f"{text}, but {result.gave_up:,} gave up", _ALARM
        panel.axvline(at / unit, ymax=0.95, color=color, linewidth=1.2, zorder=4)
        _annotate(panel, text, color, at / unit, on_the_left=at > 0.6 * span)
    elif outage.backlog and outage.down_for and outage_end(outage) + 1 < min(outage.spread, span):
        _annotate(panel, "did not recover", _ALARM, outage_end(outage) / unit, on_the_left=False)


def _annotate(panel: Axes, text: str, color: str, at: float, *, on_the_left: bool) -> None:
    panel.annotate(
        text,
        (at, 0.95),
        (-5 if on_the_left else 5, 0),
        xycoords=("data", "axes fraction"),
        textcoords="offset points",
        ha="right" if on_the_left else "left",
        va="top",
        fontsize=11,
        fontweight="bold",
        color=color,
    )


def _summary(result: Result) -> str:
    if server := result.server:
        used = "" if server.used is None else f"{server.used:.0%} used,  "
        return f"{used}{server.failed:.1%} of attempts failed,  {result.gave_up:,} gave up"
    parts = [f"{result.attempts:,} attempts", f"peak {result.peak_load:,}/s", f"{result.gave_up:,} gave up"]
    return ",  ".join(parts + [f"{result.unfinished:,} unfinished"] * bool(result.unfinished))
