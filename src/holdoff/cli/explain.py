"""Say what a policy does: its kinds, rules, waits and gates, and where each setting came from.

Examples:

  holdoff explain flyte-backend
  holdoff explain enqueue --config retry.toml --error INTERNAL --message "already exists"
  holdoff explain flyte-backend --state task.json
"""

import argparse
import json

from holdoff.analysis.explain.explain import explain
from holdoff.cli.common import add_config_option
from holdoff.cli.state_file import read_piped_state, read_state


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("policy", metavar="POLICY", help="a policy of the file, or a shipped one")
    add_config_option(parser)
    error_help = "say which pattern matches a code such as http:503, and why; its causes may follow, after commas"
    parser.add_argument("--error", metavar="CODE", help=error_help)
    parser.add_argument("--message", metavar="TEXT", default="", help="the message of that error")
    parser.add_argument(
        "--state", metavar="FILE", help="say how near this record is to each limit; - is standard input"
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
