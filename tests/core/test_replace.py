"""`Policy.replace`."""

import pytest

import holdoff
from holdoff import CircuitBreaker, Classify, Deadline, Policy, TokenBucket, TotalLimit

BASE = Policy(Classify(transient=OSError), TotalLimit(3), TokenBucket(5), CircuitBreaker(), name="api", max_hint=7)


def test_a_part_replaces_the_one_of_its_name_or_role_and_the_rest_is_kept():
    changed = BASE.replace(TotalLimit(9), Deadline(60), limiter := TokenBucket(50), attempt_timeout="2s")
    assert changed.rules == (Deadline(60), TotalLimit(9))
    assert changed.gates["limiter"] is limiter
    assert changed.gates["breaker"] is BASE.gates["breaker"]
    assert (changed.name, changed.max_hint, changed.attempt_timeout, changed.classify) == ("api", 7, 2, BASE.classify)
    assert BASE.rules == (TotalLimit(3),)


def test_a_classify_replaces_the_table():
    assert BASE.replace(Classify(user=KeyError)).classify.kind(holdoff.read(OSError())) == "fatal"


@pytest.mark.parametrize(
    ("parts", "options", "problem"),
    [
        ([5], {}, "is not a Classify, a rule or a gate"),
        ([], {"retries": 5}, "retries"),
        ([], {"attempt_timeout": -1}, "attempt_timeout"),
        ([TotalLimit(1), TotalLimit(2)], {}, "two rules have this name"),
        ([TotalLimit(1, only=["user"])], {}, "could be retried for ever"),
    ],
)
def test_the_copy_is_checked_as_any_policy_is(parts, options, problem):
    with pytest.raises((TypeError, ValueError), match=problem):
        BASE.replace(*parts, **options)
