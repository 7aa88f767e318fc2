"""Make a reconciler give up on work. The controller stops any running attempt. `holdoff revive` undoes this.

The exit status is 1 if a key does not exist, has already ended, or has a damaged record.

Example:

  holdoff abort jobs.db nightly-export --reason "it writes to the wrong bucket"
"""

import argparse

from holdoff import clock
from holdoff.cli.changing import Changer, add_change_arguments
from holdoff.cli.stores.opening import add_store_arguments, with_store
from holdoff.cli.stores.view import View
from holdoff.drivers.reconciler import records


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    parser.add_argument("keys", metavar="KEY", nargs="+", help="the keys of the work to give up on")
    add_change_arguments(parser)


def run(args: argparse.Namespace) -> int:
    return with_store(args, _abort)


async def _abort(view: View, args: argparse.Namespace) -> int:
    changer = Changer(
        view, args, "aborted", lambda state: records.abort_requested(state, clock.current.utc(), args.reason)
    )
    await changer.change_all(args.keys)
    return changer.status
