"""A cancelled child is stopped on the server."""

import asyncio
import threading

import pytest

from holdoff.adapters.flyte import install
from tests.systems.flyte.backend import HANG, action, action_id
from tests.systems.flyte.scenarios import SERVICES, names, running, submit, until


@pytest.fixture(autouse=True)
def children_run_until_told(backend):
    backend.execute = lambda request: None


async def cancel_a_child(controller):
    child, result = await running(controller, "a")
    await controller.cancel_action(child)
    await result


@pytest.mark.parametrize("service", SERVICES)
def test_a_refused_abort_recovers_with_the_defaults(backend, run, monkeypatch, service):
    monkeypatch.setenv("_U_USE_ACTIONS", str(int(service == "actions")))
    install()
    backend.answer_abort = lambda name, nth: "UNAVAILABLE" if nth == 1 else None
    run(cancel_a_child)
    assert (backend.aborted, backend.abort_calls["a"]) == (["a"], 2)


def test_an_abort_that_hangs_is_sent_again(backend, use, run):
    use(abort='attempt_timeout = "500ms"')
    backend.answer_abort = lambda name, nth: HANG if nth == 1 else None
    run(cancel_a_child)
    assert "a" in backend.aborted


@pytest.mark.parametrize(
    ("answer", "calls", "is_lost"),
    [("NOT_FOUND", 1, False), ("FAILED_PRECONDITION", 1, False), ("INVALID_ARGUMENT", 1, True), ("INTERNAL", 3, True)],
)
def test_the_waiter_is_woken_however_an_abort_ends(backend, use, run, caplog, answer, calls, is_lost):
    use(abort="total = 2")
    backend.answer_abort = lambda name, nth: answer
    run(cancel_a_child)
    assert backend.abort_calls["a"] == calls
    assert ("could not abort a, which may still run" in caplog.text) == is_lost


@pytest.mark.parametrize(("own", "left"), [("", 1), ('limiter = "100/s"', 4)], ids=["the enqueues'", "its own"])
def test_each_try_of_an_abort_takes_a_token(backend, use, run, own, left):
    bucket = use('limiter = { rate = "1/h", burst = 5 }', abort=own).policy("p").gates["limiter"]
    backend.answer_abort = lambda name, nth: "UNAVAILABLE" if nth < 3 else None
    run(cancel_a_child)
    assert sum(bucket.try_acquire() for _ in range(5)) == left


def test_an_abort_does_not_wait_behind_a_whole_backlog_of_enqueues(backend, use, run):
    use('limiter = { rate = "50/s", burst = 1 }')

    async def scenario(controller):
        child, _ = await running(controller, "a")
        backlog = submit(controller, *names("b", 300))
        await until(lambda: len(backend.landed) > 10)
        await controller.cancel_action(child)
        backlog.cancel()
        await asyncio.gather(backlog, return_exceptions=True)

    run(scenario)
    assert backend.aborted == ["a"]
    assert len(backend.landed) < 150


def test_an_abort_outlives_a_second_cancellation_and_the_controller_waits_for_it(backend, use, run):
    use()
    backend.answer_abort = lambda name, nth: "UNAVAILABLE" if nth < 6 else None

    async def scenario(controller):
        child, _ = await running(controller, "a")
        cancelling = asyncio.ensure_future(controller.cancel_action(child))
        await until(lambda: backend.abort_calls)
        cancelling.cancel()

    run(scenario)
    assert backend.aborted == ["a"]


def test_a_child_that_is_cancelled_with_its_enqueue_on_the_way_is_aborted(backend, use, run):
    use()
    may_land = threading.Event()
    backend.execute = lambda request: may_land.wait(30)

    async def scenario(controller):
        result = asyncio.ensure_future(controller.submit_action(child := action("a")))
        await until(lambda: backend.landed)
        await controller.cancel_action(child)
        await result
        may_land.set()

    run(scenario)
    assert backend.aborted == ["a"]


def test_a_cancelled_child_is_aborted_once_the_watch_shows_that_it_landed(backend, use, run):
    use(backoff='backoff = { initial = "1h", max = "1h" }')
    backend.answer = lambda name, nth: "UNAVAILABLE"

    async def scenario(controller):
        children = [action("landed"), action("never")]
        results = asyncio.gather(*map(controller.submit_action, children))
        await until(lambda: len(backend.calls) == 2)
        await asyncio.gather(*map(controller.cancel_action, children), results)
        backend.report(action_id("landed"), "QUEUED")
        backend.report(action_id("landed"), "RUNNING")
        await until(lambda: backend.aborted)

    run(scenario)
    assert backend.abort_calls == {"landed": 1}


def test_a_child_from_an_earlier_run_of_its_parent_is_aborted(backend, use, run):
    use()
    backend.report(action_id("a"), "RUNNING")

    async def scenario(controller):
        seen = await controller.get_action(action_id("a"), "a0")
        result = asyncio.ensure_future(controller.submit_action(child := action("a")))
        await until(lambda: seen.inputs_uri)
        await controller.cancel_action(child)
        await result

    run(scenario)
    assert (backend.aborted, backend.landed) == (["a"], [])
