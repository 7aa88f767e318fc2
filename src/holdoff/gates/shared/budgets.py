"""Retry budgets on the server.

Only a retry waits for a round trip. First attempts and answers are noted in memory, and reported with the next
retry or by a timer. Each class is also its in-process parent, kept up to date, which decides while the server is lost.
"""

import contextlib
import threading
from typing import ClassVar

import attrs

from holdoff.core import values
from holdoff.gates.budget import Budget, GrpcBudget, RetryBudget
from holdoff.gates.shared import scripts
from holdoff.gates.shared.gate import SharedGate

REPORT_SECONDS = 0.1


@attrs.define(eq=False, slots=False, on_setattr=attrs.setters.NO_OP)
class _SharedBudget(SharedGate, Budget):
    _report_due: bool = attrs.field(init=False, repr=False)

    def _take_news(self, wants_retry: bool) -> tuple[float, ...]:
        """The script's arguments: what has happened here since the last report. Needs the lock."""
        raise NotImplementedError

    def _judge(self, reply: float | None, now: float) -> bool:
        """Whether the retry may go, given the server's reply or none. Needs the lock."""
        raise NotImplementedError

    def _allow(self, *, patient: bool = False) -> bool:
        return self._verdict(self._link.call(*self._question()), patient)

    async def _allow_async(self, *, patient: bool = False) -> bool:
        return self._verdict(await self._link.call_async(*self._question()), patient)

    def _question(self) -> tuple[float, ...]:
        with self._lock:
            return self._take_news(True)

    def _verdict(self, reply: float | None, patient: bool) -> bool:
        with self._lock:
            now = self._now()
            return self._or_trickle(self._judge(reply, now), patient, now)

    def _report_soon(self) -> None:
        """Needs the lock. The timer is no daemon unless its caller is, so a short-lived program reports too."""
        if not self._report_due:
            timer = threading.Timer(REPORT_SECONDS, self._report)
            timer.name = "holdoff-shared"
            with contextlib.suppress(RuntimeError):  # no thread to be had; the news goes with the next report
                timer.start()
                self._report_due = True

    def _report(self) -> None:
        with self._lock:
            news, self._report_due = self._take_news(False), False
        self._link.call(*news)

    def _start_afresh(self) -> None:
        super()._start_afresh()
        self._report_due = False
        self._take_news(False)  # a forked child's are its parent's to report


def fallback_floor(value: float | str | None) -> float | None:
    return None if value is None else values.rate(value)


@attrs.define(eq=False, slots=False, field_transformer=values.settings, on_setattr=attrs.setters.NO_OP)
class SharedRetryBudget(_SharedBudget, RetryBudget):
    """A `RetryBudget` over all processes that have its `url` and `name`. Safe across threads, loops and forks.

    While the server is lost, each process allows `ratio` of its own first attempts, plus `fallback` a second.
    """

    _sort: ClassVar[str] = "budget"
    _script: ClassVar[str] = scripts.RETRY_BUDGET

    fallback: float | None = attrs.field(
        default=None,
        kw_only=True,
        converter=fallback_floor,
        metadata={"doc": "Each process's own floor while the server is lost. The default is the whole floor."},
    )

    _unreported: int = attrs.field(init=False, repr=False, default=0)  # first attempts

    def _requested(self) -> None:
        with self._lock:
            self._recent.add(self._now(), self.window, marked=False)
            self._unreported += 1
            self._report_soon()

    def _take_news(self, wants_retry: bool) -> tuple[float, ...]:
        firsts, self._unreported = self._unreported, 0
        return int(wants_retry), firsts

    def _judge(self, reply: float | None, now: float) -> bool:
        if reply == 0:
            return False
        # What the server allows is spent here too, or losing it would bring a whole window's budget afresh.
        return self._spend_with_floor(now, self.floor if self.fallback is None else self.fallback) or reply is not None

    def _local(self) -> RetryBudget:
        return RetryBudget(self.ratio, self.floor, self.window, name=self.name)

    def _script_settings(self) -> tuple[float, ...]:
        return self.ratio, self.floor, self.window


@attrs.frozen
class _Answers:
    """Any run of answers, in three numbers: it adds `shift` to a counter, and leaves it from `least` to `most`.

    A plain sum would not do. Successes that came while the counter was full must not pay for later failures.
    """

    shift: int = 0
    least: int = 0
    most: int = 10**6  # the largest ceiling, in thousandths

    def then(self, cost: int, ceiling: int) -> "_Answers":
        least, most = (min(max(min(bound, ceiling) + cost, 0), ceiling) for bound in (self.least, self.most))
        return _Answers(self.shift + cost, least, most)

    def applied_to(self, missing: int) -> int:
        return min(max(missing + self.shift, self.least), self.most)


@attrs.define(eq=False, slots=False, field_transformer=values.settings, on_setattr=attrs.setters.NO_OP)
class SharedGrpcBudget(_SharedBudget, GrpcBudget):
    """A `GrpcBudget` over all processes that have its `url` and `name`. Safe across threads, loops and forks.

    `tokens` is the count at this process's last retry, moved by its own answers since. It goes on from there
    while the server is lost.
    """

    _sort: ClassVar[str] = "grpc-budget"
    _script: ClassVar[str] = scripts.GRPC_BUDGET

    _unreported: _Answers = attrs.field(init=False, repr=False, default=_Answers())

    def _answered(self, healthy: bool) -> None:
        super()._answered(healthy)
        with self._lock:
            self._unreported = self._unreported.then(self._cost(healthy), self._ceiling())
            self._report_soon()

    def _take_news(self, wants_retry: bool) -> tuple[float, ...]:
        answers, self._unreported = self._unreported, _Answers()
        return answers.shift, answers.least, answers.most

    def _judge(self, reply: float | None, now: float) -> bool:
        if reply is not None:
            self._missing = self._unreported.applied_to(round(reply))
        return self._spend(now)

    def _local(self) -> GrpcBudget:
        return GrpcBudget(self.max_tokens, self.token_ratio, name=self.name)

    def _script_settings(self) -> tuple[float, ...]:
        return (self._ceiling(),)
