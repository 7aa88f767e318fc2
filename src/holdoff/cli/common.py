"""What the subcommands share."""

import argparse
import io
import sys

from holdoff.core.masking import printable


def print_error(message: str) -> None:
    print(f"holdoff: {printable(message)}", file=sys.stderr)


def add_policy_argument(parser: argparse.ArgumentParser) -> None:
    policy_help = "the name of a policy in the --config file, or of one shipped with holdoff, such as grpc"
    parser.add_argument("policy", metavar="POLICY", help=policy_help)


def add_config_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--config", metavar="FILE", help="the policy file (default: $HOLDOFF_CONFIG, if it is set)")


def add_cluster_options(options: argparse._ActionsContainer) -> None:
    kubeconfig_help = "the kubeconfig to use (default: $KUBECONFIG, ~/.kube/config, or the pod's service account)"
    options.add_argument("--kubeconfig", metavar="FILE", help=kubeconfig_help)
    options.add_argument("--context", metavar="NAME", help="the kubeconfig context to use (default: the current one)")


def standard_input() -> io.BufferedReader:
    """What `-` stands for. Closing it leaves the descriptor open."""
    if sys.stdin is None:
        raise ValueError("- stands for standard input, which is closed")
    return open(sys.stdin.fileno(), "rb", closefd=False)
