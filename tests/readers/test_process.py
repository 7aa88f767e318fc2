"""How a process ended."""

import subprocess

import pytest

from holdoff import Classify, Failed, Policy, State, TotalLimit, read

POLICY = Policy(Classify(transient="exit:1 ~ out of memory"), TotalLimit(1))


@pytest.mark.parametrize(
    ("captured", "action"),
    [
        ({"stderr": b"\xff hunter2: Out of memory\n"}, "retry"),
        ({"output": "noise\n" * 100_000 + "hunter2: out of memory\n"}, "retry"),
        ({"stderr": "hunter2: no such file"}, "give_up"),
        ({}, "give_up"),
    ],
    ids=["bytes", "long text", "other text", "nothing"],
)
def test_a_pattern_sees_the_output_that_was_captured_and_no_record_keeps_it(captured, action):
    failure = read(subprocess.CalledProcessError(1, ["make"], **captured))
    state, decision = POLICY.step(State(), Failed(failure), 0.0)
    assert (decision.action, "hunter2" in f"{failure} {state.to_json()}") == (action, False)
