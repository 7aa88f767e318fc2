"""A server's URL. It may hold a password, so no message here quotes any of it."""

import re
import warnings
from urllib.parse import parse_qs, unquote, urlsplit

SCHEMES = r"(?:rediss?|valkeys?|unix)://"
_EXAMPLE = "redis://HOST:6379/0, rediss://USER:PASSWORD@HOST, valkey://HOST or unix:///PATH"
_OVERRULED = ("socket_timeout", "socket_connect_timeout", "retry_on_timeout")
_ESCAPE = "in a password, write / ? # @ & [ ] as %2F %3F %23 %40 %26 %5B %5D"


class Address:
    """Prints as the URL without its user, password and options."""

    __slots__ = ("_secrets", "_shown", "whole")

    def __init__(self, url: str) -> None:
        if not (isinstance(url, str) and re.match(SCHEMES, url := url.strip())):
            raise ValueError(f"is not a URL like {_EXAMPLE}")
        try:
            parts = urlsplit(url)
            _ = parts.port
        except ValueError:  # its text quotes the URL
            parts = None
        if parts is None:
            raise ValueError(f"has a bad host or port; {_ESCAPE}")
        # A password with one of these in it would be read, and shown, as a host or a path.
        if "#" in url or "@" in parts.path + parts.query or not url.isprintable():
            raise ValueError(f"has a special character in the wrong place; {_ESCAPE}")
        host = parts.netloc.rpartition("@")[2]
        if parts.scheme == "unix" and (host or not parts.path):
            raise ValueError("needs the socket's whole path, as in unix:///run/valkey.sock")
        if parts.scheme != "unix" and not (parts.hostname and re.fullmatch(r"/?[0-9]*", parts.path)):
            raise ValueError("needs a host, and after it at most a database's number, as in redis://HOST:6379/0")
        options = parse_qs(parts.query)
        for name in filter(options.__contains__, _OVERRULED):
            warnings.warn(f"{name} in a shared gate's url has no effect; set the gate's timeout", stacklevel=1)
        self.whole = re.sub("^valkey", "redis", url)  # as redis-py takes it
        self._shown = f"{parts.scheme}://{host}{parts.path}"
        self._secrets = [unquote(parts.password or ""), *options.get("password", ()), *options.get("ssl_password", ())]

    def __str__(self) -> str:
        return self._shown

    def __repr__(self) -> str:
        return repr(self._shown)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Address) and self.whole == other.whole

    def __hash__(self) -> int:
        return hash(self.whole)

    def censor(self, text: str) -> str:
        """What a server or redis-py said, fit for a log. A server that lacks a command quotes its arguments."""
        text = text.partition(", with args")[0]
        for secret in filter(None, self._secrets):
            text = text.replace(secret, "***")
        return text


def address(value: str | Address) -> Address:
    return value if isinstance(value, Address) else Address(value)
