"""What the subcommands share."""

import argparse
import io
import sys

from holdoff.core.failure import printable


def print_error(message: str) -> None:
    print(f"holdoff: {printable(message)}", file=sys.stderr)


def add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="the policy file (default: $HOLDOFF_CONFIG, if it is set)")


def standard_input() -> io.BufferedReader:
    """What `-` stands for. Closing it leaves the descriptor open."""
    if sys.stdin is None:
        raise ValueError("- stands for standard input, which is closed")
    return open(sys.stdin.fileno(), "rb", closefd=False)
