"""What the executor adds to a thread pool. tests/contract plays it through every gate."""

import contextvars
import functools
import gc
import io
import logging
import threading
import weakref

import pytest
from opentelemetry.sdk.trace import TracerProvider

import holdoff
from holdoff import ConcurrencyLimit, RetryExecutor, TokenBucket
from tests.drivers.executor.work import Held, in_backoff, settle, slow_policy
from tests.isolation import PATIENCE
from tests.support import Flaky, policy

OUTER = policy(holdoff.Classify(transient=ConnectionError, fatal="gave_up:*"))


def test_a_call_is_retried_after_each_backoff(new, clock):
    work = Flaky(ConnectionError, ConnectionError, "ok")
    assert new(policy()).submit(work).result(PATIENCE) == "ok"
    assert (work.calls, clock.waits, clock.now()) == (3, [1, 2], 3)


def test_giving_up_fails_that_call_alone_with_its_own_error(new, clock):
    executor, error = new(policy(), 1), ConnectionError()
    failing, other = executor.submit(Flaky(error)), executor.submit(Flaky(ConnectionError, "ok"))
    assert failing.exception(PATIENCE) is error
    assert (holdoff.why(error).rule, holdoff.why(error).attempts, other.result(PATIENCE)) == ("total", 4, "ok")


def test_a_deadline_counts_the_first_attempt_and_not_the_wait_for_a_thread(new, clock):
    def slow():
        clock.advance(4)
        raise ConnectionError

    executor, held = new(policy(holdoff.Deadline(10), retries=9), 1), Held()
    held.start_in(executor)
    future = executor.submit(slow)
    clock.advance(100)
    held.release()
    why = holdoff.why(future.exception(PATIENCE))
    assert (why.rule, why.attempts, clock.now()) == ("deadline", 2, 109)


def test_work_in_backoff_holds_no_thread(new):
    executor, work = new(slow_policy(), 1), Flaky(ConnectionError)
    futures = [executor.submit(work) for _ in range(50)]
    settle(executor)
    assert (work.calls, any(future.done() or future.running() for future in futures)) == (50, False)


@pytest.mark.parametrize(
    "gate", [lambda: TokenBucket(1e-4, 1, per_group=True), lambda: ConcurrencyLimit(1, per_group=True)]
)
def test_work_at_a_gate_holds_no_thread(new, gate):
    executor, first = new(policy(gate()), 2, group=lambda group="busy": group), Held()
    first.start_in(executor)
    waiting = [executor.submit(str, "busy") for _ in range(50)]
    assert executor.submit(str, "other").result(PATIENCE) == "other"
    assert not any(future.done() for future in waiting)
    first.release()


def test_a_retry_starts_while_the_only_other_thread_is_busy(new):
    """The thread that set the timer has since taken long work, so a new one must keep the time."""
    held, failed = Held(), threading.Event()
    executor = new(policy(wait=0.02), 2, on_retry=lambda *_: failed.set())
    future = executor.submit(Flaky(ConnectionError, "ok"))
    assert failed.wait(PATIENCE)
    held.start_in(executor)
    assert future.result(PATIENCE) == "ok"
    held.release()


def test_retries_that_fall_due_together_get_all_the_threads(new):
    together, tried = threading.Barrier(4, timeout=PATIENCE), set()

    def work(number):
        if number not in tried:
            tried.add(number)
            raise ConnectionError
        return together.wait()

    assert sorted(new(policy(wait=0.01), 4).map(work, range(4))) == [0, 1, 2, 3]


def test_a_backlog_keeps_to_a_limiter_and_its_costs(new, clock):
    executor = new(policy(TokenBucket(1, 2, weighted=True)), 1, cost=lambda _: 2)
    assert list(executor.map(lambda _: clock.now(), range(4), timeout=PATIENCE)) == pytest.approx([0, 2, 4, 6])


def test_settle_gives_back_what_was_not_used(new, clock):
    executor = new(policy(TokenBucket(1, 5, weighted=True)), 1, cost=lambda: 5, settle=lambda result: 1)
    assert [executor.submit(clock.now).result(PATIENCE) for _ in range(2)] == pytest.approx([0, 1])


def test_hooks_get_the_error_and_the_decision_before_the_future_ends(new, clock):
    heard, error = [], ConnectionError()

    def hook(error, decision):
        heard.append((error, decision.action))

    new(policy(retries=1), on_retry=hook, on_give_up=hook).submit(Flaky(error)).exception(PATIENCE)
    assert heard == [(error, "retry"), (error, "give_up")]


def test_an_error_in_a_hook_is_logged_and_changes_nothing(new, clock, caplog):
    broken, work = Flaky(ZeroDivisionError), Flaky(ConnectionError)
    future = new(policy(retries=1), on_retry=broken, on_give_up=broken).submit(work)
    assert (type(future.exception(PATIENCE)), work.calls) == (ConnectionError, 2)
    assert caplog.text.count("raised ZeroDivisionError") == 2


def test_read_result_and_recover(new, clock):
    executor = new(policy(), read_result=lambda value: value is None, recover=lambda error: "was there")
    assert executor.submit(Flaky(None, "ok")).result(PATIENCE) == "ok"
    assert executor.submit(Flaky(FileExistsError)).result(PATIENCE) == "was there"


@pytest.mark.parametrize("option", ["read_result", "recover"])
def test_a_fault_in_an_option_fails_that_call_and_frees_its_slot(new, option):
    executor = new(policy(ConcurrencyLimit(1)), 1, **{option: Flaky(ZeroDivisionError, None)})
    work = Flaky(FileExistsError if option == "recover" else 1)
    assert type(executor.submit(work).exception(PATIENCE)) is ZeroDivisionError
    assert executor.submit(work).exception(PATIENCE) is None


@pytest.mark.parametrize(("rewind", "expected"), [(True, b"body"), (False, b"")])
@pytest.mark.parametrize("how", ["position", "keyword", "partial"])
def test_a_file_is_rewound_for_a_retry(new, clock, how, rewind, expected):
    flaky, file, executor = Flaky(ConnectionError, None), io.BytesIO(b"body"), new(policy(), rewind=rewind)

    def upload(file):
        body = file.read()
        return flaky() or body

    submit = {
        "position": lambda: executor.submit(upload, file),
        "keyword": lambda: executor.submit(upload, file=file),
        "partial": lambda: executor.submit(functools.partial(upload, file)),
    }
    assert submit[how]().result(PATIENCE) == expected


def test_a_body_that_has_been_read_is_not_sent_again(new, clock):
    def upload(body):
        next(body)
        raise ConnectionError

    error = new(policy()).submit(upload, iter("abc")).exception(PATIENCE)
    assert (holdoff.why(error).rule, holdoff.why(error).attempts) == ("body_consumed", 1)


def test_each_call_has_the_context_of_its_submit(new, clock):
    user, seen = contextvars.ContextVar("user"), []
    executor = new(policy(retries=1), 1, on_retry=lambda *_: seen.append(user.get()))

    def work():
        seen.append(user.get())
        user.set("changed")
        raise ConnectionError

    user.set("a")
    executor.submit(work).exception(PATIENCE)
    assert (seen, executor.submit(user.get).result(PATIENCE)) == (["a", "changed", "changed"], "a")


def test_a_give_up_inside_a_call_is_not_retried(new, clock):
    work = Flaky(ConnectionError)
    future = new(OUTER).submit(holdoff.retry(policy(name="inner"))(work))
    assert (holdoff.why(future.exception(PATIENCE)).failure.code, work.calls) == ("gave_up:inner", 4)


def test_its_own_give_up_is_not_retried_by_the_caller(new, clock):
    work, executor = Flaky(ConnectionError), new(policy(name="inner"))
    with pytest.raises(ConnectionError) as raised:
        holdoff.retry(OUTER)(lambda: executor.submit(work).result(PATIENCE))()
    assert (holdoff.why(raised.value).failure.code, work.calls) == ("gave_up:inner", 4)


def test_calls_that_share_one_error_each_get_their_retries(new, clock):
    work, executor = Flaky(ConnectionError()), new(policy(), 1)
    for future in [executor.submit(work) for _ in range(3)]:
        future.exception(PATIENCE)
    assert work.calls == 12


def test_within_limits_a_call_even_after_the_block_has_been_left(new, clock):
    held, executor = Held(ConnectionError), new(policy(retries=9))
    with holdoff.within("5s"):
        future = held.start_in(executor)
    held.release()
    assert (holdoff.why(future.exception(PATIENCE)).rule, held.calls, clock.waits) == ("within", 3, [1, 2])
    assert holdoff.why(executor.submit(held).exception(PATIENCE)).rule == "total"


def test_a_call_whose_time_runs_out_while_it_waits_for_a_thread_is_never_made(new, clock):
    executor, held, work = new(policy(), 1), Held(), Flaky(None)
    held.start_in(executor)
    with holdoff.within("5s"):
        future = executor.submit(work)
    clock.advance(6)
    held.release()
    assert (holdoff.why(future.exception(PATIENCE)).rule, work.calls) == ("within", 0)


def test_within_limits_retries_that_a_call_begins_late(new, clock):
    held, inner = Held(), Flaky(ConnectionError)
    with holdoff.within("5s"):
        future = new(OUTER).submit(lambda: held() or holdoff.call(policy(), inner))
    held.wait_until_begun()
    clock.advance(6)
    held.release()
    assert (type(future.exception(PATIENCE)), inner.calls) == (ConnectionError, 1)


def test_a_call_can_reach_its_attempt(new, clock):
    seen = []

    def work():
        seen.append((holdoff.current_attempt().number, holdoff.current_attempt().timeout))
        raise ConnectionError

    with holdoff.within("4s"):
        new(policy(attempt_timeout=2), expose_attempt=True).submit(work).exception(PATIENCE)
    assert seen == [(1, 2), (2, 2), (3, 1)]


def test_logs_name_the_function_and_never_its_arguments(new, clock, caplog):
    def upload(token):
        raise ConnectionError

    with caplog.at_level(logging.INFO, "holdoff"):
        new(policy(retries=1, name="api")).submit(upload, "hunter2").exception(PATIENCE)
    assert [record.levelname for record in caplog.records] == ["INFO", "WARNING"]
    assert all(message.startswith(f"policy api, {upload.__qualname__}: ") for message in caplog.messages)
    assert "hunter2" not in caplog.text


def test_retries_are_events_on_the_submitters_span(new, clock):
    with TracerProvider(shutdown_on_exit=False).get_tracer("test").start_as_current_span("batch") as span:
        new(policy(retries=1)).submit(Flaky(ConnectionError)).exception(PATIENCE)
    assert [event.name for event in span.events] == ["holdoff.retry", "holdoff.give_up"]


def test_metrics_count_its_work_until_it_shuts_down(points):
    def items():
        found = [each for each in points("holdoff.queue.items") if each.attributes["holdoff.policy"] == "threads"]
        return {each.attributes["holdoff.state"]: each.value for each in found}

    executor, held = RetryExecutor(policy(wait=1000, name="threads"), 1), Held()
    try:
        in_backoff(executor)
        held.start_in(executor)
        executor.submit(int), executor.submit(int)
        assert items() == {"waiting": 1, "running": 1, "ready": 2}
        assert [each.value for each in points("holdoff.retries")] == [1]
    finally:
        held.release()
        executor.shutdown(cancel_futures=True)
    assert items() == {}


class Payload:
    pass


def test_work_that_waits_keeps_no_locals_alive(new):
    refs = []

    def work():
        refs.append(weakref.ref(local := Payload()))
        raise ConnectionError(type(local).__name__)

    in_backoff(new(slow_policy(), 1), work)
    gc.collect()
    assert refs[0]() is None


@pytest.mark.parametrize("outcome", ["ok", KeyError, ConnectionError], ids=["success", "give-up", "cancel"])
def test_a_future_that_has_ended_keeps_no_arguments_alive(new, outcome):
    executor, payload = new(slow_policy(), 1), Payload()
    in_backoff(executor)  # so the scheduler is never cleared
    future, ref = executor.submit(Flaky(outcome), payload), weakref.ref(payload)
    settle(executor)
    future.cancel()
    if outcome is KeyError:
        future.exception().__traceback__ = None
    del payload
    gc.collect()
    assert ref() is None
