"""One thread's turn with a task: the gates, at most one attempt, and then a wait or the end."""

from collections.abc import Callable
from typing import Any

from holdoff import telemetry
from holdoff.drivers.executor.board import Board, Task
from holdoff.engine.execution import FINISHED, START
from holdoff.locks import Lock


def take_turn(task: Task, board: Board, lock: Lock, commit: Callable[[Task], bool]) -> None:
    """A context can be entered by one thread at a time, so the task's is left before the task is given back."""
    call, in_context = task.call, task.context.run
    try:
        step = in_context(call.next_step)
        if step is START:
            if not lock.run(commit, task):
                call.postpone()
                return lock.run(board.finish, task)
            in_context(call.attempt)
            if call.decision is None and not lock.run(board.may_retry, task):
                in_context(call.give_up, "stopped")
            step = in_context(call.next_step)
        if step is not FINISHED:
            return lock.run(lambda task: board.set_aside(task, step), task)
        if task in board.running or lock.run(commit, task):
            _deliver(task, task.future.set_result, in_context(call.outcome))
    except BaseException as error:  # the call's own, or a fault of a predicate, a rule, a gate or `recover`
        if lock.run(commit, task):
            _deliver(task, task.future.set_exception, error)
    return lock.run(board.finish, task)


def _deliver(task: Task, complete: Callable[[Any], None], outcome: object) -> None:
    task.call.close()  # first, so that whoever sees the outcome finds the gates free
    try:
        complete(outcome)
    except BaseException as fault:  # of a callback: `Future` catches only an `Exception`
        telemetry.hook_failed(task.call.policy.name, fault)
    del task.future  # an error's traceback leads to the task, and must not lead on to the error
