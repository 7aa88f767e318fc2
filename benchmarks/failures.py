"""Calls that fail: each kind of retry, and an error that is not retried."""

import grpc
import httpx
import pyresilience

import holdoff
from benchmarks import grpc_channel
from benchmarks.batches import MODES, failing, no_sleeping, retrying
from benchmarks.measuring import duel, policy
from benchmarks.peers import DEADLINE, google_retry, resilient


def against_pyresilience(batch, mode):
    return {"holdoff": batch(holdoff.retry(policy()), mode), "pyresilience": batch(resilient(), mode)}


@no_sleeping()
def measure_plain(rounds):
    return duel("plain retry", 3, lambda mode: against_pyresilience(retrying, mode), rounds)


@no_sleeping()
def measure_hook(rounds):
    heard, retry_event = 0, pyresilience.EventType.RETRY

    def hook(error, decision):
        nonlocal heard
        heard += 1

    def listener(event):  # it is also told of each success
        nonlocal heard
        if event.event_type is retry_event:
            heard += 1

    def checked(batch):
        def run():
            before, retries = heard, batch()
            assert heard - before == retries
            return retries

        return run

    def contenders(mode):
        return {
            "holdoff": checked(retrying(holdoff.retry(policy(), on_retry=hook), mode)),
            "pyresilience": checked(retrying(resilient(listeners=[listener]), mode)),
        }

    return duel("retry with a hook", 3, contenders, rounds)


@no_sleeping()
def measure_deadline(rounds):
    def contenders(mode):
        return {
            "holdoff": retrying(holdoff.retry(policy(holdoff.Deadline(DEADLINE))), mode),
            "google-api-core": retrying(google_retry(mode), mode),
        }

    return duel("retry under a deadline", 2, contenders, rounds)


@no_sleeping()
def real_error(work, target, under, error_class, errors, rounds):
    """holdoff reads the error's status, and pyresilience tests its class. `errors` has one for each mode."""

    def contenders(mode):
        return {
            "holdoff": retrying(holdoff.retry(under), mode, errors[mode]),
            "pyresilience": retrying(resilient(error_class), mode, errors[mode]),
        }

    return duel(work, target, contenders, rounds)


def measure_grpc_error(rounds):
    return real_error("retry of a grpcio error", 4.5, policy(), grpc.RpcError, grpc_channel.real_errors(), rounds)


def measure_httpx_error(rounds):
    request = httpx.Request("GET", "http://localhost/items")
    try:
        httpx.Response(503, text="Service Unavailable", request=request).raise_for_status()
    except httpx.HTTPStatusError as error:
        errors = dict.fromkeys(MODES, error)
    return real_error("retry of an httpx error", 6, policy(also=["http:503"]), httpx.HTTPStatusError, errors, rounds)


def measure_not_retried(rounds):
    return duel("error that is not retried", 3, lambda mode: against_pyresilience(failing, mode), rounds)
