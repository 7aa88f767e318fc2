"""Tells a key's attempts from those of other work that has had its name, with a launcher that lists its attempts.

Such a launcher keeps a key for one incarnation at a time, and is given each key as an `Incarnation`. Two rules keep
work safe. An attempt is stopped as a stray only if its record, read *after* it was listed, is gone or names another
incarnation. And one that was launched for another store is never stopped.
"""

import secrets

from holdoff import telemetry
from holdoff.core import values
from holdoff.core.masking import printable
from holdoff.core.state import State, StateError
from holdoff.drivers.reconciler import records
from holdoff.drivers.reconciler.ports import Incarnation, KeyAttempts, Launcher, Store, Stored, async_method

_CURE = "To stop such an attempt, await launcher.discard(key, through=None) until it returns True"


class Incarnations:
    def __init__(self, store: Store, launcher: Launcher) -> None:
        self._store, self._launcher = store, launcher
        self._list = async_method(launcher, "list_attempts")
        self._identify = self._list and async_method(store, "identity")
        self._identity: str | None = None

    @property
    def can_sweep(self) -> bool:
        """Whether a listing says which attempts are this store's."""
        return self._identify is not None

    async def load(self, key: str) -> Stored | None:
        stored = await self._store.load(key)
        if self._identify is not None:
            self._identity = await self._identify()  # each time, since the store may have been replaced
        return stored

    def new(self, stored: Stored, state: State, now: float) -> State | None:
        """A state to save first, if the store's versions may not tell this incarnation from every other."""
        if stored.data is not None or self._list is None or self._identify is not None:
            return None
        return records.amended(state, now, incarnation=secrets.token_hex(8))

    def named(self, key: str, state: State) -> str:
        """The key as the launcher is given it."""
        return key if self._list is None else Incarnation(key, records.incarnation(state), self._identity)

    async def attempts_of(self, key: str) -> KeyAttempts | None:
        return None if self._list is None else next(iter(await self._list(key)), None)

    def is_foreign(self, found: KeyAttempts) -> bool:
        """Whether another store may still want it. What was discarded is only a fence, and anyone may clear it."""
        return found.key.store != self._identity and found.has_attempt

    def refusal(self, found: KeyAttempts) -> StateError:
        if found.key.store is not None:
            owner = f"the store {printable(found.key.store)}"
        elif found.key.id is None:
            owner = "an earlier holdoff, which noted no store. The key may have been deleted and added again since"
        else:
            owner = "another store"
        return StateError(
            f"key {str(found.key)!r} is left alone: the launcher has its attempt {found.last} from {owner}."
            f" Check that this is the right store. {_CURE}"
        )

    async def check_owner(self, key: str, state: State) -> None:
        """Records from before there were incarnations all look alike, so only the store's token tells whose work is."""
        if self._identity is None or records.incarnation(state) is not None:
            return
        found = await self.attempts_of(key)
        if found is None or not found.has_attempt or found.key.id is not None or found.key.store is None:
            return
        if _token_in(found.key.store) != _token_in(self._identity):
            raise self.refusal(found)

    async def clear_away(self, found: KeyAttempts) -> bool:
        """Discard listed attempts unless a record claims them. False while they are stopping."""
        stored = await self.load(key := str(found.key))
        if found.key.store is not None and self.is_foreign(found):  # the store was replaced since the listing
            raise self.refusal(found)
        if stored is not None and records.incarnation(records.state_of(key, stored)) == found.key.id:
            return True
        # In this store's name, the launcher spares an attempt that another store has launched since the listing.
        named = found.key if found.has_attempt else Incarnation(key, found.key.id, self._identity)
        return await self._launcher.discard(named, through=None)

    async def clear_deleted(self, key: str) -> bool:
        """Discard the attempts of a key that has no record. False while they are stopping."""
        if (found := await self.attempts_of(key)) is None:
            return await self._launcher.discard(self.named(key, State()), through=None)
        if found.key.store is not None and found.key.store != self._identity:
            if found.has_attempt:
                raise self.refusal(found)
            return True
        return await self.clear_away(found)

    async def survey(self) -> list[KeyAttempts]:
        """All that the launcher has for this store. Raises `StateError` if the store has taken another's place."""
        identity = await self._identify()
        listed: list[KeyAttempts] = await self._list()
        others: dict[str, list[str]] = {}
        for found in listed:
            if found.has_attempt and found.key.store not in (None, identity):
                others.setdefault(str(found.key.store), []).append(str(found.key))
        for store, keys in others.items():
            if _place_in(store) == _place_in(identity):
                raise StateError(
                    f"the store {printable(_place_in(store))} has been replaced, and the launcher still has attempts"
                    f" from the old one, for {values.shown(sorted(keys))}. Put the old store back, or a backup that"
                    f" was made of it since its schema was upgraded. {_CURE}"
                )
            said = "the launcher has attempts from the store %s, which are left alone: %s"
            telemetry.logger.warning(said, printable(store), values.shown(sorted(keys)))
        unsigned = [str(found.key) for found in listed if found.has_attempt and found.key.store is None]
        if orphans := [key for key in unsigned if await self._store.load(key) is None]:
            said = "the launcher has attempts with no record, which are left alone since they name no store: %s. %s"
            telemetry.logger.warning(said, values.shown(sorted(orphans)), _CURE)
        return [found for found in listed if found.key.store == identity]


def _place_in(identity: str) -> str:
    return identity.rpartition("#")[0] or identity


def _token_in(identity: str) -> str:
    return identity.rpartition("#")[2]
