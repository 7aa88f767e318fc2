"""The contract's situations, played by the real SDK's controller. An attempt is an enqueue."""

import asyncio

import pytest

import holdoff
from holdoff.adapters.flyte import install, uninstall
from tests.contract.cases import cases
from tests.contract.differences import ERRORS
from tests.contract.drivers import Driver
from tests.contract.service import OK, status_of
from tests.systems.flyte.backend import Backend, action


class Flyte(Driver):
    name, can, errors, remote, soon = "flyte", frozenset({"cancel"}), ERRORS["flyte"], True, 0.05
    threads = ("",)  # all are the SDK's or the backend's

    async def open(self, stack):
        backend = stack.enter_context(Backend())
        self.controller = backend.controller()
        stack.push_async_callback(self.controller.stop)
        await self.controller.submit_action(action("first"))  # opens the watch, so that the next goes straight out
        backend.answer = self._answer
        install(self.policy)
        stack.callback(uninstall)
        self.action = action("a")

    async def call(self):
        """As the SDK's `submit` does, once it has made the action of a task."""
        async with self.controller._parent_action_semaphore[self.group]:
            try:
                done = await self.controller.submit_action(self.action)
            except asyncio.CancelledError:
                await self.controller.cancel_action(self.action)
                raise
        if done.has_error():
            raise done.client_err.__cause__
        return OK

    def tasks(self):
        """The controller has a loop of its own, on which most tasks are the SDK's. The watch outlasts its children."""
        watches = {informer.watch_task for informer in self.controller._informers._cache.values()}
        there = asyncio.all_tasks(self.controller._loop) - watches
        codes = {task: task.get_coro().cr_code for task in there}  # grpcio's have none once they have ended
        return {task for task, code in codes.items() if code and code.co_filename.startswith(holdoff.__path__[0])}

    def name_of(self, error):
        return (error.code() if callable(error.code) else error.code).name  # grpcio's, or Connect's

    def _answer(self, name, nth):
        answer = self.service.begin().result()
        return None if answer == OK else status_of(answer)


@pytest.mark.parametrize("case", cases([Flyte]))
def test_contract(case):
    case.play()
