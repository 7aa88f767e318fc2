"""Hold back every launch of a reconciler's work, until `holdoff resume` or for a time.

Attempts that are running go on, and are counted and cleaned up as usual. Work that waits for the pause uses
up no retry. The pause is kept in the store, so it holds for every replica, and survives a restart.

Examples:

  holdoff pause jobs.db --for 30m
  holdoff pause tasks.holdoff.example.com -n batch
"""

import argparse
import json
from math import inf

from holdoff import clock
from holdoff.cli.common import span
from holdoff.cli.stores.opening import add_store_arguments, with_store
from holdoff.cli.stores.view import View
from holdoff.core import values


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.add_argument("--for", dest="length", metavar="DURATION", help="end the pause by itself after this long")


def run(args: argparse.Namespace) -> int:
    args.length = inf if args.length is None else values.named("--for", values.positive_duration)(args.length)
    return with_store(args, _pause)


async def _pause(view: View, args: argparse.Namespace) -> int:
    until = (now := clock.current.utc()) + args.length
    for scope in await view.scopes():
        await view.pause(scope, until)
        fields = {**scope_fields(scope), "paused": True, **({} if until == inf else {"paused_until": until})}
        print(json.dumps(fields) if args.json else pause_in_words(scope, until, now))
    return 0


def pause_in_words(scope: str, until: float, now: float) -> str:
    return in_scope(scope, "paused until `holdoff resume`" if until == inf else f"paused for {span(until - now)}")


def in_scope(scope: str, text: str) -> str:
    return f"namespace {scope}: {text}" if scope else text


def scope_fields(scope: str) -> dict[str, str]:
    return {"namespace": scope} if scope else {}
