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
    "abort": "give up on keys of a store",
    "check": "prove that policies end, or show the loop",
    "explain": "say what a policy does, and where each setting came from",
    "free-pods": "remove holdoff's finalizer from Kubernetes pods that no operator will free",
    "history": "show the recent attempts of a key of a store",
    "replay": "feed a history of events to a policy, and print its decisions",
    "revive": "undo give-ups in a store",
    "run": "supervise a command under a policy",
    "schema": "print a JSON Schema of the policy file",
    "simulate": "compare policies on thousands of clients, in virtual time",
    "status": "say what is retrying in a store, for how long, and why",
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
    """A shell stops its loop or script only if the command died of the signal. A status of 130 is not enough."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with contextlib.suppress(OSError, AttributeError):  # it may be a broken pipe, or closed
        sys.stdout.flush()
    signal.raise_signal(signal.SIGINT)


def _run(argv: list[str]) -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    parser = _Parser(
        prog="holdoff",
        description="Retry and backoff policies for controllers.",
        epilog="Exit status: 0 for success, 1 for a finding, 2 for bad input. `holdoff COMMAND --help` says more.",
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
