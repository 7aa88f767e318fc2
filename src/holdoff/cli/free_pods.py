"""Remove the finalizer holdoff/count from stranded Kubernetes pods, when no operator is left to do it.

A pod is stranded if its owner, its owner's definition or its namespace is deleted. No pod is deleted or stopped.

Example:

  holdoff free-pods --namespace team-a
"""

import argparse
import asyncio
import json


def add_arguments(parser: argparse.ArgumentParser) -> None:
    where = parser.add_mutually_exclusive_group(required=True)
    where.add_argument("-n", "--namespace")
    where.add_argument("-A", "--all-namespaces", action="store_true")
    parser.add_argument("--all", action="store_true", help="also those whose owner lives; their ends may go uncounted")
    parser.add_argument("--dry-run", action="store_true", help="list them, and change nothing")
    parser.add_argument("--kubeconfig", metavar="FILE", help="default: $KUBECONFIG, or ~/.kube/config")
    parser.add_argument("--context", help="default: the current one")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each pod")


def run(args: argparse.Namespace) -> int:
    if args.namespace == "":
        raise ValueError("--namespace is empty")
    asyncio.run(_free(args))
    return 0


async def _free(args: argparse.Namespace) -> None:
    from holdoff.adapters import kubernetes  # an extra, which --help does not need

    count, verb = 0, "would free" if args.dry_run else "freed"
    async with await kubernetes.connect(args.kubeconfig, args.context) as client:
        async for pod, why in kubernetes.free_pods(client, args.namespace, every=args.all, dry_run=args.dry_run):
            print(json.dumps({"pod": pod, "reason": why}) if args.json else f"{verb} {pod}: {why}")
            count += 1
    if not count and not args.json:
        print("no pod is stranded")
