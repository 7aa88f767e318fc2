"""Prove that a policy stops retrying, or show how it can loop for ever.

The check assumes the worst case: any failure at any time, with or without progress, and the
shortest waits that jitter allows. With no POLICY, it checks every policy in the file. With no
file either, it checks the policies shipped with holdoff.

The exit status is 1 if a policy can retry for ever and its `endless` setting does not allow
that, or if it can exceed --max-attempts. Warnings do not change the status.

Examples:

  holdoff check retry.toml --max-attempts 1001
  holdoff check flyte-backend --witness worst.jsonl
  holdoff check --layers grpc,flyte-backend
"""

import argparse
import json
import os
import sys

import attrs

from holdoff.analysis.check.check import analyse, enforce_max_attempts
from holdoff.analysis.check.layers import stack
from holdoff.analysis.check.patterns import newly_retried
from holdoff.analysis.check.report import Report, as_data, as_text
from holdoff.analysis.trace import format_event
from holdoff.cli.common import add_config_option
from holdoff.config.catalog import Catalog
from holdoff.config.load import locate, open_catalog
from holdoff.config.sources import shipped_names
from holdoff.core import values

MAX_WITNESS = 5_000_000  # attempts; about a gigabyte


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "policies",
        metavar="POLICY",
        nargs="*",
        help="a policy's name, a .toml policy file, or a .json gRPC service config",
    )
    add_config_option(parser)
    parser.add_argument("--max-attempts", metavar="N", help="fail if a policy can make more than N attempts")
    parser.add_argument(
        "--layers",
        metavar="OUTER,INNER",
        action="append",
        default=[],
        help="count the calls that reach the service when these policies are nested; may be repeated",
    )
    parser.add_argument(
        "--witness",
        metavar="FILE",
        help="write one policy's worst-case run, for `holdoff replay --jitter min`; - is standard output",
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object, keyed by policy name")


def run(args: argparse.Namespace) -> int:
    limit = (
        None if args.max_attempts is None else values.named("--max-attempts", values.positive_count)(args.max_attempts)
    )
    stacks = list(map(_layer_names, args.layers))
    names = [name for name in args.policies if not name.lower().endswith((".toml", ".json"))]
    files = [name for name in args.policies if name not in names]
    paths = list(dict.fromkeys(files if args.config is None else [args.config, *files])) or [locate(None, None)[0]]

    reports: dict[str, Report] = {}
    for path in paths:
        for report in _check_file(path, names, stacks):
            reports[f"{path}:{report.name}" if len(paths) > 1 else report.name] = enforce_max_attempts(report, limit)
    if args.witness is not None:
        _write_witness(args.witness, reports, paths)
    if args.json:
        text = json.dumps({key: as_data(report) for key, report in reports.items()}, indent=2, allow_nan=False)
    else:
        text = "\n".join(as_text(report, key) for key, report in reports.items())
    print(text, file=sys.stderr if args.witness == "-" else sys.stdout)
    return 0 if all(report.ok for report in reports.values()) else 1


def _layer_names(text: str) -> list[str]:
    names = [name.strip() for name in text.split(",")]
    if len(names) < 2 or not all(names):
        raise ValueError(f"--layers: {values.shown(text)} is not two or more policies, such as sdk,backend")
    return names


def _check_file(path: str | None, names: list[str], stacks: list[list[str]]) -> list[Report]:
    # A policy that the loader would refuse as endless is the one most worth analysing.
    catalog = open_catalog(path, None, allow_endless=True)
    names = [*names, *(name for layers in stacks for name in layers)] or catalog.names()
    if not names and path is not None:
        raise ValueError(f"{path}: has no policies; each is a table such as [policy.NAME]")
    by_name = {values.fold(name): _check_policy(catalog, name) for name in names or shipped_names()}
    stacked = [
        stack([catalog.build(name)[0] for name in layers], [by_name[values.fold(name)] for name in layers])
        for layers in stacks
    ]
    return [*by_name.values(), *stacked]


def _check_policy(catalog: Catalog, name: str) -> Report:
    policy, definition = catalog.build(name)
    declared = definition.declared_endless()
    if isinstance(declared, bool):
        declared = policy.endless if declared else frozenset()
    for kind in sorted(declared - policy.endless):  # the loader refuses these, so they must not pass here
        definition.options["endless"].refuse(values.unknown("kind", kind, policy.endless))
    report = analyse(policy, declared)
    return attrs.evolve(report, warnings=(*newly_retried(policy, definition), *report.warnings))


def _write_witness(target: str, reports: dict[str, Report], sources: list[str | None]) -> None:
    if len(reports) > 1:
        raise ValueError(f"--witness writes the run of only one policy; name one of {', '.join(reports)}")
    (report,) = reports.values()
    events = report.witness()
    if (report.witness_attempts or 0) > MAX_WITNESS:
        raise ValueError(f"--witness: a run of {report.witness_attempts:,} attempts is too long to write")
    lines = (format_event(at, event) + "\n" for at, event in events)
    if target == "-":
        sys.stdout.writelines(lines)
        return
    if os.path.exists(target) and any(source and os.path.samefile(source, target) for source in sources):
        raise ValueError(f"--witness: {target} is the policy file, which would be overwritten")
    with open(target, "w", encoding="ascii") as file:
        file.writelines(lines)
