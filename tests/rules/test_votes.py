"""A rule from another package may misbehave. The error then says which rule, and is not blamed on the record."""

import asyncio
import math
from datetime import timedelta

import attrs
import pytest

import holdoff
from holdoff import CircuitBreaker, ConcurrencyLimit, Exceeded, Failed, Failure, RetryQueue, State, StateError, retry
from tests.drivers.calls.ways import ASYNC, SYNC, call, retry_async
from tests.drivers.reconciler.rig import DOWN, Rig
from tests.support import Flaky, policy

NAME = "odd_one"
BAD_VOTES = [
    math.nan,
    math.inf,
    -math.inf,
    "soon",
    [1],
    Exceeded(math.nan, 1),
    Exceeded(math.inf, 1),
    Exceeded(2, math.nan),
    Exceeded(2, math.inf),
]


@attrs.frozen
class Votes(holdoff.Rule):
    """Votes its `answer`, or raises it if it is a class."""

    answer: object

    def vote(self, memory, turn):
        if isinstance(self.answer, type):
            raise self.answer("it broke")
        return None, self.answer


def voting(answer, *gates):
    return policy(Votes(answer, name=NAME), *gates)


def notes(error):
    return "\n".join(getattr(error, "__notes__", ()))


async def in_a_queue(under, work):
    async def handle(item):
        return work()

    async with RetryQueue(under, handle) as queue:
        return await queue.submit("item")


@pytest.mark.parametrize("vote", BAD_VOTES, ids=repr)
def test_a_vote_that_is_no_delay_and_no_limit_is_an_error_that_names_the_rule(vote):
    with pytest.raises((ValueError, TypeError), match=NAME) as caught:
        voting(vote).step(State(), Failed(DOWN), 0)
    assert not isinstance(caught.value, StateError)


@pytest.mark.parametrize("way", [*SYNC, *ASYNC, in_a_queue])
@pytest.mark.parametrize("answer", [math.nan, "soon", KeyError])
def test_gates_get_back_what_they_granted_when_a_rule_misbehaves(clock, way, answer):
    slots, breaker = ConcurrencyLimit(1), CircuitBreaker(min_calls=1, open_for=10, probes=1)
    with pytest.raises(ConnectionError):
        retry(policy(breaker, retries=0))(Flaky(ConnectionError))()
    clock.advance(10)
    with pytest.raises((ValueError, TypeError, KeyError), match=NAME) as caught:  # `match` reads notes too
        call(clock, way, voting(answer, slots, breaker), work := Flaky(ConnectionError))
    assert (work.calls, isinstance(caught.value, StateError)) == (1, False)
    assert clock.run(asyncio.wait_for(retry_async(policy(slots, breaker), Flaky("sent")), 1)) == "sent"


@pytest.mark.parametrize("vote", [math.nan, math.inf, "soon"])
def test_a_reconciler_names_the_rule_and_leaves_the_record_as_it_was(clock, vote):
    rig = Rig(clock, voting(vote))
    rig.reconcile()
    before = rig.state()
    with pytest.raises((ValueError, TypeError), match=NAME) as caught:
        rig.fail()
    assert (rig.state(), isinstance(caught.value, StateError)) == (before, False)


def test_a_timedelta_is_a_delay_that_can_be_stored():
    state, decision = voting(timedelta(seconds=90)).step(State(), Failed(DOWN), 10)
    assert (decision.delay, decision.retry_at) == (90, 100)
    assert State.from_json(state.to_json()).decision.delay == 90


def test_a_call_waits_out_a_timedelta(clock):
    assert retry(voting(timedelta(seconds=90)))(Flaky(ConnectionError, "sent"))() == "sent"
    assert clock.waits == [90]


@pytest.mark.parametrize("error", [KeyError, ValueError, TypeError, ZeroDivisionError])
def test_an_error_in_a_vote_keeps_its_type_and_gets_a_note_that_names_the_rule(error):
    with pytest.raises(error, match="it broke") as caught:
        voting(error).step(State(), Failed(DOWN), 0)
    assert (type(caught.value), NAME in notes(caught.value)) == (error, True)


def test_an_error_after_progress_gets_the_note_too():
    @attrs.frozen
    class Forgetful(holdoff.Rule):
        def vote(self, memory, turn):
            return 1, None

        def after_progress(self, memory, ran_for):
            raise KeyError("it broke")

    under = policy(Forgetful(name=NAME))
    state, _ = under.step(State(), Failed(DOWN), 0)
    with pytest.raises(KeyError) as caught:
        under.step(state, Failed(Failure("UNAVAILABLE", ran_for=5)), 10)
    assert NAME in notes(caught.value)
