"""An attempt's slot, lent to the calls inside it. Otherwise attempts that fill a limit would wait for ever."""

from collections import OrderedDict

from holdoff.gates.groups import front_of
from holdoff.gates.protocol import Answer, Gate, Outcome, Permit, Request


class Loan(Permit):
    """Takes the place of the owner's permit, and answers in place of the gate for the requests inside its attempt.

    One of them at a time borrows the slot. The others wait for that or for a slot of their own, whichever is first.
    """

    __slots__ = ("_borrower", "_has_owner_left", "_permit", "_waiters", "gate", "owner")
    lasting = True

    def __init__(self, gate: Gate, permit: Permit, owner: Request) -> None:
        self.gate, self._permit, self.owner = gate, permit, owner
        self._borrower: Request | None = None
        self._waiters: OrderedDict[Request, None] = OrderedDict()
        self._has_owner_left = False

    def admit(self, request: Request, now: float) -> Answer:
        if self._borrower is None and not self._has_owner_left:
            self._borrower = request
        if self._borrower is request:
            front_of(self.gate).withdraw(request, now)
            return self
        self._waiters[request] = None
        if isinstance(answer := front_of(self.gate).admit(request, now), Permit):
            del self._waiters[request]
        return answer

    def withdraw(self, request: Request, now: float) -> None:
        self._waiters.pop(request, None)
        self.release(request, None, now)
        front_of(self.gate).withdraw(request, now)

    def release(self, request: Request, outcome: Outcome | None, now: float) -> None:
        if request is self.owner:
            self._has_owner_left = True
            if self._borrower is None:
                self._permit.release(request, outcome, now)
        elif request is self._borrower:
            self._borrower = None
            while self._waiters and self._borrower is None:
                waiter, _ = self._waiters.popitem(last=False)
                self._borrower = waiter if waiter.wake() else None
            if self._has_owner_left and self._borrower is None:  # tasks that outlived the attempt had kept the slot
                self._permit.release(self.owner, Outcome(None), now)

    def progress(self, request: Request, now: float) -> None:
        if request is self.owner:
            self._permit.progress(request, now)

    def settle(self, request: Request, cost: float, now: float) -> None:
        if request is self.owner:
            self._permit.settle(request, cost, now)
