"""The fault of the network that a chain of errors tells of, so that it has one code whichever client met it.

It is worked out from classes and messages, so a failure that was stored or typed has the same code as a live one.
A chain says two things: what went wrong, and at what stage. The system's errors say only the first, since Linux
gives "no route" and "refused" to a read on an open connection too. So the stage comes from the client's own error.
"""

import enum
import errno
import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from holdoff.core import bounds, codes
from holdoff.core.failure import Failure, as_read, origin_of
from holdoff.core.pattern import classes_named


class _Stage(enum.IntEnum):
    """How far the request had got. The latest that any link shows counts."""

    UNKNOWN = 0
    CONNECTING = 1
    CONNECTED = 2


class _Sign(NamedTuple):
    """What one link shows."""

    code: str = ""
    stage: _Stage = _Stage.UNKNOWN


class Fault(NamedTuple):
    failure: Failure  # `network:NAME`, or `http:STATUS` for a proxy's refusal
    told_by: Failure  # the link of the chain


UNSENT = ("network:refused", "network:unreachable", "network:lookup")
_NO_ROUTE = "no route"  # `network:unreachable` while connecting, and otherwise `network:broken`
_HANG_UP = "hang-up"  # `network:broken` under a client's error, and otherwise no fault
_NO_ROUTE_NUMBERS = (errno.EHOSTUNREACH, errno.ENETUNREACH, errno.EHOSTDOWN, errno.ENETDOWN)


def _os_error(message: str) -> _Sign:
    if tunnel := re.match(r"Tunnel connection failed: ([45]\d\d)\b", message):
        return _Sign(f"http:{tunnel[1]}", _Stage.CONNECTING)
    if message.startswith("Multiple exceptions: "):  # asyncio's, for a name with several addresses
        return _Sign("network:unreachable", _Stage.CONNECTING)
    found = re.match(r"\[Errno (\d{1,5})]( Connect call failed)?", message)  # the words are asyncio's
    if found and int(found[1]) in _NO_ROUTE_NUMBERS:
        return _Sign(_NO_ROUTE, _Stage.CONNECTING if found[2] else _Stage.UNKNOWN)
    return _Sign("network:unreachable" if found and int(found[1]) == errno.EADDRNOTAVAIL else "")


def _url_error(message: str) -> _Sign:
    """urllib wraps only what happens before the request has been sent to its end."""
    is_unrouted = _os_error(message.removeprefix("<urlopen error ")).code == _NO_ROUTE
    return _Sign(stage=_Stage.CONNECTING if is_unrouted else _Stage.UNKNOWN)


def _proxy_error(message: str) -> _Sign:
    status = re.match(r"[45]\d\d\b", message)
    return _Sign(f"http:{status[0]}" if status else "network:unreachable", _Stage.CONNECTING)


def _tls_error(message: str) -> _Sign:
    if re.search("CERTIFICATE|UNKNOWN_CA", message):
        return _Sign("network:certificate")
    is_cut = re.search("EOF|BAD_RECORD_MAC|INTERNAL_ERROR|CLOSE_NOTIFY|did not complete", message)
    return _Sign("network:broken" if is_cut else "network:tls")


def _handshake_error(message: str) -> _Sign:
    return _Sign(_tls_error(message).code, _Stage.CONNECTING)


def _websocket_closed(message: str) -> _Sign:
    """A peer that closed with a reason has answered, and so has one that we closed on for what it sent."""
    is_lost = re.match(r"(sent 1011 .*keepalive ping timeout; )?no close frame received", message)
    return _Sign("network:broken" if is_lost else "", _Stage.CONNECTED)


_Teller = Callable[[str], _Sign]  # for a class whose message decides

# A class is named by its top package. Of an error's classes, the nearest that is here decides.
_CLASSES: dict[_Sign | _Teller, str] = {
    _Sign("network:refused"): "builtins.ConnectionRefusedError",
    _Sign("network:unreachable", _Stage.CONNECTING): """
        httpx.ConnectError urllib3.NewConnectionError aiohttp.ClientConnectorError aiohttp.ClientProxyConnectionError
        botocore.EndpointConnectionError
    """,
    _Sign("network:lookup", _Stage.CONNECTING): """
        socket.gaierror urllib3.NameResolutionError aiohttp.ClientConnectorDNSError
    """,
    # urllib3 also blames the proxy for a connection that is lost after the request went through it.
    _Sign("network:broken"): """
        builtins.ConnectionError ssl.SSLEOFError ssl.SSLZeroReturnError ssl.SSLSyscallError httpx.NetworkError
        aiohttp.ClientConnectionError urllib3.ProxyError botocore.ProxyConnectionError
    """,
    _Sign("network:broken", _Stage.CONNECTED): """
        http.IncompleteRead http.RemoteDisconnected httpx.ReadError httpx.WriteError httpx.CloseError
        httpx.RemoteProtocolError requests.ChunkedEncodingError urllib3.ProtocolError aiohttp.ClientPayloadError
        aiohttp.ClientOSError aiohttp.ServerDisconnectedError botocore.ConnectionClosedError
        botocore.IncompleteReadError botocore.ResponseStreamingError grpclib.StreamTerminatedError
        asyncio.IncompleteReadError websockets.InvalidMessage botocore.ChecksumError
    """,
    _Sign("network:timeout"): """
        builtins.TimeoutError httpx.TimeoutException requests.Timeout urllib3.TimeoutError aiohttp.ServerTimeoutError
        openai.APITimeoutError anthropic.APITimeoutError trio.TooSlowError
    """,
    _Sign("network:timeout", _Stage.CONNECTING): """
        httpx.ConnectTimeout httpx.PoolTimeout requests.ConnectTimeout urllib3.ConnectTimeoutError
        aiohttp.ConnectionTimeoutError botocore.ConnectTimeoutError psycopg.ConnectionTimeout
    """,
    _Sign("network:timeout", _Stage.CONNECTED): """
        httpx.ReadTimeout httpx.WriteTimeout requests.ReadTimeout urllib3.ReadTimeoutError aiohttp.SocketTimeoutError
        botocore.ReadTimeoutError
    """,
    _Sign("network:certificate"): """
        ssl.SSLCertVerificationError urllib3.CertificateError aiohttp.ClientConnectorCertificateError
        aiohttp.ServerFingerprintMismatch
    """,
    _Sign(stage=_Stage.CONNECTING): "urllib3.EmptyPoolError",
    _Sign(_HANG_UP): "anyio.EndOfStream",
    _tls_error: "ssl.SSLError requests.SSLError urllib3.SSLError botocore.SSLError",
    _handshake_error: "aiohttp.ClientSSLError aiohttp.ClientConnectorSSLError",
    _proxy_error: "httpx.ProxyError",
    _url_error: "urllib.URLError",
    _websocket_closed: "websockets.ConnectionClosedError",
}
# These wrap all sorts of errors, a bad URL among them. So they count only if there is no cause to say more.
_WRAPPERS = "httpx.TransportError requests.ConnectionError openai.APIConnectionError anthropic.APIConnectionError"
_BROKEN_IF_ALONE = _Sign("broken, if alone")
# Many clients have their own class of a built-in's name. Its subclasses may mean more, as a refused password does.
_NAMESAKES = {"connectionerror": _BROKEN_IF_ALONE, "timeouterror": _Sign("network:timeout")}
# A status that was read from one of these is a proxy's refusal of a tunnel, and not the server's answer.
_FROM_PROXY = frozenset({"aiohttp.client_exceptions.ClientHttpProxyError", "botocore.exceptions.ProxyConnectionError"})
_SAME_NAMES = {"httpx2": "httpx", "httpcore": "httpx", "httpcore2": "httpx"}

_SIGNS = {name.lower(): says for says, names in _CLASSES.items() for name in names.split()}
_SIGNS |= dict.fromkeys(_WRAPPERS.lower().split(), _BROKEN_IF_ALONE)


class _Story(NamedTuple):
    """What a chain shows, as far as a server's answer or an exception group."""

    code: str = ""  # of the deepest link that shows a fault
    told_by: Failure | None = None
    stage: _Stage = _Stage.UNKNOWN
    leaves: tuple[Failure, ...] = ()  # of the group that it ends at


Stories = dict[int, _Story]  # by a link's id, so that a cause which several leaves share is looked at once


def fault_in(failure: Failure, known: Stories | None = None) -> Fault | None:
    """The fault that the deepest link shows, or None. The failure must be within `bounds`."""
    story = _story_of(failure, {} if known is None else known)
    if story.told_by is None or not (code := _code_in(story)):
        return None
    return Fault(as_read(code, story.told_by.message), story.told_by)


def was_never_sent(failure: Failure) -> bool:
    """Whether the chain proves that the request cannot have reached the server. A group must prove it of each leaf."""
    if bounds.excess(failure):
        return False
    known: Stories = {}
    unproven, groups = [failure], set()
    while unproven:
        story = _story_of(unproven.pop(), known)
        if story.stage is _Stage.CONNECTING or _code_in(story) in (*UNSENT, "network:certificate"):
            continue
        if story.code or not story.leaves:
            return False
        if id(story.leaves) not in groups:
            groups.add(id(story.leaves))
            unproven += story.leaves
    return True


def reads_message(failure: Failure) -> bool:
    """Whether the fault that this link tells of depends on its message."""
    return callable(_known_of(failure))


def _story_of(link: Failure, known: Stories) -> _Story:
    if story := known.get(id(link)):
        return story
    if (origin := origin_of(link)) and origin.leaves:
        return _Story(leaves=origin.leaves)
    if link.code.partition(":")[0] in codes.ANSWERS:
        is_from_proxy = origin is not None and not _FROM_PROXY.isdisjoint(origin.classes)
        return _Story(stage=_Stage.CONNECTING if is_from_proxy else _Stage.CONNECTED)
    sign = _sign_of(link)
    code, told_by, stage, leaves = _Story() if link.cause is None else _story_of(link.cause, known)
    if not code:
        code, told_by = sign.code, link
    elif code == _HANG_UP and sign.code not in ("", _HANG_UP):
        code = "network:broken"
    story = known[id(link)] = _Story(code, told_by, max(stage, sign.stage), leaves)
    return story


def _code_in(story: _Story) -> str:
    if story.code == _NO_ROUTE:
        return "network:unreachable" if story.stage is _Stage.CONNECTING else "network:broken"
    if story.code in UNSENT and story.stage is _Stage.CONNECTED:
        return "network:broken"
    return "" if story.code == _HANG_UP else story.code


def _sign_of(link: Failure) -> _Sign:
    known = _known_of(link)
    sign = known(link.message) if callable(known) else known
    if link.code.startswith("network:"):
        return _Sign(link.code, sign.stage)
    if sign is _BROKEN_IF_ALONE:
        return _Sign("network:broken" if link.cause is None else "")
    return sign


def _known_of(link: Failure) -> _Sign | _Teller:
    origin = origin_of(link)
    return _known_for(link.code, origin.classes if origin else ())


@functools.lru_cache(maxsize=1024)
def _known_for(code: str, classes: tuple[str, ...]) -> _Sign | _Teller:
    namespace, _, name = code.partition(":")
    classes = classes or (classes_named(name) if namespace == "python" else ())
    if classes[:1] == ("builtins.OSError",):  # a subclass has a meaning of its own
        return _os_error
    for dotted in map(str.lower, classes):
        package, bare = dotted.partition(".")[0], dotted.rpartition(".")[2]
        if known := _SIGNS.get(f"{_SAME_NAMES.get(package, package)}.{bare}"):
            return known
    return _NAMESAKES.get(classes[0].rpartition(".")[2].lower(), _Sign()) if classes else _Sign()
