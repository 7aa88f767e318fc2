"""One fault of the network gets one verdict, whichever client met it."""

import pytest

import holdoff
from holdoff.config.sources import shipped_names
from holdoff.core.network import was_never_sent
from tests.systems.clients.faults import FAULTS
from tests.systems.clients.http_clients import CLIENTS

BY_CODE = holdoff.Classify(custom={code.replace(":", "_"): code for _, code in FAULTS.values()})
CONFIG = holdoff.load(env={})
# The Flyte SDK has one client, and its policies retry all of that client's errors, as the SDK does.
POLICIES = [name for name in shipped_names() if name not in ("flyte-sdk", "flyte-sdk-abort", "flyte-watch")]
NOT_RETRIED_BY_HTTP = {"bad certificate", "no TLS at the port", "proxy says 407"}
# Only some clients say whether these happened in the handshake.
UNSENT_IF_THE_CLIENT_SAYS = {"cut handshake", "reset handshake", "no TLS at the port"}
MAY_HAVE_ARRIVED = {"reset", "hang-up", "route lost", "cut body", "cut chunks", "time-out"}


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("fault", FAULTS)
def test_the_verdicts_agree(monkeypatch, fault, client):
    monkeypatch.setenv("no_proxy", "")  # the only proxy is the test's own
    happening, code = FAULTS[fault]
    with happening() as target, pytest.raises(Exception) as raised:  # noqa: PT011
        CLIENTS[client](target)
    failure = holdoff.read(raised.value)
    assert CONFIG.policy("http").classify.kind(failure) == ("fatal" if fault in NOT_RETRIED_BY_HTTP else "transient")
    assert BY_CODE.kind(failure).replace("_", ":") == code, failure
    if fault not in UNSENT_IF_THE_CLIENT_SAYS:
        assert was_never_sent(failure) == (fault not in MAY_HAVE_ARRIVED), failure
    for name in POLICIES:
        classify = CONFIG.policy(name).classify
        assert classify.kind(failure) == classify.kind(holdoff.Failure(code)), name
