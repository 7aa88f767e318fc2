"""Holding a witness to its claims."""

import json

from holdoff import Failed, Progress, Started, State
from holdoff.analysis.trace import format_event, parse_event


def replay(policy, report):
    """Play the witness as `replay --jitter min` reads it, and return the decision on each failure."""
    state, decisions, clock, started = State(), [], 0, 0
    for line in (format_event(at, event) for at, event in report.witness()):
        at, event = parse_event(json.loads(line))
        assert not state.decision.final
        assert at >= max(clock, state.decision.retry_at or 0), "it acts before the retry time"
        clock, started = at, at if isinstance(event, Started) else started
        state, decision = policy.step(state, event, at, lambda: 0.0)
        if isinstance(event, Failed):
            assert started + (event.failure.ran_for or 0) <= at, "it claims more running than there was time for"
            decisions.append(decision)
        else:
            assert isinstance(event, Started | Progress)

    retries = sum(decision.action == "retry" for decision in decisions)
    assert len(decisions) == report.witness_attempts
    if report.bounded:
        assert (retries, decisions[-1].action) == (len(decisions) - 1, "give_up")
        assert len(decisions) <= report.max_attempts
        assert report.exact == (len(decisions) == report.max_attempts)
    else:
        assert retries == len(decisions) >= 50
    return decisions
