"""The real SDK's watch, against a backend that breaks it."""

import flyte.errors
import pytest

import holdoff
from holdoff.adapters.flyte import install
from tests.systems.flyte.backend import END, HANG, action_id
from tests.systems.flyte.scenarios import SERVICES, running, submit, until


@pytest.fixture(autouse=True)
def children_run_until_told(backend):
    backend.execute = lambda request: None


def across_a_break(backend, how):
    """A child ends while the watch is down."""

    async def scenario(controller):
        _, result = await running(controller, "a")
        backend.end_watches(how)
        backend.report(action_id("a"))
        return await result

    return scenario


def test_a_cancelled_watch_recovers_with_the_defaults(backend, run):
    install()
    assert not run(across_a_break(backend, "CANCELLED")).has_error()
    assert backend.watch_calls == 2


@pytest.mark.parametrize("service", SERVICES)
@pytest.mark.parametrize("how", ["CANCELLED", "UNAVAILABLE", END])
def test_a_watch_recovers_however_it_ends(backend, use, run, monkeypatch, how, service):
    monkeypatch.setenv("_U_USE_ACTIONS", str(int(service == "actions")))
    use(watch="consecutive = 3")
    backend.answer_watch = lambda nth: how if nth in (2, 3) else None
    assert not run(across_a_break(backend, how)).has_error()
    assert backend.watch_calls == 4


def test_a_watch_that_never_answers_is_timed_out(backend, use, run):
    use(watch='progress_timeout = "500ms"\nclassify.transient = ["...", "timeout:progress"]')
    backend.answer_watch = lambda nth: HANG if nth == 2 else None
    assert not run(across_a_break(backend, END)).has_error()
    assert backend.watch_calls >= 3


def test_a_watch_that_was_open_before_install_comes_under_the_policy(backend, use, run):
    backend.execute = lambda request: backend.report(request.action_id, "RUNNING")

    async def scenario(controller):
        _, early = await running(controller, "early")
        use()
        await running(controller, "late")
        await until(lambda: backend.watch_calls == 2)
        backend.end_watches("CANCELLED")
        backend.report(action_id("early"))
        return await early

    assert not run(scenario).has_error()
    assert backend.watch_calls == 3


@pytest.mark.parametrize("how", ["CANCELLED", "UNAVAILABLE", END, "the server is gone"])
def test_a_watch_that_gives_up_fails_those_who_wait_and_those_who_come_later(backend, use, run, how):
    use(watch="consecutive = 2")
    backend.answer = lambda name, nth: "RESOURCE_EXHAUSTED" if name == "retrying" else None

    async def scenario(controller):
        (_, landed), retrying = await running(controller, "landed"), submit(controller, "retrying")
        await until(lambda: "retrying" in backend.calls)
        backend.answer_watch = lambda nth: how
        backend.stop() if how == "the server is gone" else backend.end_watches(how)
        done = [await landed, *await retrying, *await submit(controller, "later")]
        with pytest.raises(flyte.errors.RuntimeSystemError, match="by rule consecutive"):
            await controller.watch_for_errors()
        return [*done, *await submit(controller, "last")]

    for done in run(scenario):
        assert isinstance(done.client_err, flyte.errors.RuntimeSystemError)
        assert done.client_err.code == "InformerWatchFailure"
        assert "by rule consecutive (reached 3, limit 2)" in str(done.client_err)
        assert holdoff.why(done.client_err.__cause__).rule == "consecutive"
    assert set(backend.calls) == {"landed", "retrying"}


def test_a_watch_that_gives_up_before_its_first_message_fails_the_first_submit(backend, use, run):
    use(watch='classify.fatal = ["PERMISSION_DENIED"]')
    backend.answer_watch = lambda nth: "PERMISSION_DENIED"
    (done,) = run(lambda controller: submit(controller, "a"))
    assert holdoff.why(done.client_err.__cause__).failure.code == "grpc:PERMISSION_DENIED"
    assert (backend.watch_calls, backend.landed) == (1, [])


def test_a_fault_in_the_watchs_policy_hangs_nothing(backend, run):
    install(watch=holdoff.Policy(holdoff.Classify(transient=[lambda error: 1 / 0]), holdoff.TotalLimit(1)))
    assert "ZeroDivisionError" in str(run(across_a_break(backend, "UNAVAILABLE")).client_err)


def test_a_watch_that_is_stopped_stays_stopped_and_is_no_failure(backend, use, run):
    use()

    async def scenario(controller):
        await controller.get_action(action_id("a"), "a0")
        (task,) = (informer.watch_task for informer in controller._informers._cache.values())
        await controller._finalize_parent_action(action_id("a").run, "a0")
        await until(task.done)
        assert (task.exception(), controller._get_exception()) == (None, None)

    run(scenario)
    assert backend.watch_calls == 1
