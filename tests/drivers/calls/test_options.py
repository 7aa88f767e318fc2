"""`retry`'s `fallback`, `backoff` and `expose_attempt`."""

import asyncio
import contextlib
import logging
import subprocess
import sys

import pytest

import holdoff
from holdoff import current_attempt, retry, why
from tests.support import Flaky, error, policy


@pytest.fixture(params=["sync", "async", "lambda"])
def run(request, clock):
    def run(work, under, **options):
        async def later():
            await asyncio.sleep(0)
            return work()

        async def main():
            return await retry(under, **options)(later if request.param == "async" else lambda: later())()

        return retry(under, **options)(work)() if request.param == "sync" else clock.run(main())

    return run


def test_a_fallback_is_the_result_of_giving_up(run):
    heard = []
    hooks = {"on_give_up": lambda error, decision: heard.append(decision.rule)}
    assert run(Flaky(ConnectionError), policy(), fallback=lambda error: why(error).attempts, **hooks) == 4
    assert heard == ["total"]
    assert run(Flaky(ConnectionError, "ok"), policy(), fallback=pytest.fail) == "ok"
    assert run(Flaky(FileExistsError), policy(), fallback=pytest.fail) is None


def test_a_fallback_gets_a_rejected_value(run):
    assert run(Flaky("busy"), policy(), read_result=bool, fallback=str.upper) == "BUSY"


def test_a_fatal_error_that_a_fallback_hides_is_a_warning(run, caplog):
    under = policy(holdoff.Classify(fatal=KeyError))
    assert run(Flaky(KeyError), under, fallback=lambda error: why(error).rule) == "fatal"
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


NAMING = policy(holdoff.Classify(transient=ConnectionError, fatal=[PermissionError, "gave_up:*"]))


@pytest.mark.parametrize(
    "work",
    [
        Flaky(KeyError),
        lambda: retry(NAMING)(Flaky(KeyError))(),
        Flaky(ExceptionGroup("both", [PermissionError(), KeyError()])),
    ],
    ids=["alone", "through an inner policy", "in a group"],
)
def test_a_fallback_never_answers_for_an_error_that_no_pattern_names(run, work):
    with pytest.raises((KeyError, ExceptionGroup)) as caught:
        run(work, NAMING, fallback=lambda error: "a stand-in")
    assert why(caught.value).rule == "fatal"


def test_a_fallback_does_not_answer_for_a_bug_in_a_retry(run):
    with pytest.raises(KeyError):
        run(Flaky(ConnectionError, KeyError), NAMING, fallback=lambda error: "a stand-in")


def test_a_fallback_answers_when_an_inner_policy_has_run_out(run):
    assert run(lambda: retry(NAMING)(Flaky(ConnectionError))(), NAMING, fallback=lambda error: "stand-in") == "stand-in"


def test_a_faulty_group_raises_before_anything_is_sent(clock):
    with pytest.raises(ZeroDivisionError):
        retry(policy(), group=lambda: 1 / 0)(work := Flaky(ConnectionError))()
    assert work.calls == 0


@pytest.mark.parametrize(("hint", "calls"), [(60, 4), (61, 1)])
def test_the_short_form_gives_up_on_a_hint_of_over_a_minute(clock, hint, calls):
    with pytest.raises(holdoff.FailureError) as caught:
        retry(on="http:429")(work := Flaky(error("http:429", retry_after=hint)))()
    assert (work.calls, "max_hint" in str(why(caught.value))) == (calls, calls == 1)


def test_a_fallbacks_own_error_shows_the_calls(run):
    with pytest.raises(ZeroDivisionError) as caught:
        run(Flaky(ConnectionError), policy(), fallback=lambda error: 1 / 0)
    assert isinstance(caught.value.__context__, ConnectionError)


def test_a_fallback_answers_for_an_open_breaker(clock):
    work = Flaky(ConnectionError)
    call = retry(policy(holdoff.CircuitBreaker(min_calls=1)), fallback=lambda error: why(error).failure.code)(work)
    assert (call(), call(), work.calls) == ("python:ConnectionError", "breaker:open", 1)


def test_an_async_fallback_needs_async_work(clock):
    async def cached(error):
        return "cached"

    assert clock.run(retry(policy(), fallback=cached)(Flaky(ConnectionError).later)()) == "cached"
    with pytest.raises(TypeError, match="an async fallback needs an async function"):
        retry(policy(), fallback=cached)(print)


def test_a_fallback_is_what_a_context_manager_gives(clock):
    @retry(policy(), fallback=lambda error: "offline")
    @contextlib.contextmanager
    def connected():
        yield Flaky(ConnectionError)()

    with connected() as connection:
        assert connection == "offline"


@pytest.mark.parametrize(
    ("backoff", "waits"),
    [(holdoff.Backoff(2, jitter="none"), [2, 4]), (holdoff.Schedule([1, 60], jitter="none"), [1, 60]), (0, [])],
)
def test_the_short_form_takes_a_backoff(clock, backoff, waits):
    retry(on=ConnectionError, backoff=backoff)(Flaky(ConnectionError, ConnectionError, "ok"))()
    assert clock.waits == waits


def test_a_duration_is_the_first_wait_before_jitter(clock):
    retry(on=ConnectionError, backoff="1m")(Flaky(ConnectionError, "ok"))()
    assert 30 <= clock.now() <= 60


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fallback": "cached"}, "fallback: expected a function of the last error"),
        ({"fallback": lambda: None}, "fallback: expected a function of the last error"),
        ({"backoff": "soon"}, "backoff: 'soon' is not a duration"),
        ({"backoff": [1, 2]}, r"backoff: expected Backoff\(...\), Schedule"),
        ({"on": None, "policy": policy(), "backoff": 1}, r"policy\.replace"),
        ({"stop": True}, "stop: expected an event"),
        ({"stop": asyncio.Event}, "stop: expected an event"),
        ({"on_retry": "log"}, "on_retry: expected a function"),
    ],
)
def test_bad_arguments_are_refused_when_given(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        retry(**{"on": OSError} | options)


def test_a_function_reads_its_attempt(run):
    seen, work = [], Flaky(ConnectionError, ConnectionError, "ok")

    def noting():
        seen.append((current_attempt().number, current_attempt().timeout))
        return work()

    run(noting, policy(holdoff.Deadline(10), attempt_timeout=8), expose_attempt=True)
    assert seen == [(1, 8), (2, 8), (3, 7)]


def test_progress_resets_the_consecutive_limit(run):
    work = Flaky(*[ConnectionError] * 3, "ok")
    under = policy(holdoff.ConsecutiveLimit(1))
    assert run(lambda: work(current_attempt().progress()), under, expose_attempt=True) == "ok"


def test_an_earlier_attempt_cannot_report_for_a_later_one(run):
    attempts = []

    def work():
        attempts.append(current_attempt())
        if len(attempts) > 1:
            attempts[-2].progress()
        raise ConnectionError

    with pytest.raises(ConnectionError) as caught:
        run(work, policy(holdoff.ConsecutiveLimit(1)), expose_attempt=True)
    assert (why(caught.value).rule, len(attempts)) == ("consecutive", 2)


def test_nested_functions_each_have_their_own(clock):
    inner, work = retry(policy(), expose_attempt=True)(lambda: current_attempt().number), Flaky(ConnectionError, "ok")
    outer = retry(policy(), expose_attempt=True)(lambda: (work(), inner(), current_attempt().number))
    assert outer() == ("ok", 1, 2)


def test_there_is_no_attempt_unless_it_is_asked_for(run):
    run(current_attempt, policy(), expose_attempt=True)
    with pytest.raises(RuntimeError, match="expose_attempt=True"):
        run(current_attempt, policy())


@pytest.mark.slow
def test_mypy_sees_their_real_types(tmp_path):
    (tmp_path / "user.py").write_text("""
import contextlib, threading
from collections.abc import Iterator
import holdoff

policy = holdoff.load({"policy": {}}).policy("http").replace(holdoff.TotalLimit(5))

def size(path: str, *, follow: bool = True) -> int: ...
async def fetch(url: str) -> bytes: ...
async def cached(error: Exception) -> str: ...
@contextlib.contextmanager
def opened() -> Iterator[int]: ...

async def main() -> None:
    reveal_type(holdoff.call(policy, size, "a", follow=False))
    reveal_type(await holdoff.acall(policy, fetch, "a"))
    holdoff.call(policy, size, 3)
    reveal_type(holdoff.retry(policy, fallback=lambda error: None)(size)("a"))
    reveal_type(await holdoff.retry(policy, fallback=lambda error: None)(fetch)("a"))
    reveal_type(await holdoff.retry(on=OSError, backoff="1s", stop=threading.Event(), fallback=cached)(fetch)("a"))
    with holdoff.within("2s"), holdoff.RetryExecutor(policy) as pool:
        reveal_type(holdoff.current_attempt().timeout)
        reveal_type(pool.submit(size, "a").result())
    with holdoff.retry(policy, fallback=lambda error: None)(opened)() as handle:
        reveal_type(handle)
""")
    command = [sys.executable, "-m", "mypy", "--strict", "--disable-error-code=empty-body", "user.py"]
    lines = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout.replace("builtins.", "")
    assert [line.split(": ", 2)[2].removeprefix("Revealed type is ") for line in lines.splitlines()[:-1]] == [
        '"int"',
        '"bytes"',
        'Argument 3 to "call" has incompatible type "int"; expected "str"  [arg-type]',
        '"int | None"',
        '"bytes | None"',
        '"bytes | str"',
        '"float | None"',
        '"int"',
        '"int | None"',
    ]
