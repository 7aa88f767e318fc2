"""A gRPC service config, translated into the document that a TOML file would give.

What gRFC A6 forbids is an error, except where published configs do it and the meaning is plain. That gets a
warning, as does everything that a policy cannot express.
"""

import json
import re
import warnings
from collections.abc import Iterable
from typing import Any

from holdoff.config import limits, sources
from holdoff.config.characters import odd_character
from holdoff.config.entries import ConfigEntry, ConfigError
from holdoff.core import codes, values
from holdoff.gates.budget import thousandths

DEFAULT = "default"
MAX_ATTEMPTS = 5  # gRPC's own ceiling
_BUDGET = "retry-throttling"
_RETRY_KEYS = ("maxAttempts", "initialBackoff", "maxBackoff", "backoffMultiplier", "retryableStatusCodes")
_HEDGING_KEYS = ("maxAttempts", "hedgingDelay", "nonFatalStatusCodes")
# Keys that only gRPC itself can act on.
_CHANNEL_KEYS = ("loadBalancingPolicy", "loadBalancingConfig", "healthCheckConfig")
_CALL_KEYS = ("waitForReady", "maxRequestMessageBytes", "maxResponseMessageBytes")


def policy_names(method: str) -> tuple[str, str, str]:
    """The names of the policies that would apply to `/pkg.Service/Method`, most specific first."""
    service, _, name = method.removeprefix("/").rpartition("/")
    if not (service and name):
        raise ValueError(f"{values.shown(method)} is not a method name like '/package.Service/Method'")
    return f"{service}/{name}", f"{service}/*", DEFAULT


def names_methods(policy_name: str) -> bool:
    return "/" in policy_name or policy_name == DEFAULT


def parse(content: bytes, origin: str) -> ConfigEntry:
    text = sources.decode(content, origin)
    try:
        document = json.loads(text, object_pairs_hook=_without_repeats)
    except RecursionError:
        raise ConfigError(f"{origin}: {limits.TOO_DEEP}") from None
    except ValueError as error:
        odd = isinstance(error, json.JSONDecodeError) and odd_character(text, error.pos)
        raise ConfigError(f"{origin}: is not valid JSON: {error}{f': {odd}' if odd else ''}") from None
    return ConfigEntry(
        (), _translate(_chosen(ConfigEntry((), document, origin).within_limits())), origin
    ).within_limits()


def _translate(root: ConfigEntry) -> dict[str, Any]:
    if isinstance(root.value, dict) and "policy" in root.value:
        root.refuse("a .json file is read as a gRPC service config; write holdoff's own policies in TOML")
    fields = _fields(root, ("methodConfig", "retryThrottling"), _CHANNEL_KEYS)
    document: dict[str, Any] = {"policy": {}}
    shared: dict[str, Any] = {"budget": False}  # gRFC A6 has none by default
    if throttling := fields.get("retryThrottling"):
        document["budget"], shared["budget"] = {_BUDGET: _budget(throttling)}, _BUDGET
    for method_config in _items(fields.get("methodConfig")):
        settings = _fields(method_config, ("name", "timeout", "retryPolicy", "hedgingPolicy"), _CALL_KEYS)
        policy = _policy(method_config, settings) | shared
        if not (names := _items(settings.get("name"))):
            _warn(method_config, "has no name, so it applies to no method")
        for entry in names:
            if (name := _policy_name(entry)) is None:
                continue
            if name in document["policy"]:
                _warn(entry, f"{name} is named again; the first one counts")
            document["policy"].setdefault(name, policy)
    return document


def _chosen(root: ConfigEntry) -> ConfigEntry:
    """The config itself, which DNS records wrap in a choice or a list of choices."""
    choices = _items(root) if isinstance(root.value, list) else [root]
    if not choices or not any(_plain(key.key) == "serviceconfig" for key in _keys(choices[0])):
        return root
    for choice in choices[1:]:
        _warn(choice, "is not applied; the first choice counts")
    fields = _fields(choices[0], ("serviceConfig", "clientLanguage", "percentage", "clientHostname"))
    config = _required(choices[0], fields, "serviceConfig")
    for condition in fields.values():
        if condition is not config and condition.value not in ([], 100):
            _warn(condition, "is not applied; the config counts for every client")
    return config


def _policy(method_config: ConfigEntry, settings: dict[str, ConfigEntry]) -> dict[str, Any]:
    policy: dict[str, Any] = {"total": 0, "classify": {}}
    if hedging := settings.get("hedgingPolicy"):
        if "retryPolicy" in settings:
            method_config.refuse("has both a retryPolicy and a hedgingPolicy; gRPC allows only one")
        policy |= _hedges(hedging)
    if retry := settings.get("retryPolicy"):
        policy |= _retries(retry)
    if (timeout := settings.get("timeout")) and (seconds := timeout.parse(_duration)):  # to gRPC, 0s is none
        policy["deadline"] = seconds
    return policy


def _retries(retry: ConfigEntry) -> dict[str, Any]:
    fields = _fields(retry, _RETRY_KEYS)
    retried = [code.parse(_status) for code in _items(fields.get("retryableStatusCodes"))]
    if not retried:
        _warn(retry, "has no retryableStatusCodes, so nothing is retried")
        return {}
    initial, longest = (_required(retry, fields, key).parse(_wait) for key in ("initialBackoff", "maxBackoff"))
    multiplier = _required(retry, fields, "backoffMultiplier")
    if (factor := multiplier.parse(_positive)) < 1:
        _warn(multiplier, "would shorten each wait; using 1")
    backoff = {"initial": initial, "max": longest, "factor": max(1, factor), "jitter": "grpc", "restart_on_hint": True}
    return {
        "total": _attempts(retry, fields.get("maxAttempts")) - 1,
        "backoff": backoff,
        "max_hint": "unlimited",
        "classify": {"transient": retried},
    }


def _hedges(hedging: ConfigEntry) -> dict[str, Any]:
    fields = _fields(hedging, _HEDGING_KEYS)
    non_fatal = [code.parse(_status) for code in _items(fields.get("nonFatalStatusCodes"))]
    delay = fields["hedgingDelay"].parse(_duration) if "hedgingDelay" in fields else 0.0
    _required(hedging, fields, "maxAttempts")  # no guess here, since each one more is load
    if not (copies := _attempts(hedging, fields["maxAttempts"]) - 1):
        return {}
    # It is optional, since the config's author does not choose the driver.
    hedge = {"after": delay, "copies": copies, "ratio": "unlimited", "on_failure": "grpc", "optional": True}
    return {"hedge": hedge, "max_hint": "unlimited", "classify": {"transient": non_fatal}}


def _attempts(retry: ConfigEntry, given: ConfigEntry | None) -> int:
    if given is None:
        _warn(retry, f"has no maxAttempts; using {MAX_ATTEMPTS}")
        return MAX_ATTEMPTS
    attempts = given.parse(values.positive_count)
    if attempts > MAX_ATTEMPTS:
        _warn(given, f"is above the most that gRPC makes; using {MAX_ATTEMPTS}")
    elif attempts == 1:
        _warn(given, "counts the first attempt too, so nothing is retried")
    return min(attempts, MAX_ATTEMPTS)


def _budget(throttling: ConfigEntry) -> dict[str, float]:
    fields = _fields(throttling, ("maxTokens", "tokenRatio"))
    most = _required(throttling, fields, "maxTokens").parse(thousandths)
    # No success can earn more than the counter holds.
    ratio = _required(throttling, fields, "tokenRatio").parse(lambda value: thousandths(min(_positive(value), most)))
    return {"max_tokens": most, "token_ratio": ratio}


def _policy_name(entry: ConfigEntry) -> str | None:
    """None for a name that no method can have. gRPC accepts one, and never matches it."""
    fields = _fields(entry, ("service", "method"), strict=True)  # a misspelt key would widen what is retried
    service, method = (fields[key].parse(_text) if key in fields else "" for key in ("service", "method"))
    if method and not service:
        entry.refuse("names a method but no service")
    for part in fields.values():
        if not re.fullmatch(r"[\w.-]{0,500}", part.value):
            _warn(part, f"applies to no method: {_not_a_name(part.value)}")
            return None
    return f"{service}/{method or '*'}" if service else DEFAULT


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError(_not_a_name(value))
    return value


def _not_a_name(value: object) -> str:
    return f"{values.shown(value)} is not a name like 'package.Service' or 'Method'"


def _status(value: object) -> str:
    if not isinstance(value, str | int) or str(value).strip() in ("", "*"):
        raise ValueError(f"{values.shown(value)} is not a status like 'UNAVAILABLE' or 14")
    return ":".join(codes.parse(f"grpc:{value}"))


def _duration(value: object) -> float:
    if not (isinstance(value, str) and value.endswith("s")):
        raise ValueError(f"{values.shown(value)} is not a duration like '0.5s'")
    return values.duration(value)


def _wait(value: object) -> float:
    return _positive(_duration(value))


def _positive(value: Any) -> float:
    if not (result := values.number(value)):
        raise ValueError("must be more than 0")
    return result


def _fields(
    table: ConfigEntry, applied: Iterable[str], for_grpc: Iterable[str] = (), *, strict: bool = False
) -> dict[str, ConfigEntry]:
    """The keys of an object that holdoff applies, each under its usual spelling."""
    spellings = {_plain(key): key for key in (*applied, *for_grpc)}
    found: dict[str, ConfigEntry] = {}
    for entry in _keys(table):
        if (key := spellings.get(_plain(entry.key))) is None:
            problem = values.unknown("key", entry.key, spellings.values())
            if strict:
                entry.refuse(problem)
            _warn(entry, f"is not applied: {problem}")
        elif key in found:
            entry.refuse(f"{key} is given twice")
        elif key in applied:
            found[key] = entry
        elif entry.value is not False:
            _warn(entry, "is not applied; give it to gRPC itself, in the channel option grpc.service_config")
    return found


def _keys(table: ConfigEntry) -> list[ConfigEntry]:
    if not isinstance(table.value, dict):
        table.refuse(f"expected a JSON object, not {_sort_of(table.value)}")
    return [entry for entry in table.children() if entry.value is not None]


def _items(entry: ConfigEntry | None) -> list[ConfigEntry]:
    if entry is None:
        return []
    if not isinstance(entry.value, list):
        entry.refuse(f"expected a list, not {_sort_of(entry.value)}")
    *parents, last = entry.path or ("",)
    paths = ((*parents, f"{last}[{index}]") for index in range(len(entry.value)))
    return [
        ConfigEntry(path, item, entry.origin, depth=len(path)) for path, item in zip(paths, entry.value, strict=True)
    ]


def _required(table: ConfigEntry, fields: dict[str, ConfigEntry], key: str) -> ConfigEntry:
    return fields.get(key) or table.refuse(f"needs {key}")


def _sort_of(value: object) -> str:
    return "an object" if isinstance(value, dict) else "a list" if isinstance(value, list) else values.shown(value)


def _plain(key: str) -> str:
    """A key without its case or `_`. Go reads any letter case, and protobuf's JSON allows `max_attempts`."""
    return values.fold(key).replace("_", "")


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    table: dict[str, Any] = {}
    for key, value in pairs:
        if key in table:
            raise ValueError(f"the key {values.shown(key)} is given twice")
        table[key] = value
    return table


def _warn(entry: ConfigEntry, problem: str) -> None:
    warnings.warn(f"{entry.place}: {problem}", stacklevel=2)
