"""The `holdoff` command. Each subcommand is a module with `add_arguments(parser)` and `run(args)`."""

import argparse
import contextlib
import importlib
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

from holdoff import __version__
from holdoff.cli.common import print_error
from holdoff.core.masking import described, masked

BAD_INPUT = 2
_COMMANDS = {
    "check": "prove that a policy stops retrying, or show how it can loop",
    "explain": "describe a policy, and where each setting came from",
    "schema": "print a JSON Schema of the policy file, for editors",
    "simulate": "compare policies under a simulated outage or load",
    "replay": "show what a policy decides for a recorded list of events",
    "run": "run a command, and restart it under a policy when it fails",
    "status": "list a reconciler's work: what is retrying, since when, and why",
    "history": "show the recent attempts of one piece of a reconciler's work",
    "pause": "hold back every launch, while running attempts go on",
    "resume": "end a pause",
    "retry": "end the wait before a retry",
    "revive": "restart work that a reconciler has given up on",
    "abort": "make a reconciler give up on a piece of work",
    "prune": "remove the records of work that ended long ago",
    "free-pods": "remove holdoff's finalizer from pods when no operator is left to do it",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(masked(message))  # it quotes arguments, and one may be a URL with a password


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or else the process's own. Only in that case may it end the process by SIGINT."""
    try:
        return _run(sys.argv[1:] if argv is None else list(argv))
    except KeyboardInterrupt:
        if argv is None and os.name == "posix":
            _die_of_sigint()
        return 128 + signal.SIGINT


def _die_of_sigint() -> None:
    """End the process by SIGINT. A shell stops its loop or script for that, but not for a status of 130."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with contextlib.suppress(OSError, AttributeError):  # it may be a broken pipe, or closed
        sys.stdout.flush()
    signal.raise_signal(signal.SIGINT)


def _run(argv: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _Parser(
        prog="holdoff",
        description="Check, explain and simulate retry policies, and inspect the work that runs under them.",
        epilog="The exit status is 0 for success, 1 if the command found a problem, and 2 for bad input."
        " Run `holdoff COMMAND --help` for a command's options and examples.",
    )
    parser.add_argument("--version", action="version", version=f"holdoff {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        subparser = commands.add_parser(name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter)
        if argv[:1] == [name]:  # only the command in use is imported
            command = importlib.import_module(f"holdoff.cli.{name.replace('-', '_')}")
            subparser.description = command.__doc__
            command.add_arguments(subparser)
    args = parser.parse_args(argv)
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: print_error(f"warning: {message}")
            status = int(command.run(args))
            if sys.stdout is not None:  # it may have been closed
                sys.stdout.flush()
            return status
    except BrokenPipeError:  # `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except OSError as error:
        print_error(f"{error.filename}: {error.strerror}" if error.filename else str(error))
    except (ValueError, ModuleNotFoundError) as error:
        print_error(str(error))
    except Exception as error:
        print_error(f"unexpected {described(error)}")
    return int(getattr(command, "BAD_INPUT", BAD_INPUT))
