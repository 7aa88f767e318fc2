"""Restart work that was given up or aborted. Its counts are cleared, and the controller launches it again.

The exit status is 1 if a key does not exist or has not given up, if a stored record is damaged,
or if no key matches --code.

Examples:

  holdoff revive jobs.db nightly-export --reason "the disk has room again"
  holdoff revive tasks.holdoff.example.com -A --code pod:ImagePullBackOff --dry-run
"""

import argparse
import functools

from holdoff.cli import changing
from holdoff.core.state import State
from holdoff.drivers.reconciler import claims, records
from holdoff.drivers.reconciler.phases import phase_of


def add_arguments(parser: argparse.ArgumentParser) -> None:
    changing.add_arguments(parser, "revive")
    changing.add_reason_option(parser)
    disown_help = "let any machine run the work; use it when the machine that last ran it is gone for good"
    parser.add_argument("--disown", action="store_true", help=disown_help)


def run(args: argparse.Namespace) -> int:
    revive = functools.partial(claims.disowned if args.disown else records.revived, reason=args.reason)
    return changing.run(args, changing.Change("revived", "revived", revive, _gave_up, "has given up on"))


def _gave_up(state: State, now: float) -> bool:
    """Aborted work is revived only by its key."""
    return phase_of(state) == "gave_up"
