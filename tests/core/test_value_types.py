"""Signatures, equality and text of the core's values."""

import inspect

import pytest

from holdoff import (
    Backoff,
    Classify,
    Decision,
    Failed,
    Failure,
    State,
    TokenBucket,
)
from holdoff.core.decision import GIVE_UP, RETRY
from tests.support import policy

ANYTHING = Classify(transient="*")


def fail(policy, failure, state=None, now=0):
    return policy.step(state or State(), Failed(failure), now, lambda: 0.0)


@pytest.mark.parametrize(
    ("cls", "names"),
    [(Failure, ["code", "message"]), (Backoff, ["initial", "max", "factor", "jitter", "reset_after"])],
)
def test_all_other_arguments_need_their_keyword(cls, names):
    parameters = inspect.signature(cls).parameters.values()
    assert [parameter.name for parameter in parameters if parameter.kind != parameter.KEYWORD_ONLY] == names


def test_states_and_policies_can_be_members_of_a_set():
    def both():
        made = policy(ANYTHING)
        return {made, fail(made, Failure("x:y"))[0]}

    assert both() == both()
    assert len(both()) == 2


def test_a_gate_is_equal_only_to_itself():
    assert len({TokenBucket(1), TokenBucket(1)}) == 2


@pytest.mark.parametrize(
    ("decision", "text"),
    [
        (Decision(RETRY, None, "user", 1, 0.0, 5.0), "retry in 0s after failure 1 (user)"),
        (Decision(GIVE_UP, attempts=1, rule="mine", count=3), "gave up by rule mine after 1 failed attempt"),
        (Decision(GIVE_UP, attempts=2, rule="mine", limit=3), "gave up by rule mine after 2 failed attempts"),
    ],
)
def test_a_decision_says_only_what_it_knows(decision, text):
    assert str(decision) == text
