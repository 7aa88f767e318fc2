"""Clients of botocore that can reach only loopback, and errors as each of AWS's protocols spells them."""

import functools
import json
from urllib.parse import urlsplit

import botocore.config
import botocore.session

from tests.servers.http_server import reply

KEYS = {"aws_access_key_id": "made-up", "aws_secret_access_key": "made-up"}


@functools.cache
def session():
    """One for all tests, since it keeps the models that it has loaded."""
    return botocore.session.Session()


def new_client(service, url, *, keys=KEYS, made_by=None, **config):
    config = botocore.config.Config(**{"proxies": {}, "inject_host_prefix": False} | config)
    made_by = made_by or session()
    client = made_by.create_client(service, "us-east-1", endpoint_url=url, config=config, **keys)
    client.meta.events.register("before-send", _refuse_other_hosts)
    return client


def _refuse_other_hosts(request, **_):
    assert urlsplit(request.url).hostname in ("127.0.0.1", "localhost"), request.url


def aws_error(protocol, status, code, headers=None, **fields):
    """An answer for `HttpServer`."""
    if protocol in ("json", "rest-json"):
        body = json.dumps({"__type": code, "message": "no", **fields}).encode()
    elif protocol == "smithy-rpc-v2-cbor":
        body = b"\xa1\x66__type\x78" + bytes([len(code)]) + code.encode()
    else:
        error = "".join(
            f"<{name}>{value}</{name}>" for name, value in {"Code": code, "Message": "no", **fields}.items()
        )
        around = {"s3": "{}", "ec2": "<Response><Errors>{}</Errors></Response>"}
        body = around.get(protocol, "<ErrorResponse>{}</ErrorResponse>").format(f"<Error>{error}</Error>").encode()
    return reply(status, body, headers)
