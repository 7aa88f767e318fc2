"""Settings as people write them, and seconds as people read them."""

import math
import re
from datetime import timedelta

import pytest

from holdoff.core import values


def cases(table):
    return [(written, meant) for meant, spellings in table.items() for written in spellings]


@pytest.mark.parametrize(
    ("written", "seconds"),
    cases(
        {
            0: [0, -0.0, "0", "0s", timedelta()],
            0.000005: ["5us", "5µs", "5e-6"],
            0.25: [0.25, ".25", "250ms", "250 msec", "250 Milliseconds", timedelta(milliseconds=250)],
            0.7: ["700ms"],
            1: ["1.", "+1", "1s", "1 sec", "1 second", "1000 millisecond", "1e3ms"],
            1.5: ["1.5s", " 1.5 SECS\n", "1s500ms"],
            90: [90, "90", "90 seconds", "1m30s", "1 min 30 s", "1.5 mins", "1.5 minutes", "1 minute 30 s"],
            7200: ["2h", "2 h", "2hr", "2 hrs", "2 hours", "1 hour 60m"],
            93784: ["1d2h3m4s", "1 day 7384s", timedelta(days=1, seconds=7384)],
            172800: ["2 days"],
            1e300: [1e300],
        }
    ),
)
def test_durations(written, seconds):
    found = values.duration(written)
    assert (found, type(found), math.copysign(1, found)) == (seconds, float, 1)


@pytest.mark.parametrize(
    ("written", "per_second"),
    cases(
        {
            0: [0, "0/s"],
            0.5: [0.5, "5/10s", "30/min", "1/2", "45/1m30s", "1800/h"],
            100: [100, "100", "100/s", " 100 / Second ", "6000/MIN", "1/10ms"],
            1000: ["1/ms"],
        }
    ),
)
def test_rates(written, per_second):
    assert values.rate(written) == per_second


@pytest.mark.parametrize(("written", "share"), cases({0: ["0%"], 0.2: [0.2, "0.2", "20%", " 20 % "], 1.5: ["150%"]}))
def test_shares(written, share):
    assert values.share(written) == share


@pytest.mark.parametrize(("written", "count"), cases({0: [0, "0"], 3: [3, 3.0, " 3 ", "3.0"], 2**53 + 1: [2**53 + 1]}))
def test_counts(written, count):
    assert (values.count(written), type(values.count(written))) == (count, int)


@pytest.mark.parametrize(
    ("written", "flag"),
    cases({True: [True, 1, "1", "true", " Yes ", "ON"], False: [False, 0, "0", "FALSE", "no", "off\n"]}),
)
def test_flags(written, flag):
    assert values.flag(written) is flag


@pytest.mark.parametrize(
    ("seconds", "text"),
    cases(
        {
            "0s": [0],
            "0.005ms": [5e-6],
            "12.3ms": [0.01234],
            "250ms": [0.25],
            "999ms": [0.9994],
            "1s": [0.9995, 1, 1.004],
            "1.5s": [1.5],
            "59.9s": [59.9],
            "1m": [60, 60.4],
            "1m1s": [60.6],
            "1m30s": [90],
            "2h": [7200],
            "1h1s": [3601],
            "1d2h3m4s": [93784],
            "11574074d1h46m40s": [1e12],
            "1.5e+12s": [1.5e12],
        }
    ),
)
def test_spell(seconds, text):
    assert values.spell(seconds) == text


@pytest.mark.parametrize(
    ("parse", "written", "message"),
    [
        *((values.duration, written, "is negative") for written in (-0.5, "-1s", " -0", timedelta(seconds=-1))),
        *((values.duration, written, "is not a number") for written in (math.nan, True, None, [1])),
        *((values.duration, written, "is too large") for written in (math.inf, 1.1e300, 10**400, "1e999", "1e300d")),
        *(
            (values.duration, written, "is not a duration; write seconds, or text like 250ms")
            for written in ("", "s", "nan", "inf", "1 fortnight", "1m30", "1m 2x", "1,5s", "about 1s", "1s" * 51)
        ),
        (values.positive_duration, "0ms", "must be longer than 0"),
        (values.timeout, 0, "must be longer than 0"),
        (values.rate, "fast", "'fast' is not a number"),
        (values.rate, "5/0s", "'5/0s' is not a rate like 100/s, 600/min or 5/10s: must be longer than 0"),
        (values.rate, "-5/s", "'-5' is negative"),
        (values.rate, "5/s/s", "'s/s' is not a duration"),
        (values.rate, "1e300/ms", "is too large"),
        (values.positive_rate, "0/s", "must be more than 0"),
        (values.positive_rate, 1e-301, "must be more than 0"),
        (values.share, "%", "is not a number"),
        (values.share, "-5%", "is negative"),
        (values.count, 1.5, "1.5 is not a whole number"),
        (values.count, False, "False is not a number"),
        (values.positive_count, "0", "must be at least 1"),
        (values.flag, "maybe", "'maybe' is neither true nor false"),
        (values.flag, 2, "2 is neither true nor false"),
        (values.listed, {"a": 1}, "expected a list, not a table"),
        *((values.name, written, "is not a name; use up to 64") for written in ("", "a b", "-a", "a" * 65, 3)),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)[:20]),
)
def test_a_bad_value_is_refused_with_its_cause(parse, written, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        parse(written)


def test_values_at_the_limits_are_taken():
    assert values.duration("1s" * 50) == 50
    assert values.positive_rate(1e-300) == 1e-300
    assert values.name(f" {'a' * 64} ") == "a" * 64


def test_what_is_optional_may_be_none():
    assert [values.optional_duration(value) for value in (None, 0, "1m")] == [None, 0, 60]
    assert [values.timeout(value) for value in (None, "1m")] == [None, 60]


@pytest.mark.parametrize(
    ("value", "text"),
    [
        ("a\nb", r"'a\nb'"),
        ("a" * 78, f"'{'a' * 78}'"),
        ("a" * 79, f"'{'a' * 76}..."),
        (-(10**5000), "a huge number"),
        ("redis://user:password@host/0", "'redis://...'"),
    ],
    ids=["line break", "fits", "too long", "huge", "url"],
)
def test_an_error_quotes_a_value_briefly_and_without_its_password(value, text):
    assert values.shown(value) == text


def test_an_unknown_name_gets_the_nearest_or_else_the_choices():
    assert values.unknown("key", "TOTL", ["window", "Total"]) == "unknown key 'TOTL'; did you mean 'Total'?"
    assert values.unknown("key", "zzz", ["window", "total"]) == "unknown key 'zzz'; choose from total, window"
    assert values.unknown("key", "zzz", []) == "unknown key 'zzz'; there are none"
