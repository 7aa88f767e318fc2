"""Delay rules, hints, and what a rule is told of the last wait."""

import attrs
import pytest

from holdoff import (
    Backoff,
    Classify,
    Failed,
    Failure,
    Policy,
    Rule,
    Schedule,
    State,
)
from tests.support import policy

ANYTHING = Classify(transient="*")


def fail(policy, failure, state=None, now=0):
    return policy.step(state or State(), Failed(failure), now, lambda: 0.0)


@pytest.mark.parametrize("rule", [Schedule([5, 9]), Backoff(5, factor=1.8, jitter="none")])
def test_a_short_hint_neither_shortens_a_wait_nor_restarts_the_series(rule):
    hinted, waiting = Failure("x:y", retry_after=1), Policy(ANYTHING, rule, endless=True)
    state, first = fail(waiting, hinted)
    assert (first.delay, fail(waiting, hinted, state)[1].delay) == (5, 9)


def test_a_wait_too_large_for_a_float_is_the_longest_wait():
    _, decision = fail(policy(ANYTHING), Failure("x:y"), State(memory={"backoff": 5000}))
    assert decision.delay == 1000


def test_a_rule_is_told_the_last_wait_which_is_0_at_first():
    @attrs.frozen
    class OneMore(Rule):
        paces = True

        def vote(self, memory, turn):
            return None, turn.last_delay + 1

    growing = Policy(ANYTHING, OneMore(), endless=True)
    state, first = fail(growing, Failure("x:y"))
    assert (first.delay, fail(growing, Failure("x:y"), state)[1].delay) == (1, 2)


def test_a_factor_of_1_keeps_the_wait_the_same():
    steady = Policy(ANYTHING, Backoff(5, factor=1, jitter="none"), endless=True)
    state, first = fail(steady, Failure("x:y"))
    assert (first.delay, fail(steady, Failure("x:y"), state)[1].delay) == (5, 5)
