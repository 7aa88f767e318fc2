"""A policy's `env` table, which makes variables of any name set its keys."""

from collections.abc import Mapping

from holdoff.config import parts, sources
from holdoff.config.definition import KEYS, Definition
from holdoff.config.entries import ConfigEntry, unquoted
from holdoff.core import values
from holdoff.core.classify import ENDING, RETRIED
from holdoff.core.gate import ROLES
from holdoff.rules.built_in import BUILT_IN

Path = tuple[str, ...]


def read(table: ConfigEntry, env: Mapping[str, str], defined: Definition) -> list[ConfigEntry]:
    """The entries for those variables that are set. A misspelt path is refused even while its variable is unset."""
    targets = [(alias, path) for alias in table.children() for path in _paths(alias)]
    retyped = {values.fold(path[-2]) for _, path in targets if len(path) > 1 and values.fold(path[-1]) == "type"}
    policy, entries = table.path[: table.depth - 1], []
    for alias, path in targets:
        _check(alias, path, defined, retyped)
        if unquoted(env.get(alias.key, "")):
            entries.append(sources.variable(alias.key, env[alias.key], (*policy, *path), len(policy) + 1))
    return sources.types_first(entries)


def _paths(alias: ConfigEntry) -> list[Path]:
    paths = alias.parse(values.listed)
    if not all(isinstance(path, str) for path in paths):
        alias.refuse('expected the path of a setting, such as "total.retries", or a list of paths')
    return [tuple(part.strip() for part in path.split(".")) for path in paths]


def _check(alias: ConfigEntry, path: Path, defined: Definition, retyped: set[str]) -> None:
    """Refuse a path that leads to no setting. The settings of a `retyped` gate are not known until its type is."""
    _require(alias, path[:1], [key for key in KEYS if key not in ("extends", "env")])
    if (first := values.fold(path[0])) == "rules" or len(path) == 1:
        return
    if first == "gates" or first in ROLES:
        key, *rest = path[1:] if first == "gates" else path
        if (key := values.fold(key)) not in retyped and (rest or key not in defined.gate_layers):
            _require(alias, tuple(rest), _gate_keys(alias, key, defined))
    elif first in BUILT_IN:
        _require(alias, path[1:], list(parts.fields_of(BUILT_IN[first])))
    else:
        _require(alias, path[1:], [*ENDING, *RETRIED, "custom"] if first == "classify" else [])


def _gate_keys(alias: ConfigEntry, key: str, defined: Definition) -> list[str]:
    if key not in ROLES and (name := defined.shared_name(key)):
        alias.refuse(f"this policy shares the gate {name.value!r}, so it cannot change that gate's settings")
    layers = defined.gate_layers.get(key)
    sort = parts.typed_layers(key, layers)[0] if layers else parts.gate_type(key, alias)
    return [*sort.settings, *sort.other_keys]


def _require(alias: ConfigEntry, path: Path, valid: list[str]) -> None:
    if path and values.fold(path[0]) not in valid:
        alias.refuse(values.unknown("key", path[0], valid))
