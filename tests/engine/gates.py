"""Small gates for trying the engine."""

import attrs

import holdoff


@attrs.define
class Scripted(holdoff.Gate):
    """Answers with `answer(request, now)`, and lists the asks."""

    answer: object
    asks: list = attrs.field(init=False, factory=list)

    def admit(self, request, now):
        self.asks.append((request.key, request.attempt))
        return self.answer(request, now)


class Recorded(holdoff.Permit):
    """Lists what it is told, in `log`."""

    def __init__(self, log, name=""):
        self.log, self.name = log, name

    def release(self, request, outcome, now):
        self.log.append((self.name, outcome))


def in_role(role, answer, **facts):
    return type("InRole", (Scripted,), {"role": role, **facts})(answer)


def shut_until(moment, make=holdoff.Wait, **options):
    return lambda request, now: make(moment - now, **options) if now < moment else holdoff.Permit()
