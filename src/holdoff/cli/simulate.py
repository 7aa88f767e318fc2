"""Run policies and their gates in virtual time, and compare them side by side.

The workload is clients against a service that has a capacity and an outage, or with --fleet,
jobs that crash and are preempted. Times are written like 250ms or 1m30s, and rates like 100/s or 2/d.

Examples:

  holdoff simulate grpc flyte-sdk
  holdoff simulate --config retry.toml old new --clients 100000 --processes 50 --plot outage.png
  holdoff simulate --fleet flyte-backend kubernetes-pod --preemption-rate 1/h --broken 1%
"""

import argparse
import contextlib
import json
import shutil
import sys
from collections.abc import Callable, Iterator
from typing import Any

import attrs

from holdoff.analysis.simulate.simulation import simulate
from holdoff.analysis.simulate.workloads import DAY, Fleet, Outage, Workload
from holdoff.cli.common import add_config_option, print_error
from holdoff.config.load import open_catalog
from holdoff.core import values

_OUTAGE, _FLEET = attrs.fields_dict(Outage), attrs.fields_dict(Fleet)
_SPELLINGS: dict[str, Callable[[Any], str]] = {"TIME": values.spell, "RATE": lambda rate: f"{rate * DAY:g}/d"}
_BAR_WIDTH = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [POLICY ...] [options]"
    parser.add_argument(
        "policies", metavar="POLICY", nargs="*", help="policies of the file, or shipped ones (default: all of the file)"
    )
    add_config_option(parser)
    parser.add_argument("--fleet", action="store_true", help="simulate a fleet of jobs, not an outage")
    parser.add_argument("--seed", metavar="N", default=0, help="another seed gives other arrivals and jitter")
    parser.add_argument("--plot", metavar="FILE", help="draw the load to a .png or .svg file (needs the extra: plot)")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    outage, fleet, both = map(parser.add_argument_group, ("an outage", "a fleet (with --fleet)", "clients and jobs"))
    for name, field in (_OUTAGE | _FLEET).items():
        group = outage if name not in _FLEET else fleet if name not in _OUTAGE else both
        text = (field.metadata["doc"] + _defaults(name)).replace("%", "%%")
        group.add_argument(_option(name), metavar=field.metadata["metavar"], help=text)


def run(args: argparse.Namespace) -> int:
    try:
        workload, seed = _workload(args), values.named("seed", values.count)(args.seed)
    except values.SettingError as error:
        raise ValueError(f"{_option(error.setting)}: {error.problem}") from None
    # A policy that can run for ever is allowed here: seeing it do so is the point, and `until` ends the run.
    catalog = open_catalog(args.config, None, allow_endless=True)
    if not (names := args.policies or catalog.names()):
        raise ValueError("name the policies to simulate, as in: holdoff simulate grpc flyte-sdk")
    policies = [catalog.build(name)[0] for name in names]
    if args.plot is not None:
        from holdoff.analysis.simulate.plot import format_of

        format_of(args.plot)
    with _progress_bar() as show:
        simulation = simulate(*policies, workload=workload, seed=seed, on_progress=show)
    print(json.dumps(simulation.to_dict()) if args.json else simulation, flush=True)
    options = "--crash-error or --preemption-error" if args.fleet else "--error"
    for name, result in simulation.results.items():
        for warning in result.warnings:
            print_error(f"warning: {name} {warning}; {options} sets another failure")
    if args.plot is not None:
        simulation.plot(args.plot)
    return 0


def _workload(args: argparse.Namespace) -> Workload:
    given = {name: getattr(args, name) for name in _OUTAGE | _FLEET if getattr(args, name) is not None}
    for name in given:
        if name not in (_FLEET if args.fleet else _OUTAGE):
            raise values.SettingError(name, "belongs to an outage, not to --fleet" if args.fleet else "needs --fleet")
    return Fleet(**given) if args.fleet else Outage(**given)


def _option(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def _defaults(setting: str) -> str:
    shown = dict.fromkeys(
        _SPELLINGS.get(field.metadata["metavar"], str)(field.default)
        for field in (_OUTAGE.get(setting), _FLEET.get(setting))
        if field is not None and isinstance(field.default, int | float | str)
    )
    return f" Default: {', or for a fleet '.join(shown)}." if shown else ""


@contextlib.contextmanager
def _progress_bar() -> Iterator[Callable[[str, float], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    shown = ""

    def show(name: str, share: float) -> None:
        nonlocal shown
        line = f"[{'#' * int(share * _BAR_WIDTH):<{_BAR_WIDTH}}] {int(share * 100):3}% {name}"
        line = line[: shutil.get_terminal_size().columns - 1]  # a line that wraps cannot be drawn over
        if line != shown:
            print(f"\r{line:<{len(shown)}}", end="", file=sys.stderr, flush=True)
            shown = line

    try:
        yield show
    finally:
        print(f"\r{'':<{len(shown)}}\r", end="", file=sys.stderr, flush=True)
