"""The fault of the network that a chain of errors tells of, so that it has one code whichever client met it.

It is worked out from classes and messages, so a failure that was stored or typed has the same code as a live one.
"""

import errno
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from holdoff.core import codes
from holdoff.core.failure import Failure, as_read, origin_of
from holdoff.core.pattern import classes_named

_Teller = Callable[[str], str | None]  # from a message to a code

_NO_ROUTE = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ENETDOWN, errno.EADDRNOTAVAIL)


def _os_error(message: str) -> str | None:
    if tunnel := re.match(r"Tunnel connection failed: ([45]\d\d)\b", message):
        return f"http:{tunnel[1]}"
    if message.startswith("Multiple exceptions: "):  # asyncio's, for a name with several addresses
        return "network:unreachable"
    number = re.match(r"\[Errno (\d{1,5})]", message)
    return "network:unreachable" if number and int(number[1]) in _NO_ROUTE else None


def _proxy_error(message: str) -> str:
    status = re.match(r"[45]\d\d\b", message)
    return f"http:{status[0]}" if status else "network:unreachable"


def _tls_error(message: str) -> str:
    if re.search("CERTIFICATE|UNKNOWN_CA", message):
        return "network:certificate"
    is_cut = re.search("EOF|BAD_RECORD_MAC|INTERNAL_ERROR|CLOSE_NOTIFY|did not complete", message)
    return "network:broken" if is_cut else "network:tls"


# A class is named by its top package. Of an error's classes, the nearest that is here decides.
_CLASSES: dict[str | _Teller, str] = {
    "network:refused": "builtins.ConnectionRefusedError",
    "network:unreachable": """
        httpx.ConnectError urllib3.NewConnectionError urllib3.ProxyError aiohttp.ClientConnectorError
        botocore.EndpointConnectionError botocore.ProxyConnectionError
    """,
    "network:lookup": "socket.gaierror urllib3.NameResolutionError aiohttp.ClientConnectorDNSError",
    "network:broken": """
        builtins.ConnectionError http.IncompleteRead http.RemoteDisconnected ssl.SSLEOFError ssl.SSLZeroReturnError
        ssl.SSLSyscallError httpx.NetworkError httpx.ReadError httpx.WriteError httpx.RemoteProtocolError
        requests.ChunkedEncodingError urllib3.ProtocolError aiohttp.ClientConnectionError aiohttp.ClientPayloadError
        aiohttp.ClientOSError aiohttp.ServerDisconnectedError botocore.ConnectionClosedError
        botocore.IncompleteReadError botocore.ResponseStreamingError grpclib.StreamTerminatedError
    """,
    "network:timeout": """
        builtins.TimeoutError httpx.TimeoutException httpx.ConnectTimeout httpx.ReadTimeout httpx.WriteTimeout
        httpx.PoolTimeout requests.Timeout requests.ConnectTimeout requests.ReadTimeout urllib3.TimeoutError
        aiohttp.ServerTimeoutError botocore.ConnectTimeoutError botocore.ReadTimeoutError openai.APITimeoutError
        anthropic.APITimeoutError psycopg.ConnectionTimeout trio.TooSlowError
    """,
    "network:certificate": """
        ssl.SSLCertVerificationError urllib3.CertificateError aiohttp.ClientConnectorCertificateError
        aiohttp.ServerFingerprintMismatch
    """,
    _tls_error: "ssl.SSLError requests.SSLError urllib3.SSLError aiohttp.ClientSSLError botocore.SSLError",
    _proxy_error: "httpx.ProxyError",
}
# These wrap all sorts of errors, a bad URL among them. So they count only if there is no cause to say more.
_WRAPPERS = "httpx.TransportError requests.ConnectionError openai.APIConnectionError anthropic.APIConnectionError"
# And this is no fault by itself, but under a client's error it is a hang-up.
_END_OF_STREAM = "python:anyio.EndOfStream"
_SAME_NAMES = {"httpx2": "httpx", "httpcore": "httpx", "httpcore2": "httpx"}


class _Sign(NamedTuple):
    says: str | _Teller
    only_alone: bool = False


class Fault(NamedTuple):
    failure: Failure  # `network:NAME`, or `http:STATUS` for a proxy's refusal
    told_by: Failure  # the link of the chain


_SIGNS = {name.lower(): _Sign(says) for says, names in _CLASSES.items() for name in names.split()}
_SIGNS |= {name.lower(): _Sign("network:broken", only_alone=True) for name in _WRAPPERS.split()}


def fault_in(failure: Failure) -> Fault | None:
    """The fault that the deepest link shows, or None. The search stops at a server's answer or an exception group."""
    found: tuple[str, Failure] | None = None
    for link in failure.chain():
        origin = origin_of(link)
        if link.code.partition(":")[0] in codes.ANSWERS or (origin and origin.leaves):
            break
        if code := _code_of(link) or (found and link.code == _END_OF_STREAM and "network:broken"):
            found = code, link
    return found and Fault(as_read(found[0], found[1].message), found[1])


def reads_message(failure: Failure) -> bool:
    """Whether the fault that this link tells of depends on its message."""
    sign = _sign_of(failure)
    return sign is not None and not isinstance(sign.says, str)


def _code_of(link: Failure) -> str | None:
    if link.code.startswith("network:"):
        return link.code
    if (sign := _sign_of(link)) is None or (sign.only_alone and link.cause is not None):
        return None
    return sign.says if isinstance(sign.says, str) else sign.says(link.message)


def _sign_of(link: Failure) -> _Sign | None:
    origin = origin_of(link)
    return _sign_for(link.code, origin.classes if origin else ())


@functools.lru_cache(maxsize=1024)
def _sign_for(code: str, classes: tuple[str, ...]) -> _Sign | None:
    namespace, _, name = code.partition(":")
    classes = classes or (classes_named(name) if namespace == "python" else ())
    if classes[:1] == ("builtins.OSError",):  # a subclass has a meaning of its own
        return _Sign(_os_error)
    for dotted in map(str.lower, classes):
        package, bare = dotted.partition(".")[0], dotted.rpartition(".")[2]
        if sign := _SIGNS.get(f"{_SAME_NAMES.get(package, package)}.{bare}"):
            return sign
    return None
