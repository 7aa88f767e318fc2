"""One policy's layers, merged and built."""

from collections.abc import Callable, Mapping
from typing import Any

import attrs

from holdoff.config import parts, sources
from holdoff.config.entries import Entry
from holdoff.config.parts import Part
from holdoff.core import pattern, values
from holdoff.core.classify import ENDING, RETRIED, Classify
from holdoff.core.gate import ROLES
from holdoff.core.pattern import Pattern
from holdoff.core.policy import Policy
from holdoff.core.rule import Rule
from holdoff.rules.built_in import BUILT_IN

OPTIONS = ("attempt_timeout", "progress_timeout", "max_hint", "long_hint", "endless")
KEYS = ("extends", "classify", "rules", "env", *BUILT_IN, *ROLES, *OPTIONS)


@attrs.define
class Definition:
    """A policy as configured, which remembers where each setting was written. Layers are added weakest first."""

    name: str
    home: Entry  # blamed for what is no one setting's fault
    options: dict[str, Entry] = attrs.Factory(dict)
    patterns: dict[Pattern, tuple[str, Entry]] | None = None  # each with its kind; None without `classify`
    custom_kinds: set[str] = attrs.Factory(set)
    rule_layers: dict[str, tuple[type[Rule] | None, list[Entry]]] = attrs.Factory(dict)  # by folded name
    gate_layers: dict[str, list[Entry]] = attrs.Factory(dict)  # by role: a name alone, or an inline table's layers
    # Filled by `build`.
    rules: dict[str, Part] = attrs.Factory(dict)
    gates: dict[str, Part] = attrs.Factory(dict)

    def child(self, name: str, home: Entry) -> "Definition":
        return Definition(
            name,
            home,
            dict(self.options),
            None if self.patterns is None else dict(self.patterns),
            set(self.custom_kinds),
            {rule: (cls, list(layers)) for rule, (cls, layers) in self.rule_layers.items()},
            {role: list(layers) for role, layers in self.gate_layers.items()},
        )

    def add_layer(self, entries: list[Entry]) -> None:
        """Each entry stands at one of the policy's keys."""
        lists: list[tuple[str, Entry]] = []
        for entry in entries:
            key = entry.known_key(KEYS)
            if key in OPTIONS:
                _option(key, entry)
                self.options[key] = entry
            elif key in BUILT_IN:
                self._add_rule(entry)
            elif key in ROLES:
                self._add_gate(key, entry)
            elif key == "rules":
                for rule in entry.children():
                    self._add_rule(rule)
            elif key == "classify":
                self.patterns = self.patterns or {}
                lists += self._pattern_lists(entry)
        self._add_patterns(lists)

    def build(self, named_gate: Callable[[str, Entry], Part], *, allow_endless: bool = False) -> Policy:
        if self.patterns is None:
            self.home.refuse(
                "has no classify table, so it would retry nothing; add one, or extend a policy that has one"
            )
        for name, (cls, layers) in self.rule_layers.items():
            if cls is None:
                layers[-1].refuse(f"needs a type: one of {', '.join(BUILT_IN)}")
            self.rules[name] = parts.build_rule(name if name in BUILT_IN else layers[0].key, cls, layers)
        for role, layers in self.gate_layers.items():
            self.gates[role] = (
                named_gate(role, layers[0]) if _is_name(layers[0]) else parts.build_gate(role, "", layers, self.name)
            )
        kinds: dict[str, list[Any]] = {kind: [] for kind in (*ENDING, *RETRIED, *sorted(self.custom_kinds))}
        for found, (kind, _) in self.patterns.items():
            kinds[kind].append(found)
        custom = {kind: kinds.pop(kind) for kind in sorted(self.custom_kinds)}
        options = {key: _option(key, entry) for key, entry in self.options.items()}
        present = [part.value for part in (*self.rules.values(), *self.gates.values()) if part.value is not None]
        if allow_endless:
            options["endless"] = True
        with self.home.blamed():
            try:
                return Policy(Classify(**kinds, custom=custom), *present, name=self.name, **options)
            except values.SettingError as error:
                self._entry_for(error.setting).refuse(error.problem)

    def declared_endless(self) -> bool | frozenset[str]:
        return _option("endless", self.options["endless"]) if "endless" in self.options else False

    def gate_identity(self, role: str) -> tuple[str, ...]:
        """What makes a gate the same one after an edit: its name, or else the policy that it is written in."""
        first = self.gate_layers[role][0]
        return (role, values.fold(first.value)) if _is_name(first) else (role, "inline", values.fold(self.name))

    def _entry_for(self, setting: str) -> Entry:
        for name, part in self.rules.items():
            written = f"rules.{part.value.name}" if part.value else None
            if setting == written:
                return self.rule_layers[name][1][0]
            for key, entry in part.entries.items():
                if setting == f"{written}.{key}":
                    return entry
        return self.options.get(setting, self.home)

    def _add_rule(self, entry: Entry) -> None:
        name = values.fold(entry.key)
        cls, layers = self.rule_layers.get(name, (BUILT_IN.get(name), []))
        for child in entry.children() if entry.is_table else ():
            if values.fold(child.key) == "type" and (new := parts.rule_type(child)) is not cls:
                cls, layers = new, layers if cls is None else []  # another type's settings do not carry over
        self.rule_layers[name] = cls, [*layers, entry]

    def _add_gate(self, role: str, entry: Entry) -> None:
        layers = self.gate_layers.get(role, [])
        if layers and _is_name(layers[0]):
            if entry.is_variable and entry.is_table:
                shared = f"HOLDOFF_{role}__{values.fold(layers[0].value)}__{entry.path[-1]}".upper()
                entry.refuse(f"this policy shares the {role} {layers[0].value!r}; set {shared} instead")
            layers = []
        self.gate_layers[role] = [entry] if _is_name(entry) else [*layers, entry]

    def _pattern_lists(self, classify: Entry) -> list[tuple[str, Entry]]:
        lists = []
        for entry in classify.children():
            kind = values.fold(entry.key)
            if kind == "custom":
                for custom in entry.children():
                    with custom.blamed():
                        kind = values.fold(values.name(custom.key))
                    if kind in ENDING + RETRIED:
                        custom.refuse(f"{kind} is a built-in kind; write classify.{kind}")
                    self.custom_kinds.add(kind)
                    lists.append((kind, custom))
            elif kind in ENDING + RETRIED:
                lists.append((kind, entry))
            else:
                problem = values.unknown("kind", entry.key, ENDING + RETRIED)
                entry.refuse(f"{problem} (a kind of your own goes under classify.custom)")
        return lists

    def _add_patterns(self, lists: list[tuple[str, Entry]]) -> None:
        """A list replaces its kind's patterns, and takes each of them from any kind that had it."""
        layer: dict[Pattern, tuple[str, Entry]] = {}
        for kind, entry in lists:
            for found in entry.as_list().parse(lambda value: list(map(pattern.parse, values.listed(value)))):
                assert isinstance(found, Pattern)
                if layer.setdefault(found, (kind, entry))[0] != kind:
                    entry.refuse(f"'{found}' is also listed under {layer[found][0]}")
        if self.patterns is not None:
            replaced = {kind for kind, _ in lists}
            self.patterns = {found: had for found, had in self.patterns.items() if had[0] not in replaced} | layer


def aliases(table: Entry, env: Mapping[str, str]) -> list[Entry]:
    """The entries that an `env` table makes of the variables that are set."""
    entries = []
    for alias in table.children():
        for path in alias.parse(values.listed):
            if not isinstance(path, str):
                alias.refuse('expected the path of a setting, such as "total.retries", or a list of paths')
            inside = tuple(part.strip() for part in path.split("."))
            _check_alias(alias, inside)
            if str(env.get(alias.key, "")).strip():
                policy = table.path[: table.depth - 1]
                entries.append(sources.variable(alias.key, env[alias.key], (*policy, *inside), len(policy) + 1))
    return entries


def _check_alias(alias: Entry, path: tuple[str, ...]) -> None:
    """A misspelt path is refused even while its variable is unset."""
    first = values.fold(path[0])
    valid = [key for key in KEYS if key not in ("extends", "env")]
    if first not in valid:
        alias.refuse(values.unknown("key", path[0], valid))
    if len(path) > 1 and first != "rules":
        classes = [BUILT_IN[first]] if first in BUILT_IN else parts.GATES.get(first, ())
        valid = [key for cls in classes for key in parts.fields_of(cls)]
        valid += {"limiter": ["backend"], "classify": [*ENDING, *RETRIED, "custom"]}.get(first, [])
        if values.fold(path[1]) not in valid:
            alias.refuse(values.unknown("key", path[1], valid))


def _is_name(entry: Entry) -> bool:
    """Whether a gate's value names a shared one, as `"api"` does and `"100/s"` does not."""
    if entry.is_table or entry.is_unlimited or not isinstance(entry.value, str):
        return False
    try:
        values.share(entry.value.partition("/")[0])
    except ValueError:
        return True
    return False


def _option(key: str, entry: Entry) -> Any:
    if key != "endless":
        parse = attrs.fields_dict(Policy)[key].metadata["parse"]
        return None if entry.is_unlimited and key != "long_hint" else entry.parse(parse)
    try:
        return entry.parse(values.flag)
    except ValueError:
        return entry.as_list().parse(values.kinds)
