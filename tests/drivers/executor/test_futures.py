"""It behaves as `concurrent.futures` says. A test that takes `pool` holds `ThreadPoolExecutor` to the same."""

import asyncio
import functools
import sys
import threading
from concurrent import futures
from concurrent.futures.thread import BrokenThreadPool

import pytest

import holdoff
from holdoff import ConcurrencyLimit, RetryExecutor, TokenBucket
from tests.drivers.executor.work import Held, in_backoff, settle, slow_policy
from tests.isolation import PATIENCE
from tests.support import Flaky, policy


@pytest.fixture(params=["holdoff", "standard"])
def pool(request):
    return functools.partial(RetryExecutor, slow_policy()) if request.param == "holdoff" else futures.ThreadPoolExecutor


def test_submit_passes_every_keyword_on(pool):
    with pool(1) as executor:
        assert executor.submit(dict, fn=1, self=2, group=3).result() == {"fn": 1, "self": 2, "group": 3}


def test_map_keeps_the_order_and_raises_where_the_error_is(pool):
    with pool(4) as executor:
        results = executor.map(divmod, [7, 8, 9], [2, 0, 4])
        assert next(results) == (3, 1)
        with pytest.raises(ZeroDivisionError):
            next(results)


@pytest.mark.parametrize("error", [KeyboardInterrupt, SystemExit, StopIteration, futures.CancelledError])
def test_any_exception_goes_to_the_future_and_the_thread_lives(pool, error):
    with pool(1) as executor:
        assert type(executor.submit(Flaky(error)).exception(PATIENCE)) is error
        settle(executor)


def test_only_work_that_has_not_begun_can_be_cancelled(pool):
    held, never, called = Held("ok"), Flaky(None), []
    with pool(1) as executor:
        running, queued = held.start_in(executor), executor.submit(never)
        queued.add_done_callback(called.append)
        assert (running.running(), queued.running()) == (True, False)
        assert (running.cancel(), queued.cancel(), queued.cancel()) == (False, True, True)
        held.release()
    assert (running.result(), running.running(), running.cancel()) == ("ok", False, False)
    assert (queued.cancelled(), never.calls, called) == (True, 0, [queued])


def test_shutdown_without_waiting_still_runs_what_was_submitted(pool):
    executor, held = pool(1), Held()
    held.start_in(executor)
    queued = executor.submit(str, 1)
    executor.shutdown(wait=False)
    with pytest.raises(RuntimeError, match="cannot schedule new futures after shutdown"):
        executor.submit(int)
    held.release()
    executor.shutdown()
    assert queued.result(0) == "1"


def test_threads_are_named_initialized_once_limited_and_joined(pool):
    together, started = threading.Barrier(3, timeout=PATIENCE), []
    with pool(3, "uploads", lambda tag: started.append((tag, threading.current_thread())), ["tag"]) as executor:
        assert started == []
        list(executor.map(lambda _: together.wait(), range(30)))
    assert sorted((tag, thread.name) for tag, thread in started) == [("tag", f"uploads_{n}") for n in range(3)]
    assert not any(thread.is_alive() for _, thread in started)


def test_an_initializer_that_fails_breaks_the_pool(pool):
    initializer = Held(ZeroDivisionError)
    with pool(1, initializer=initializer) as executor:
        queued = [executor.submit(int), executor.submit(int)]
        initializer.release()
        assert [type(future.exception(PATIENCE)) for future in queued] == [BrokenThreadPool] * 2
        with pytest.raises(BrokenThreadPool):
            executor.submit(int)


def test_its_own_thread_cannot_wait_for_it(pool):
    with pool(1) as executor:
        assert type(executor.submit(executor.shutdown).exception(PATIENCE)) is RuntimeError


def test_the_threads_of_an_executor_that_is_dropped_finish_its_work_and_leave(pool):
    thread = pool(1).submit(threading.current_thread).result(PATIENCE)
    thread.join(PATIENCE)
    assert not thread.is_alive()


def test_leaving_the_block_waits_for_retries_even_after_an_error(clock):
    with pytest.raises(ZeroDivisionError), RetryExecutor(policy()) as executor:  # noqa: PT012
        future = executor.submit(Flaky(ConnectionError, ConnectionError, "ok"))
        raise ZeroDivisionError
    assert future.result(0) == "ok"


def test_work_in_backoff_can_be_cancelled_and_waiters_hear_of_it():
    with RetryExecutor(slow_policy(), 1) as executor:
        future = in_backoff(executor)
        threading.Thread(target=future.cancel).start()
        assert list(futures.as_completed([future], PATIENCE)) == [future]
    assert future.cancelled()
    assert futures.wait([future], 0).done == {future}


def test_a_cancel_during_an_attempt_makes_it_the_last(new):
    held, retried = Held(ConnectionError), Flaky(None)
    future = held.start_in(new(policy(wait=0), on_retry=retried))
    assert not future.cancel()
    held.release()
    assert (holdoff.why(future.exception(PATIENCE)).rule, held.calls, retried.calls) == ("stopped", 1, 0)


def test_a_hook_can_cancel_its_own_future(new):
    held, answers = Held(ConnectionError), []
    executor = new(policy(wait=0), 1, on_retry=lambda *_: answers.append(future.cancel()))
    future = held.start_in(executor)
    held.release()
    executor.shutdown()
    assert (answers, future.cancelled(), held.calls) == ([True], True, 1)


def test_a_cancel_as_the_gates_are_passed_gives_the_token_back(new):
    class Slow(holdoff.Gate):
        def admit(self, request, now):
            request.defer(asked)
            return holdoff.Permit()

    asked, bucket, work = Held(), TokenBucket(1e-4, 1), Flaky(None)
    executor = new(policy(Slow(), bucket), 1)
    future = executor.submit(work)
    asked.wait_until_begun()
    assert future.cancel()
    asked.release()
    executor.shutdown()
    assert (work.calls, bucket.try_acquire()) == (0, True)


def test_a_cancel_that_interrupts_a_gate_takes_effect_afterwards(new):
    """As that of a finalizer may. To take the pool's lock there could deadlock."""

    class Interrupted(holdoff.Gate):
        def admit(self, request, now):
            answers.extend(future.cancel() for future in waiting)
            return holdoff.Permit()

    answers, waiting = [], []
    executor = new(slow_policy(Interrupted()), 1)
    waiting.append(in_backoff(executor))
    settle(executor)
    assert (answers, waiting[0].cancelled()) == ([False], True)


def test_cancel_futures_ends_every_wait_and_all_retries(new):
    executor, held = new(slow_policy(ConcurrencyLimit(1)), 2), Held(ConnectionError)
    backing_off = in_backoff(executor)
    running, at_the_gate = held.start_in(executor), executor.submit(int)
    executor.shutdown(wait=False, cancel_futures=True)
    assert futures.wait([backing_off, running, at_the_gate], 0).done == {backing_off, at_the_gate}
    held.release()
    executor.shutdown()
    assert (backing_off.cancelled(), at_the_gate.cancelled(), held.calls) == (True, True, 1)
    assert holdoff.why(running.exception(0)).rule == "stopped"


def test_a_map_that_times_out_leaves_no_retries_behind():
    with RetryExecutor(slow_policy()) as executor, pytest.raises(TimeoutError):  # the block's end would wait for them
        list(executor.map(Flaky(ConnectionError), range(5), timeout=0.01))


def test_a_callback_can_submit_and_cannot_kill_a_thread(new, caplog):
    executor, held, more = new(policy(), 1), Held(), []
    future = held.start_in(executor)
    future.add_done_callback(lambda _: more.append(executor.submit(str, 1)))
    future.add_done_callback(Flaky(SystemExit))
    held.release()
    settle(executor)
    assert more[0].result(PATIENCE) == "1"
    assert "callback raised SystemExit" in caplog.text


def test_cancelling_what_run_in_executor_returns_cancels_the_work():
    async def main(executor):
        run, forever = asyncio.get_running_loop().run_in_executor, Flaky(ConnectionError)
        waiting = run(executor, forever)
        assert await run(executor, str, 1) == "1"
        waiting.cancel()
        await asyncio.sleep(0)
        return forever.calls

    with RetryExecutor(slow_policy(), 1) as executor:
        assert asyncio.run(main(executor)) == 1


def test_it_makes_do_with_the_threads_that_the_system_gives(new, monkeypatch):
    executor, starved, held = new(policy(), 4), new(policy()), Held()
    held.start_in(executor)
    monkeypatch.setattr(threading.Thread, "start", Flaky(RuntimeError("can't start new thread")))
    queued = executor.submit(str, 1)
    held.release()
    assert queued.result(PATIENCE) == "1"
    with pytest.raises(RuntimeError, match="can't start new thread"):
        starved.submit(int)


def test_a_callback_that_exits_leaves_no_other_future_pending(new):
    executor = new(slow_policy(), 1)
    first, second = in_backoff(executor), in_backoff(executor)
    first.add_done_callback(sys.exit)
    with pytest.raises(SystemExit):
        executor.shutdown(cancel_futures=True)
    assert second.cancelled()


def test_a_signal_handler_that_interrupts_the_executor_cannot_wait_for_it(new):
    executor = new(slow_policy())
    with pytest.raises(RuntimeError, match="pass wait=False"):
        executor._pool._lock.run(lambda _: executor.shutdown(), None)
