"""Reading files and variables into entries."""

import functools
import json
import os
import re
import tomllib
import warnings
from collections.abc import Mapping
from pathlib import Path

import attrs

from holdoff.config import limits
from holdoff.config.characters import odd_character
from holdoff.config.entries import ConfigEntry, ConfigError, unquoted
from holdoff.core import values
from holdoff.core.gate import ROLES

GATE_SECTIONS = (*ROLES, "gates")
SECTIONS = ("policy", *GATE_SECTIONS)

_PACKAGE = Path(__file__).parents[1]
# In a wheel the shipped policies are inside the package. In a checkout they are at the top.
_SHIPPED = _PACKAGE / "policies" if (_PACKAGE / "policies").is_dir() else _PACKAGE.parents[1] / "policies"


def shipped_names() -> list[str]:
    return sorted(path.stem for path in _SHIPPED.glob("*.toml"))


@functools.cache
def read_shipped(name: str) -> ConfigEntry:
    path = _SHIPPED / f"{name}.toml"
    return parse_toml(path.read_bytes(), f"shipped {path.name}")


def read_bytes(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            content = file.read(limits.MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"{os.fspath(path)}: cannot be read: {getattr(error, 'strerror', error)}") from None
    if len(content) > limits.MAX_BYTES:
        raise ConfigError(f"{os.fspath(path)}: is larger than {limits.MAX_BYTES} bytes, which no policy file needs")
    return content


def decode(content: bytes, origin: str) -> str:
    """Text as editors and shells save it: UTF-8, -16 or -32, with or without a byte-order mark, any line ends."""
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{origin}: line {line} is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
    return re.sub(r"\r+\n?", "\n", text.lstrip("\ufeff"))


def parse_toml(content: bytes, origin: str) -> ConfigEntry:
    """The file's root table, or `[tool.holdoff]` in a `pyproject.toml`."""
    text = decode(content, origin)
    if line := limits.line_too_deep(text):
        raise ConfigError(f"{origin}: line {line} {limits.TOO_DEEP}")
    try:
        document = tomllib.loads(text)
    except ValueError as error:
        raise ConfigError(f"{origin}: is not valid TOML: {error}{_advice(text, str(error))}") from None
    tool = document.get("tool")
    if isinstance(tool, dict) and "holdoff" in tool:
        return ConfigEntry(("tool", "holdoff"), tool["holdoff"], origin, depth=2).within_limits()
    if Path(origin).name == "pyproject.toml":
        raise ConfigError(f"{origin}: has no [tool.holdoff] table")
    return ConfigEntry((), document, origin).within_limits()


def _advice(text: str, error: str) -> str:
    position = len(text)
    if place := re.search(r"at line (\d+), column (\d+)\)$", error):  # only the message has it before Python 3.14
        position = sum(len(line) + 1 for line in text.split("\n")[: int(place[1]) - 1]) + int(place[2]) - 1
    if odd := odd_character(text, position):
        return f": {odd}"
    return '; text needs quotes, as in "500ms"' if re.search("Invalid value|after a statement|Unclosed", error) else ""


def read_mapping(tables: Mapping[str, object]) -> ConfigEntry:
    """The root table of a mapping. It is a copy, so that a later change to the mapping changes no policy."""
    root = ConfigEntry((), tables, "the mapping").within_limits()
    return attrs.evolve(root, value=_plain(tables))


def _plain(value: object) -> object:
    if isinstance(value, Mapping):
        if odd := [key for key in value if not isinstance(key, str)]:
            raise ConfigError(f"the mapping: the key {values.shown(odd[0])} is not text")
        return {key: _plain(each) for key, each in value.items()}
    return list(map(_plain, value)) if isinstance(value, list | tuple) else value


def read_variables(env: Mapping[str, str]) -> list[ConfigEntry]:
    """The `HOLDOFF_` variables, with shorter paths first, so that `..._TOTAL__RETRIES` wins over `..._TOTAL`."""
    entries = []
    for name, value in sorted(env.items()):
        if not name.upper().startswith("HOLDOFF_") or not unquoted(value):
            continue
        path = name[len("HOLDOFF_") :].lower()
        if "__" in path:
            entries.append(variable(name, value, tuple(path.split("__"))))
        elif path in ("config", "config_file", "config_path") and name != "HOLDOFF_CONFIG":
            warnings.warn(f"{name} is ignored: the variable that names a file is HOLDOFF_CONFIG", stacklevel=2)
        elif path.startswith(tuple(f"{section}_" for section in SECTIONS)):
            # Anything else may be one of the names that Kubernetes makes up for a Service.
            example = "HOLDOFF_POLICY__POD__TOTAL__RETRIES"
            warnings.warn(
                f"{name} is ignored: the parts of a path are joined by two underscores, as in {example}", stacklevel=2
            )
    if len(entries) > limits.MAX_VARIABLES:
        raise ConfigError(f"more than {limits.MAX_VARIABLES:,} HOLDOFF_ variables are set; put the settings in a file")
    if sum(len(entry.origin) + len(entry.value) for entry in entries) > limits.MAX_BYTES:
        raise ConfigError(f"the HOLDOFF_ variables are larger than {limits.MAX_BYTES} bytes together")
    return types_first(sorted(entries, key=lambda entry: len(entry.path)))


def types_first(variables: list[ConfigEntry]) -> list[ConfigEntry]:
    """Put those that set a `type` first. A new type drops earlier settings, and these others are meant for it."""
    return sorted(variables, key=lambda entry: values.fold(entry.path[-1]) != "type")


def variable(name: str, value: str, path: tuple[str, ...], depth: int = 0) -> ConfigEntry:
    return ConfigEntry(path, unquoted(value), name, is_variable=True, depth=depth)
