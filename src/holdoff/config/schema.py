"""A JSON Schema of the policy file, made from the definitions that the loader reads.

No key is required, since `extends` or a variable may supply any of them. What depends on other settings, such as
whether a kind exists or a policy ends, is left to the loader.
"""

import inspect
import re
import warnings
from collections.abc import Iterable
from importlib.metadata import entry_points
from typing import Any

import attrs

from holdoff.config import parts
from holdoff.config.definition import KEYS, OPTIONS
from holdoff.config.entries import ConfigError, Entry
from holdoff.config.sources import shipped_names
from holdoff.core import backoff, codes, policy, rule, values
from holdoff.core.classify import ENDING, RETRIED
from holdoff.core.gate import ROLES
from holdoff.gates import breaker, budget, limiter
from holdoff.gates.shared import address, gate
from holdoff.gates.shared.bucket import fallback_rate
from holdoff.gates.shared.budgets import fallback_floor
from holdoff.rules import schedule
from holdoff.rules.built_in import BUILT_IN

Schema = dict[str, Any]

_ENDINGS = {
    "fatal": "Failures that end the work at once.",
    "success": "Failures that mean the work is done.",
    "success_on_retry": "Failures that mean the work is done if an earlier attempt failed, and are otherwise fatal.",
}


def schema() -> Schema:
    """Draft 7, which is the newest that most TOML editors know. Installed rule types are included."""
    types = {**_installed_rule_types(), **BUILT_IN}
    definitions = {
        **_VALUES,
        **{f"rule.{name}": _rule(name, cls) for name, cls in types.items()},
        **{role: _gate(role) for role in ROLES},
        "policy": _policy(list(types)),
    }
    sections = {
        "policy": _described(_by_name(_ref("policy"), names={}), "Policies, by name."),
        **{role: _described(_by_name(_ref(role)), f"Each {role} that policies share by name.") for role in ROLES},
    }
    return {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "holdoff policies",
        "type": "object",
        "properties": {**sections, "tool": {"type": "object", "properties": {"holdoff": _table(sections)}}},
        # Other keys are for a pyproject.toml alone.
        "anyOf": [{"propertyNames": {"enum": list(sections)}}, {"required": ["tool"]}],
        "definitions": definitions,
    }


def _policy(rule_types: list[str]) -> Schema:
    patterns, retried = _list_of(_ref("pattern")), "Failures that are retried, under the rules that see this kind."
    kinds = {kind: _described(patterns, _ENDINGS.get(kind, retried)) for kind in ENDING + RETRIED}
    kinds["custom"] = _described(_by_name(patterns), "Retried kinds of your own, with their patterns.")
    any_rule = _any_of(*(_ref(f"rule.{name}") for name in rule_types))
    keys = {
        "extends": _described(
            {"type": "string", "examples": shipped_names()}, "A shipped policy, or one of this file."
        ),
        "classify": _described(_table(kinds), "Sorts failures into kinds. What no pattern names is fatal."),
        "rules": _described(_by_name(any_rule), "Further rules, each named by its key and given a type."),
        "env": _described(
            _by_name(_list_of({"type": "string"}), names={}), 'Variables, each with the paths it sets: "total.retries".'
        ),
        **{name: _described(_ref(f"rule.{name}"), _summary(cls)) for name, cls in BUILT_IN.items()},
        **{
            role: _described(_any_of(_ref(role), _ref("name")), f"A table, or the name of a [{role}.NAME] to share.")
            for role in ROLES
        },
        **{name: _option(name) for name in OPTIONS},
    }
    return _table({key: keys[key] for key in KEYS})


def _option(name: str) -> Schema:
    field = attrs.fields_dict(policy.Policy)[name]
    if name == "endless":
        return _described(_any_of(_ref("flag"), _ref("kinds")), field.metadata["doc"])
    return _setting(field, may_be_unlimited=name != "long_hint")


def _rule(name: str, cls: type[rule.Rule]) -> Schema:
    settings = _settings(cls, may_be_unlimited=not cls.paces)
    table = _table({"type": _described({"enum": sorted({name, name.replace("_", "-")})}, _summary(cls)), **settings})
    return _any_of(table, _shorthand(settings))


def _gate(role: str) -> Schema:
    classes = parts.GATES[role]
    sorts = [_settings(cls, may_be_unlimited=True) for cls in classes]
    if role == "limiter":
        sorts[0]["backend"] = _described({"enum": list(parts.BACKENDS)}, "Whose limiter counts the tokens.")
    tables = [_described(_table(settings), _summary(cls)) for cls, settings in zip(classes, sorts, strict=True)]
    return _any_of(*tables, _shorthand(sorts[0]))


def _shorthand(settings: dict[str, Schema]) -> Schema:
    return {"allOf": [next(iter(settings.values()))], "not": {"type": "object"}}


def _settings(cls: type[Any], *, may_be_unlimited: bool) -> dict[str, Schema]:
    """The first is the shorthand, and the only one that can be turned off."""
    fields = enumerate(parts.fields_of(cls).items())
    return {name: _setting(field, may_be_unlimited=may_be_unlimited and not place) for place, (name, field) in fields}


def _setting(field: "attrs.Attribute[Any]", *, may_be_unlimited: bool) -> Schema:
    value = _BY_PARSER.get(parts.parser_of(field), {})  # a parser that we do not know may take anything
    result = _described(
        _any_of(value, {"const": "unlimited"}) if may_be_unlimited else value, field.metadata.get("doc")
    )
    return result | ({"default": field.default} if isinstance(field.default, int | float | str) else {})


def _installed_rule_types() -> dict[str, type[rule.Rule]]:
    types = {}
    for point in entry_points(group="holdoff.rules"):
        try:
            types[values.fold(point.name)] = parts.rule_type(Entry((), point.name, "left out of the schema"))
        except ConfigError as error:
            warnings.warn(str(error), stacklevel=2)
    return types


def _summary(cls: type) -> str:
    return " ".join(inspect.cleandoc(cls.__doc__ or "").partition("\n\n")[0].split())


def _described(value: Schema, description: str | None) -> Schema:
    value = {"allOf": [value]} if "$ref" in value else value  # draft 7 ignores what stands beside a $ref
    return {"description": description, **value} if description else value


def _ref(name: str) -> Schema:
    return {"$ref": f"#/definitions/{name}"}


def _any_of(*options: Schema) -> Schema:
    return {"anyOf": list(options)}


def _table(keys: dict[str, Schema]) -> Schema:
    """Editors offer the keys with `_`, and accept them with `-` too."""
    hyphenated = {f"^{key.replace('_', '-')}$": value for key, value in keys.items() if "_" in key}
    return {"type": "object", "properties": keys, "patternProperties": hyphenated, "additionalProperties": False}


def _by_name(value: Schema, names: Schema | None = None) -> Schema:
    return {"type": "object", "propertyNames": _ref("name") if names is None else names, "additionalProperties": value}


def _list_of(item: Schema, at_least: int = 0) -> Schema:
    return _any_of({"type": "array", "items": item, "minItems": at_least}, item)


def _text(pattern: str, *examples: str) -> Schema:
    return {"type": "string", "pattern": rf"^\s*(?:{pattern})\s*$"} | ({"examples": list(examples)} if examples else {})


def _any_case(words: Iterable[str]) -> str:
    """JSON Schema's regular expressions have no flags."""
    either = re.sub("[a-z]", lambda letter: f"[{letter[0]}{letter[0].upper()}]", "|".join(words).lower())
    return f"(?:{either})"


def _number(text: str = "", *examples: str, whole: bool = False, **bounds: float) -> Schema:
    """Any number may also be written as text."""
    plain = _text(rf"\+?{_NUMBER}" + (f"|{text}" if text else ""), *examples)
    return _any_of({"type": "integer" if whole else "number", "minimum": 0, **bounds}, plain)


_NUMBER = values._NUMBER.replace("e", "[eE]")
_UNIT = _any_case(values._UNITS)
_DURATION = rf"(?:{_NUMBER}\s*{_UNIT}\s*)+"
_RATE = rf"{_NUMBER}\s*/\s*(?:{_UNIT}|{_NUMBER}|{_DURATION})"
_GRPC = _any_case(name.replace("_", "[-_ ]?") for name in (*codes.GRPC, "CANCELED"))
_IS_GRPC = rf"{_any_case(['grpc'])}\s*:\s*"
_WITH_TEXT = r"(?:\s*~\s*\S.*)?"

_VALUES: dict[str, Schema] = {
    "name": _text(r"[^\s:/,.-][^\s:/,]{0,63}"),
    "flag": _any_of({"type": "boolean"}, {"enum": [0, 1]}, _text(_any_case(["true|yes|on|1|false|no|off|0"]))),
    "kinds": _list_of(_any_of({"enum": list(RETRIED)}, _ref("name"))),
    "duration": _number(_DURATION, "250ms", "10s", "1m30s", "2h"),
    "rate": _number(_RATE, "100/s", "600/min"),
    "pattern": _any_of(
        {"enum": list(codes.GRPC)},
        _text(rf"(?:{_IS_GRPC})?(?:{_GRPC}|1[0-6]|\d|\*){_WITH_TEXT}"),
        _text(rf"[\w-]+\s*:\s*[^\s~,][^~,]*{_WITH_TEXT}", "http:5xx", "exit:*") | {"not": _text(f"{_IS_GRPC}.*")},
    ),
}


def _above_zero(name: str) -> Schema:
    return {"allOf": [_ref(name)], "not": {"const": 0}}


_BY_PARSER: dict[Any, Schema] = {
    values.count: _number(whole=True),
    values.positive_count: _number(whole=True, minimum=1),
    budget.retry_share: _number(rf"{_NUMBER}\s*%", "20%", exclusiveMaximum=5),
    values.flag: _ref("flag"),
    **dict.fromkeys([values.duration, values.optional_duration], _ref("duration")),
    **dict.fromkeys([values.positive_duration, values.timeout], _above_zero("duration")),
    **dict.fromkeys([values.rate, fallback_floor], _ref("rate")),
    **dict.fromkeys([values.positive_rate, fallback_rate], _above_zero("rate")),
    **dict.fromkeys([values.kinds, rule.optional_kinds], _ref("kinds")),
    **dict.fromkeys([backoff.growth, limiter.burst_size], _number(minimum=1)),
    backoff.jitter_name: {"enum": list(backoff.JITTERS)},
    policy.long_hint_name: {"enum": list(policy.LONG_HINTS)},
    schedule.durations: _list_of(_ref("duration"), at_least=1),
    breaker.failure_share: _number(rf"{_NUMBER}\s*%", "50%", exclusiveMinimum=0, maximum=1),
    budget.thousandths: _number(minimum=0.001, maximum=1000),
    address.address: _text(r"(?:rediss?|unix)://.+", "redis://127.0.0.1:6379"),
    gate.key_name: _text(r"\S{1,200}"),
}
