"""Carrying the gates that are in use over to an edited file, so that they keep their counts."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

from holdoff.config.entries import ConfigError
from holdoff.core.gate import label
from holdoff.core.masking import described
from holdoff.gates.protocol import Gate, retune, settings_of

Identity = tuple[str, ...]


def carry_over(in_use: Mapping[Identity, Any], fresh: Mapping[Identity, Any]) -> dict[Identity, Any]:
    """For each fresh gate, the one to use: the old one with the new settings, or else the fresh one itself.

    If a gate raises as it takes its settings, every gate gets its old ones back, and this raises `ConfigError`.
    """
    kept = {identity: in_use[identity] for identity, new in fresh.items() if _can_become(in_use.get(identity), new)}
    changes = [(old, fresh[identity]) for identity, old in kept.items() if isinstance(old, Gate)]
    # Plug-ins go first, since only they may raise, and a slot that a wider limit has handed out cannot be taken back.
    _retune_all(sorted(changes, key=lambda change: type(change[0]).__module__.startswith("holdoff.")))
    return {**fresh, **kept}


def _can_become(old: Any, new: Any) -> bool:
    if old is new or type(old) is not type(new):
        return False
    # An AsyncLimiter's settings are fixed.
    return isinstance(old, Gate) or (old.max_rate, old.time_period) == (new.max_rate, new.time_period)


def _retune_all(changes: Iterable[tuple[Gate, Gate]]) -> None:
    undo: list[tuple[Gate, dict[str, Any]]] = []
    for gate, new in changes:
        try:
            before = settings_of(gate)
            retune(gate, settings_of(new))
            undo.append((gate, before))
        except Exception as error:
            for changed, settings in reversed(undo):
                with contextlib.suppress(Exception):
                    retune(changed, settings)
            raise ConfigError(f"the gate {label(gate)} raised {described(error)} at its new settings") from error
