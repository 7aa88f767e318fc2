"""The situations that a workload can express, under their names in situations.py.

Nothing can be done to a simulation from outside, so here the clients shut the gates for one another.
"""

import pytest

import holdoff
from tests.contract.differences import DEADLINE_FROM_FIRST_ATTEMPT, WAIT_WHEN_REFUSED
from tests.contract.gates import ALONE, GATES, NEVER

DRIVERS = {"simulated_call": "call", "simulated_queue": "queue"}
# A simulation makes fresh copies of its gates, so none starts half open.
FRESH = {label: kinds for label, kinds in GATES.items() if all(kind.bears_failures for kind in kinds)}

each_driver = pytest.mark.parametrize("driver", DRIVERS)
each_set_of_gates = pytest.mark.parametrize("kinds", FRESH.values(), ids=FRESH)


# These are alone: together, the first to shut would hide the others.
each_that_delays = pytest.mark.parametrize("gate", [gate for gate in ALONE if gate.admits])
each_that_refuses = pytest.mark.parametrize("gate", [gate for gate in ALONE if gate.refuses and gate.bears_failures])


def simulate(workload, kinds, *rules, retries=2, backoff=1, shut_for=NEVER):
    policy = holdoff.Policy(
        holdoff.Classify(transient="UNAVAILABLE"),
        holdoff.ConsecutiveLimit(retries),
        holdoff.Backoff(backoff, max=backoff, jitter="none"),
        *rules,
        *(kind(None, shut_for).make() for kind in kinds),
        endless=True,
    )
    (result,) = holdoff.simulate(policy, workload=workload).results.values()
    return result


def outage(driver, clients=1, down_for=0, **settings):
    """All come at 0, and each attempt takes a second."""
    usual = {"spread": 0, "capacity": 1000, "down_at": 0, "latency": 1, "until": 1000, "error": "UNAVAILABLE"}
    return holdoff.Outage(driver=DRIVERS[driver], clients=clients, down_for=down_for, **usual | settings)


def ended(result):
    """Attempts, successes and give-ups. A client that is left waiting would show that something is still held."""
    assert result.unfinished == 0
    return result.attempts, result.succeeded, dict(result.give_ups)


@each_set_of_gates
@each_driver
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        pytest.param({}, (1, 1, {}), id="success"),
        pytest.param({"down_for": 1}, (2, 1, {}), id="failure_then_success"),
        pytest.param({"down_for": 999}, (3, 0, {"consecutive": 1}), id="giving_up"),
        pytest.param({"down_for": 1, "error": "NOT_FOUND"}, (1, 0, {"fatal": 1}), id="fatal_failure"),
    ],
)
def test_outcomes(settings, expected, driver, kinds):
    assert ended(simulate(outage(driver, **settings), kinds)) == expected


@each_set_of_gates
def test_progress_then_failure(kinds):
    fleet = holdoff.Fleet(jobs=1, spread=0, broken=1, preemption_rate=0, crash_error="UNAVAILABLE", startup=1, until=99)
    result = simulate(fleet, kinds, holdoff.TotalLimit(4))
    assert ended(result) == (5, 0, {"total": 1})
    assert [gate for gate, figures in result.gates.items() if figures.held] == []


@each_that_refuses
@each_driver
def test_retry_refused(driver, gate):
    result = simulate(outage(driver, down_for=9), [gate], retries=5, shut_for=30)
    waits = driver in WAIT_WHEN_REFUSED
    assert ended(result)[1:] == ((1, {}) if waits else (0, {gate.role: 1}))
    assert result.gates[gate.role].held > 0


@each_that_delays
@each_driver
def test_first_attempt_waits_then_goes(driver, gate):
    clients = gate.admits + 1
    result = simulate(outage(driver, clients), [gate], retries=0, shut_for=1)
    assert ended(result) == (clients, clients, {})
    assert (result.gates[gate.role].held, result.peak_load) == (1, gate.admits)


@each_set_of_gates
@each_driver
def test_deadline_in_backoff(driver, kinds):
    result = simulate(outage(driver, down_for=1, until=2), kinds, holdoff.Deadline(60), backoff=NEVER)
    assert ended(result) == (1, 0, {"deadline": 1})


@each_that_delays
@each_driver
def test_deadline_and_a_first_wait(driver, gate):
    clients = gate.admits + 1
    result = simulate(outage(driver, clients, latency=10), [gate], holdoff.Deadline(5), shut_for=10)
    spared = driver in DEADLINE_FROM_FIRST_ATTEMPT
    assert ended(result) == ((clients, clients, {}) if spared else (gate.admits, gate.admits, {"deadline": 1}))


@each_that_delays
@each_driver
def test_deadline_ends_a_retrys_wait(driver, gate):
    """The first half fail at 10. The second half then have the slots, and the tokens are spent."""

    def gave_up(until):
        workload = outage(driver, 2 * gate.admits, down_for=999, latency=10, until=until)
        return simulate(workload, [gate], holdoff.Deadline(15)).give_ups.get("deadline", 0)

    assert gave_up(until=14.9) == 0
    assert gave_up(until=15.1) >= gate.admits
