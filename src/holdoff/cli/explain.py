"""Describe a policy: which failures it retries, how often, how long it waits, and what limits its load.

Each setting is shown with the file or environment variable that it came from.

Examples:

  holdoff explain flyte-backend
  holdoff explain enqueue --config retry.toml --error INTERNAL --message "already exists"
  holdoff explain flyte-backend --state task.json
"""

import argparse
import json

from holdoff.analysis.explain.explain import explain
from holdoff.cli.common import add_config_option, add_policy_argument
from holdoff.cli.state_file import read_piped_state, read_state


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_policy_argument(parser)
    add_config_option(parser)
    error_help = "show how an error code such as http:503 is classified; list its causes after it, with commas"
    parser.add_argument("--error", metavar="CODE", help=error_help)
    parser.add_argument("--message", metavar="TEXT", default="", help="the message that goes with --error")
    parser.add_argument(
        "--state", metavar="FILE", help="show how much of each limit this saved state has used; - is standard input"
    )
    parser.add_argument("--json", action="store_true", help="print one JSON object")


def run(args: argparse.Namespace) -> int:
    if args.message and args.error is None:
        raise ValueError("--message needs --error CODE")
    state = None
    if args.state is not None:
        state = read_piped_state() if args.state == "-" else read_state(args.state)
    explanation = explain(args.policy, config=args.config, error=args.error, message=args.message, state=state)
    print(json.dumps(explanation.to_dict(), allow_nan=False) if args.json else explanation)
    return 0
