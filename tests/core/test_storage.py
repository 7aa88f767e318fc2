"""How much of a failure is stored."""

import json
import weakref

import attrs
import pytest

from holdoff import (
    Classify,
    Failed,
    Failure,
    State,
    StateError,
    Tracker,
)
from holdoff.core import failure
from tests.support import policy

ANYTHING = Classify(transient="*")


def fail(policy, failure, state=None, now=0):
    return policy.step(state or State(), Failed(failure), now, lambda: 0.0)


def stored(failure):
    return fail(policy(ANYTHING), failure)[1].failure


def test_a_failure_is_stored_whole_up_to_the_last_byte():
    room = failure.STORED_BYTES - len(json.dumps({"code": "x:y", "message": ""}))
    assert stored(Failure("x:y", "m" * room)).message == "m" * room
    assert stored(Failure("x:y", "m" * (room + 1))).message == "m" * 972 + "..."


@pytest.mark.parametrize("field", ["code", "message", "where"])
@pytest.mark.parametrize("text", ["m" * 5000, "\U0001f4a5" * 110], ids=["long", "wide"])
def test_a_lone_failure_is_cut_whichever_field_is_large(field, text):
    kept = stored(attrs.evolve(Failure("x:y"), **{field: text}))
    assert len(json.dumps(failure.to_dict(kept))) <= 1300
    assert getattr(kept, field).endswith("...")


def test_a_state_does_not_keep_alive_an_exception_that_a_predicate_saw():
    class Refused(Exception):
        pass

    tracker, refused = Tracker(policy(Classify(transient=lambda error: True))), Refused()
    assert tracker.failed("key", refused).action == "retry"
    alive = weakref.ref(refused)
    del refused
    assert alive() is None


def test_a_time_that_could_not_be_read_back_is_not_written():
    with pytest.raises(ValueError, match="not JSON compliant"):
        State(since=float("inf")).to_json()


def test_a_record_may_hold_100_causes_and_no_more():
    chain = {"code": "x:y"}
    for _ in range(100):
        chain = {"code": "x:y", "cause": chain}
    assert len(list(failure.from_dict(chain).chain())) == 101
    with pytest.raises(ValueError, match="more than 100 nested causes"):
        failure.from_dict({"code": "x:y", "cause": chain})


@pytest.mark.parametrize("count", ["3", True, None, [3]])
def test_a_give_up_whose_count_is_no_number_is_damage(count):
    record = json.loads(fail(policy(ANYTHING, retries=0), Failure("x:y"))[0].to_json())
    record["decision"]["count"] = count
    with pytest.raises(StateError, match="count: expected a number"):
        State.from_json(json.dumps(record))
