"""Restart work that was given up or aborted. Its counts are cleared, and the controller launches it again.

The exit status is 1 if a key does not exist or has not given up, if a stored record is damaged,
or if no key matches --code.

Examples:

  holdoff revive jobs.db nightly-export --reason "the disk has room again"
  holdoff revive tasks.holdoff.example.com -A --code pod:ImagePullBackOff --dry-run
"""

import argparse
import functools
from collections.abc import Callable

from holdoff import clock
from holdoff.analysis.status import phase_of
from holdoff.cli.changing import Changer, add_change_arguments
from holdoff.cli.common import print_error
from holdoff.cli.stores.opening import FINDING, add_optional_keys, add_store_arguments, with_store
from holdoff.cli.stores.view import View
from holdoff.core import pattern, values
from holdoff.core.classify import Classify, matcher_of
from holdoff.core.state import State, StateError
from holdoff.drivers.reconciler import claims, records


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_store_arguments(parser)
    add_optional_keys(parser, "keys", metavar="KEY", nargs="+", default=[], help="the keys of the work to restart")
    code_help = "instead of keys, revive all work whose failure matches a pattern such as http:5xx; may be repeated"
    parser.add_argument("--code", metavar="PATTERN", action="append", help=code_help)
    add_change_arguments(parser)
    disown_help = "let any machine run the work; use it when the machine that last ran it is gone for good"
    parser.add_argument("--disown", action="store_true", help=disown_help)


def run(args: argparse.Namespace) -> int:
    if bool(args.keys) == bool(args.code):
        raise ValueError("give either keys or --code PATTERN")
    return with_store(args, functools.partial(_revive, _gave_up_on(args.code) if args.code else lambda state: True))


async def _revive(is_chosen: Callable[[State], bool], view: View, args: argparse.Namespace) -> int:
    def revived(state: State) -> State:
        # Asked again here, since the key may have changed since it was listed.
        revive = claims.disowned if args.disown else records.revived
        return revive(state, clock.current.utc(), args.reason) if is_chosen(state) else state

    changer, has_match = Changer(view, args, "revived", revived), False
    if args.keys:
        await changer.change_all(args.keys)
        return changer.status
    async for key, record, _ in view.records():
        if isinstance(record, StateError):
            changer.pass_over_damaged(key, record)
        elif is_chosen(record):
            has_match = True
            await changer.change(key)
    if not has_match:
        print_error(f"no key has given up on {' or '.join(args.code)}")
    return changer.status if has_match else FINDING


def _gave_up_on(texts: list[str]) -> Callable[[State], bool]:
    """A test for work that gave up on one of these patterns. Aborted work never passes: it is revived only by key."""
    patterns = [values.named("--code", pattern.parse)(text) for text in texts]
    matcher, takes_all = matcher_of(Classify(custom={"chosen": patterns})), "*" in map(str, patterns)

    def is_chosen(state: State) -> bool:
        if phase_of(state) != "gave_up":
            return False
        links = state.decision.failure.chain() if state.decision.failure else ()
        return takes_all or any(matcher.kind(link) == "chosen" for link in links)

    return is_chosen
