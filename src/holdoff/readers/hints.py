"""What the headers of an HTTP error say about trying again."""

import re
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from holdoff import clock

_NUMBER = r"[0-9]+(?:\.[0-9]+)?"
_UNITS = {"ms": 0.001, "s": 1, "m": 60, "h": 3600}
_LONGEST = 1e18


def read_hint(status: int, headers: Any) -> tuple[float | None, bool | None]:
    """The seconds to wait, and whether to retry at all. Each is None if the server does not say, or it is garbled."""
    if headers is None or not _may_hint(headers):
        return None, None
    fields = {str(name).lower(): str(value).strip() for name, value in headers.items()}
    wait = _retry_after(fields)
    if wait is None:
        wait = max(_resets(status, fields), default=None)
    return wait and min(wait, _LONGEST), {"true": True, "false": False}.get(_field("should-retry", fields).lower())


def _may_hint(headers: Any) -> bool:
    """A quick check, since most errors have no hint."""
    names = "".join(map(str, headers)).lower()
    return "retry" in names or "ratelimit" in names


def _field(ending: str, fields: Mapping[str, str]) -> str:
    """A header's value, whatever a vendor has put before its name, as in `x-ms-retry-after-ms`."""
    return next((value for name, value in fields.items() if name.endswith(ending)), "")


def _retry_after(fields: Mapping[str, str]) -> float | None:
    if (milliseconds := _number(_field("retry-after-ms", fields) or fields.get("x-amz-retry-after", ""))) is not None:
        return milliseconds / 1000
    value = fields.get("retry-after", "")
    seconds = _number(value)
    return _until(_date(value), fields) if seconds is None and value else seconds


def _resets(status: int, fields: Mapping[str, str]) -> Iterator[float]:
    """The wait for each quota that is spent. Headers like these come with every response, spent or not."""
    for quota in re.sub(r'"[^"]*"', "", fields.get("ratelimit", "")).split(","):
        if re.search(r";\s*r=0\s*(;|$)", quota) and (reset := re.search(r";\s*t=([0-9]+)\s*(;|$)", quota)):
            yield float(reset[1])
    if status in (403, 429):
        for name, remaining in fields.items():
            if "ratelimit-" in name and "remaining" in name and remaining == "0":
                wait = _reset(fields.get(name.replace("remaining", "reset"), ""), fields)
                yield from () if wait is None else (wait,)


def _reset(value: str, fields: Mapping[str, str]) -> float | None:
    """The wait in a reset header: GitHub's seconds since 1970, OpenAI's `6m0s`, Anthropic's RFC 3339, or seconds."""
    if (number := _number(value)) is not None:
        return number if number < 1e9 else _until(number if number < 1e12 else number / 1000, fields)
    if re.fullmatch(rf"(?:{_NUMBER}(?:ms|s|m|h))+", value):
        return sum(float(count) * _UNITS[unit] for count, unit in re.findall(rf"({_NUMBER})(ms|s|m|h)", value))
    try:
        return _until(_timestamp(datetime.fromisoformat(value)), fields)
    except (ValueError, OverflowError):
        return None


def _number(value: str) -> float | None:
    return float(value) if re.fullmatch(_NUMBER, value) else None


def _until(moment: float | None, fields: Mapping[str, str]) -> float | None:
    """The seconds until `moment`, from the server's own `Date` if it gives one, so that skew does not count."""
    if moment is None:
        return None
    now = _date(fields.get("date", ""))
    return max(0.0, moment - (clock.current.utc() if now is None else now))


def _date(text: str) -> float | None:
    from email.utils import parsedate_to_datetime  # slow to import, and seldom needed

    try:
        return _timestamp(parsedate_to_datetime(text))
    except (ValueError, OverflowError):
        return None


def _timestamp(moment: datetime) -> float:
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
