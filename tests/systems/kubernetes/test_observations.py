"""Which member of a gang is blamed. No server is needed."""

import pytest

from holdoff.adapters.kubernetes.api import timestamp
from holdoff.adapters.kubernetes.observations import observation

START = 1_800_000_000


def pod(phase, state, **status):
    return {"metadata": {}, "spec": {}, "status": {"phase": phase, "containerStatuses": [{"state": state}], **status}}


def running():
    return pod("Running", {"running": {"startedAt": timestamp(START)}})


def exited(code, at, reason="Error"):
    ending = {"exitCode": code, "reason": reason, "startedAt": timestamp(START), "finishedAt": timestamp(START + at)}
    return pod("Failed" if code else "Succeeded", {"terminated": ending})


def deleted(body, at):
    body["metadata"] = {"deletionTimestamp": timestamp(START + at + 30), "deletionGracePeriodSeconds": 30}
    return body


def seen(members, at=100):
    return observation([{**each, "metadata": {"name": "pod", **each["metadata"]}} for each in members], 180, START + at)


@pytest.mark.parametrize(
    ("cause", "effect", "code"),
    [
        (exited(3, 10), exited(1, 11), "exit:3"),
        (exited(3, 10), exited(137, 12, "OOMKilled"), "exit:3"),
        (exited(137, 10, "OOMKilled"), exited(1, 10), "pod:OOMKilled"),
        (exited(137, 10), exited(1, 10), "exit:137"),
        (deleted(running(), 10), exited(1, 11), "pod:Deleted"),
        (deleted(exited(143, 25), 10), exited(1, 11), "pod:Deleted"),
        (exited(3, 10), deleted(running(), 20), "exit:3"),
        (pod("Failed", {}, reason="OutOfcpu"), exited(1, 60), "pod:OutOfcpu"),
        (pod("Pending", {"waiting": {"reason": "InvalidImageName"}}), running(), "pod:InvalidImageName"),
        (pod("Pending", {"waiting": {"reason": "InvalidImageName"}}), exited(1, 60), "pod:InvalidImageName"),
    ],
)
def test_the_first_failure_is_blamed_in_either_order(cause, effect, code):
    assert seen([cause, effect]).failure.code == seen([effect, cause]).failure.code == code


def test_a_plain_exit_waits_a_moment_for_news_of_its_cause():
    assert seen([exited(1, 10), running()], at=14).phase == "running"
    assert seen([exited(1, 10), running()], at=15).phase == "failed"
    assert seen([exited(137, 10, "OOMKilled"), running()], at=10).phase == "failed"


def test_a_gang_runs_or_succeeds_only_as_a_whole():
    assert seen([running(), pod("Pending", {})]).phase == "pending"
    assert seen([running(), exited(0, 10)]).phase == "running"
    assert seen([exited(0, 20), exited(0, 10)]).phase == "succeeded"
    assert seen([exited(1, 10), running()]).failure.ran_for == 10
    assert seen([exited(1, 10), pod("Pending", {})]).failure.ran_for is None
