"""Every policy and named gate that one file and one environment define."""

import functools
import re
from collections.abc import Collection, Iterable, Mapping

from holdoff.config import aliases, definition, limits, parts, sources
from holdoff.config.definition import Definition
from holdoff.config.entries import ConfigEntry, ConfigError
from holdoff.config.parts import Part
from holdoff.core import values
from holdoff.core.policy import Policy
from holdoff.rules.built_in import BUILT_IN

_INSTEAD_OF_A_NAME = {
    "gates": "a setting that is a word needs its key",
    "limiter": "write a rate as 100/s, or false for none",
}


class Catalog:
    """Builds each policy and gate once, when it is first asked for. Names are compared in their folded form."""

    def __init__(self, root: ConfigEntry | None, env: Mapping[str, str], *, allow_endless: bool = False) -> None:
        self._env, self._allow_endless = env, allow_endless
        self._origin = root.origin if root else None
        # Section -> name -> its tables: the file's first, then the variables'.
        self._tables: dict[str, dict[str, list[ConfigEntry]]] = {section: {} for section in sources.SECTIONS}
        for source in [*filter(None, [root]), *sources.read_variables(env)]:
            for section in source.children():
                self._add_section(section)
        self._shipped = {values.fold(name): name for name in sources.shipped_names()}
        self._built: dict[str, tuple[Policy, Definition]] = {}
        self._gates: dict[tuple[str, str], Part] = {}

    def names(self) -> list[str]:
        """The policies that the file and the variables define or change."""
        return [self._spelling(name) for name in self._tables["policy"]]

    def build_all(self) -> None:
        value_count = 0
        for name in self.names():
            defined = self.build(name)[1]
            if (value_count := value_count + defined.value_count) > limits.MAX_VALUES:
                defined.home.refuse(f"the configuration {limits.TOO_MANY_VALUES}, with what each policy inherits")
        for section in sources.GATE_SECTIONS:
            for name, tables in self._tables[section].items():
                if tables[0].is_variable and (section, name) not in self._gates:  # no policy uses it: is it a slip?
                    others = [other[0].key for other in self._tables[section].values() if other is not tables]
                    if values.nearest(name, others):
                        tables[0].refuse(values.unknown(section.removesuffix("s"), name, others))
                self._gate(section, name)

    def build(self, name: str) -> tuple[Policy, Definition]:
        folded = values.fold(name)
        if folded not in self._built:
            if folded not in self._tables["policy"] and folded not in self._shipped:
                raise ConfigError(f"{self._origin or 'no file was given'}: {self._unknown_policy(name)}")
            defined = self._define(folded, ())
            self._built[folded] = defined.build(self._named_gate, allow_endless=self._allow_endless), defined
        return self._built[folded]

    def _gate(self, section: str, name: str) -> Part:
        if (section, name) not in self._gates:
            tables = self._tables[section][name]
            with tables[0].blamed():
                spelling = values.name(tables[0].key)
            if section != "gates" and name not in values.SWITCHES:
                part = parts.build_gate(section, tables, name=spelling)
            elif definition.is_word(spelling):
                part = parts.build_gate(name if name in parts.GATES else spelling, tables)
            else:
                tables[0].refuse(
                    f"a policy would read {spelling!r} as a value, not as this gate's name; use a word as the name"
                )
            self._gates[section, name] = part
        return self._gates[section, name]

    def _named_gate(self, section: str, entry: ConfigEntry) -> Part:
        if (name := values.fold(entry.value)) not in self._tables[section]:
            known = [tables[0].key for tables in self._tables[section].values()]
            what, table = section.removesuffix("s"), f"a word here names a [{section}.NAME] table"
            problem = (
                values.unknown(what, entry.value, known) if known else f"unknown {what} {values.shown(entry.value)}"
            )
            entry.refuse(f"{problem} ({table}; {_INSTEAD_OF_A_NAME.get(section, 'write false for none')})")
        return self._gate(section, name)

    def _add_section(self, section: ConfigEntry) -> None:
        if values.fold(section.key) in ("classify", *BUILT_IN):
            section.refuse(f"belongs to a policy; put it under [policy.NAME], or write [policy.NAME.{section.key}]")
        key = section.known_key(sources.SECTIONS)
        tables, most = self._tables[key], limits.MAX_POLICIES if key == "policy" else limits.MAX_NAMED_GATES
        for table in section.children():
            tables.setdefault(_name_meant(table, tables), []).append(table)
            if len(tables) > most:
                table.refuse(f"there may be at most {most:,} [{key}.NAME] tables")

    def _define(self, name: str, descendants: tuple[str, ...]) -> Definition:
        """Merge a policy's layers, weakest first: what it extends, its file, its aliases, `HOLDOFF_` variables."""
        tables = self._tables["policy"].get(name, [])
        variables = [key for table in tables if table.is_variable for key in table.children()]
        in_file = next((table for table in tables if not table.is_variable), None)
        home = in_file or self._shipped_table(name) or tables[0]
        written = [] if home.is_variable else home.children()
        defined = self._inherit(name, home, [*written, *variables], descendants)
        self._add_file(defined, written)
        for entry in _with_key(variables, "env"):
            entry.refuse("aliases can be declared only in a file")
        defined.add_layer(variables)
        if home.is_variable and defined.patterns is None:
            others = [self._spelling(other) for other in {*self._tables["policy"], *self._shipped} - {name}]
            home.refuse(f"{values.unknown('policy', home.key, others)} (to define it, set its classify or extends too)")
        return defined

    def _inherit(
        self, name: str, home: ConfigEntry, keys: list[ConfigEntry], descendants: tuple[str, ...]
    ) -> Definition:
        defined = Definition(self._spelling(name), home)
        if not (extends := _with_key(keys, "extends")):
            return defined
        entry = extends[-1]
        parent = values.fold(entry.parse(_one_name))
        if parent == name and (shipped := self._shipped_table(name)):  # a file's own version of a shipped policy
            self._add_file(defined, shipped.children())
            return defined
        line = (*descendants, name)
        if parent in line:
            entry.refuse(f"policies extend each other in a cycle: {' -> '.join(map(self._spelling, (*line, parent)))}")
        if len(line) > limits.MAX_EXTENDS:
            entry.refuse(f"more than {limits.MAX_EXTENDS} policies extend one another")
        if parent not in self._tables["policy"] and parent not in self._shipped:
            entry.refuse(self._unknown_policy(entry.parse(_one_name)))
        return self._define(parent, line).child(defined.name, home)

    def _add_file(self, defined: Definition, written: list[ConfigEntry]) -> None:
        defined.add_layer(written)
        for table in _with_key(written, "env"):
            defined.add_layer(aliases.read(table, self._env, defined))

    def _shipped_table(self, name: str) -> ConfigEntry | None:
        if name not in self._shipped:
            return None
        (section,) = sources.read_shipped(self._shipped[name]).children()
        return section.children()[0]

    def _spelling(self, name: str) -> str:
        tables = self._tables["policy"].get(name, [])
        return tables[0].key if tables and not tables[0].is_variable else self._shipped.get(name, name)

    def _unknown_policy(self, name: str) -> str:
        return values.unknown("policy", name, {*self.names(), *self._shipped.values()})


def _name_meant(table: ConfigEntry, known: Collection[str]) -> str:
    """The folded name that a table is for. In a variable's name, `PKG_SERVICE_GET` stands for `pkg.Service/Get`."""
    name = values.fold(table.key)
    if not table.is_variable or name in known:
        return name
    meant = [other for other in known if _in_a_variable(other) == name]
    if len(meant) > 1:
        table.refuse(f"could mean {' or '.join(meant)}")
    return meant[0] if meant else name


@functools.lru_cache(limits.MAX_POLICIES)  # each variable asks for every name
def _in_a_variable(name: str) -> str:
    return re.sub(r"\W+", "_", name).strip("_")


def _with_key(entries: Iterable[ConfigEntry], key: str) -> list[ConfigEntry]:
    return [entry for entry in entries if values.fold(entry.key) == key]


def _one_name(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(f"expected the name of one policy, not {values.shown(value)}")
    return value
