"""What `revive` and `abort` share: changing records by compare and swap, and saying what became of each."""

import argparse
import json
from collections.abc import Callable

from holdoff.analysis.status import phase_of
from holdoff.cli.common import print_error
from holdoff.cli.stores.opening import FINDING
from holdoff.cli.stores.view import NoSuchKey, View
from holdoff.core.masking import printable
from holdoff.core.state import State, StateError
from holdoff.drivers.reconciler import records


class Changer:
    """Applies `change` to keys, and reports each with `verb`. `change` returns its argument if it does not apply."""

    def __init__(self, view: View, args: argparse.Namespace, verb: str, change: Callable[[State], State]) -> None:
        self._view, self._verb, self._change = view, verb, change
        self._is_json, self._is_dry_run = args.json, args.dry_run
        self.status = 0

    async def change_all(self, typed: list[str]) -> None:
        """Change these keys. All are looked up first, so that nothing changes if one is mistyped."""
        keys = []
        for each in typed:
            try:
                keys.append((await self._view.find(each))[0])
            except NoSuchKey as error:
                print_error(f"{error}, so nothing was {self._verb}")
                self.status = FINDING
        for key in () if self.status else dict.fromkeys(keys):
            await self.change(key)

    async def change(self, key: str) -> None:
        was, applies = "deleted", False

        def change(state: State) -> State:
            nonlocal was, applies
            after = self._change(state)
            was, applies = phase_of(state), after is not state
            return state if self._is_dry_run else after

        try:
            is_changed = await records.update(self._view.store, key, change)
        except StateError as error:
            return self.pass_over_damaged(key, error)
        if applies and not (is_changed or self._is_dry_run):
            was, applies = "deleted", False  # between the load and the save
        if not applies:
            self.status = FINDING
        said = f"not {self._verb}, as its phase is {was}"
        if applies:
            said = f"would be {self._verb}" if self._is_dry_run else self._verb
        return self._say(key, said, {self._verb: applies, "was": was})

    def pass_over_damaged(self, key: str, error: StateError) -> None:
        self.status = FINDING
        problem = str(error).removeprefix(f"key {key!r}: ")
        self._say(key, f"not {self._verb}: {problem}", {self._verb: False, "was": "damaged", "error": problem})

    def _say(self, key: str, text: str, fields: dict[str, object]) -> None:
        if self._is_json:
            print(json.dumps({"key": key, **fields, **({"dry_run": True} if self._is_dry_run else {})}))
        else:
            print(printable(f"{self._view.short(key)}: {text}"))


def add_change_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--reason", metavar="TEXT", default="", help="a note to keep in the key's history")
    parser.add_argument("--dry-run", action="store_true", help="show what would change, without changing it")
