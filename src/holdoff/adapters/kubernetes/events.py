"""An Event for each retry, give-up and revival. Only the replica whose write won posts it."""

import asyncio

from holdoff import clock, telemetry
from holdoff.adapters.kubernetes.api import Api, Json, collection, timestamp
from holdoff.adapters.kubernetes.status import LONGEST_MESSAGE, outcome
from holdoff.core.decision import GIVE_UP, RETRY, without_text
from holdoff.core.masking import described, for_log
from holdoff.core.state import State

_TIMEOUT_SECONDS = 5


async def announce(api: Api, body: Json, before: State, after: State) -> None:
    """Post the Event for a change of state, if it has one. An error is only logged, since the record is saved."""
    was, now = before.decision, after.decision
    if now.action is GIVE_UP and was.action is not GIVE_UP:
        kind, reason, message = "Warning", "GaveUp", outcome(after)
    elif now.action is RETRY and now.attempts > was.attempts:
        kind, reason, message = "Warning", "Retrying", without_text(now)
    elif was.action is GIVE_UP and not now.final:
        kind, reason, message = "Normal", "Revived", f"revived, to go on with attempt {after.attempt}"
    else:
        return
    about = {field: body["metadata"][field] for field in ("namespace", "name", "uid")}
    at = timestamp(clock.current.utc())
    event = {
        "metadata": {"generateName": f"{about['name'][:50].rstrip('.-')}-"},
        "involvedObject": {"apiVersion": body["apiVersion"], "kind": body["kind"], **about},
        "type": kind,
        "reason": reason,
        "message": for_log(message, LONGEST_MESSAGE),
        "source": {"component": "holdoff"},
        "firstTimestamp": at,
        "lastTimestamp": at,
        "count": 1,
    }
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            await api.request("POST", collection("v1", "events", about["namespace"]), event)
    except Exception as error:
        telemetry.logger.warning("could not post an event about %s: %s", about["name"], described(error))
