"""Counts the lines of Python that a step runs, which no load on the machine changes. Work done in C is not seen."""

import sys

import pytest

from holdoff import Classify, Failed, Failure, Policy, State, WindowLimit

FAILED = Failed(Failure("UNAVAILABLE"))


def lines_run(work):
    lines, usual = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(usual)
    return lines


def cost_of_a_step(held, per):
    """After one failure a second, for `held` seconds."""
    policy, state = Policy(Classify(transient="UNAVAILABLE"), WindowLimit(5000, per), endless=True), State()
    for now in range(held):
        state, decision = policy.step(state, FAILED, now)
    assert decision.action == "retry"
    return lines_run(lambda: policy.step(state, FAILED, held))


@pytest.mark.parametrize("per", [10, 0.9], ids=["none ages out", "one ages out"])
def test_a_step_costs_about_the_same_however_many_failures_the_window_holds(per):
    assert cost_of_a_step(4000, per * 4000) <= 2 * cost_of_a_step(40, per * 40)
