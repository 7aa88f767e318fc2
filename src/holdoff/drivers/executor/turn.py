"""One thread's turn with a task: the gates, at most one attempt, and then a wait or the end."""

import functools
from collections.abc import Callable
from typing import Any

from holdoff import telemetry
from holdoff.drivers.executor.board import Board, Task
from holdoff.drivers.executor.call import Call
from holdoff.engine.execution import FINISHED, START
from holdoff.locks import Lock


def take_turn(task: Task, board: Board, lock: Lock, commit: Callable[[Task], bool]) -> bool:
    """True if the task has ended, and the thread must `finish` it. Otherwise it has been given back.

    A context can be entered by one thread at a time, so the task's is left before the task is given back.
    """
    in_context = task.context.run
    try:
        call = task.call = task.call or in_context(Call, *task.submitted)
        step = in_context(call.next_step)
        if step is START:
            if not lock.run(commit, task):
                call.postpone()
                return True
            in_context(call.attempt)
            if call.decision is None and not lock.run(board.may_retry, task):
                in_context(call.give_up, "stopped")
            step = in_context(call.next_step) if call.decision is None else FINISHED
        if step is not FINISHED:
            return not lock.run(functools.partial(board.set_aside, step), task)
        if task in board.running or lock.run(commit, task):
            _end(task, task.future.set_result, in_context(call.outcome))
    except BaseException as error:  # the call's own, or a fault of a predicate, a rule, a gate or `recover`
        if lock.run(commit, task):
            _end(task, task.future.set_exception, error)
    return True


def _end(task: Task, complete: Callable[[Any], None], outcome: object) -> None:
    if task.call is not None:
        task.call.close()  # first, so that whoever sees the outcome finds its gates and files free
        task.call = None
    deliver(task, complete, outcome)


def deliver(task: Task, complete: Callable[[Any], None], outcome: object) -> None:
    try:
        complete(outcome)
    except BaseException as fault:  # `Future` catches only an `Exception`
        telemetry.logger.error("a future's callback raised %s", fault)
    del task.future  # which refers to the task, as an error's traceback does
