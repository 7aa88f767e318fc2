"""Taking secrets out of a text before it is logged or stored. Patterns are matched first, on the text as it came.

A server chooses these texts, so each search must be linear: a repeat stops wherever another match could begin, or
else it cannot fail. The expressions are compiled on first use, which keeps the import quick.
"""

import re

MAX_MESSAGE = 65_536  # characters. No more of a text is read, matched or masked.
LONGEST_SHOWN = 2000  # characters, which is room for a stored failure and the words around it

_MASK = "***"
_CLOSERS = "'\")]},.;:\\"  # at the end of a value, these belong to the sentence around it
_MASKED = r"(?:\*\*\*|\*{0,2}\.\.\.)"  # a text may come here again, perhaps cut in the middle of a mask
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*+'?|"(?:[^"\\]|\\.)*+"?)"""

# What follows `://`. A password should be percent-encoded, but a DSN that an error quotes is often one where it is not.
_USER = r"[^\s:/?#\[]*"
_PORT = r"\d+[/?#\"',]"
_LOGIN = (
    rf"(?!{_USER}:{_MASKED})(?:"
    rf"(?P<user>{_USER}:)(?!{_PORT})@?[^\s@]+(?:@[^\s@?\"',]*)*"
    rf"|{_USER}:?"  # a user with no password is a token
    r")(?=@)"
)
_CUT_LOGIN = rf"(?P<user>{_USER}:)(?=\d*[^\W\d])[^\s/]*\Z"  # whoever cut the text took the `@`
_LOGIN_WITHOUT_SCHEME = rf"(?<![\w.%-])([\w.%-]+:)(?!{_MASKED})[^\s@:/]+(?=@(?!sha\d+:)[\w.-]+(?::\d|[/(]))"

# urllib3 writes a path with no host, and other clients quote a URL that they refuse, which may have no scheme.
_BEFORE_HOST = r"(?:http|ws)s?://|(?:\burl: |(?:\burl|found for|characters\.) ')(?!\w+://)"
_URL_PATH = rf"(?i)((?:{_BEFORE_HOST})[^\s/?#'\"<>]*+[/?#])(?!{_MASKED})([^\s\"<>]+)"
# No `?` is needed, since a space may have come between.
_QUERY_VALUE = rf"([?&#][^\s?&#=\"<>]*=)(?!{_MASKED})([^\s&\"<>]+)"

_SECRET_NAMES = ("password", "passwd", "pwd", "secret", "token", "key", "signature", "authorization", "cookie")
_SECRET_NAME = f"(?:{'|'.join(_SECRET_NAMES)})"  # how a name ends, as in `AccountKey`
_BARE_VALUE = r'(?:[^\s&"]|&(?!\w+=)|"(?![,}]))++'  # up to the next parameter, or the end of a JSON string
_SETTING = rf"(?i)({_SECRET_NAME} ?= ?)(?!{_MASKED})(?:{_QUOTED}|\{{[^}}]*\}}?|({_BARE_VALUE}))"
_ENTRY = rf"(?i)({_SECRET_NAME}['\"]: ?)b?{_QUOTED}"
_HEADER = rf"(?i)((?:authorization|cookie|api-?key|-token): )(?!{_MASKED}).+"
# Clients quote a header's value when they refuse it, and the usual one is a token that was read with its newline.
_REFUSED_HEADER = rf"(header value:? )b?{_QUOTED}"

# `subprocess` does not escape a command's own quotes, so it runs to the last of these endings, or to a cut.
_AFTER_COMMAND = r"' (?:timed out after|returned non-zero|died with)|\.\.\.\Z"
_COMMAND = rf"(?s)\A((?>.*?Command '))(?!{_MASKED}\Z).*(?={_AFTER_COMMAND})"
# These end their messages: SQLAlchemy's parameters, and a response as the OpenAI and Kubernetes clients print it.
_SQL_PARAMETERS = rf"(?s)(\[parameters: )(?!{_MASKED}).*"
_RESPONSE = rf"(?s)(Error code: \d+ - |HTTP response (?:headers|body): )(?!{_MASKED}).*"


def may_hold_secret(text: str) -> bool:
    """A quick check, which is False for most texts. If it is False, `masked` would hide nothing."""
    return "=" in text or "@" in text or ": " in text or "'" in text or '"' in text or "://" in text


def masked(text: str) -> str:
    """The text without credentials, URLs' paths and queries, command lines, or printed responses."""
    if len(text) > MAX_MESSAGE:
        text = shortened(text)
    if not may_hold_secret(text):
        return text
    lower = text.lower()
    if "command '" in lower:
        text = re.sub(_COMMAND, _without_rest, text)
    if "[parameters: " in lower:
        text = re.sub(_SQL_PARAMETERS, rf"\1{_MASK}]", text)
    if "error code: " in lower or "http response " in lower:
        text = re.sub(_RESPONSE, _without_rest, text)
    if "header value" in lower:
        text = re.sub(_REFUSED_HEADER, _without_rest, text)
    if "://" in text:
        first, *rest = text.split("://")
        text = "://".join([first, *map(_without_login, rest[:-1]), _without_login(rest[-1], is_last=True)])
    if "@" in text:
        text = re.sub(_LOGIN_WITHOUT_SCHEME, _without_rest, text)
    for name in _SECRET_NAMES:
        if name in lower:
            text = re.sub(_ENTRY, _without_rest, text)
            text = re.sub(_HEADER, _without_rest, text)
            text = re.sub(_SETTING, _without_value, text)
            break
    if "://" in text or "url" in lower or "found for '" in lower:
        text = re.sub(_URL_PATH, _without_value, text)
    return re.sub(_QUERY_VALUE, _without_value, text) if "=" in text else text


def shortened(text: str, longest: int = MAX_MESSAGE) -> str:
    return text if len(text) <= longest else text[: longest - 3] + "..."


def printable(text: str) -> str:
    """Text that cannot break a line or drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def for_log(text: str, longest: int = LONGEST_SHOWN) -> str:
    """The text masked, on one line, and cut. Cutting comes last, as half a URL may not be recognised."""
    return shortened(printable(masked(text)[: longest + 1]), longest)


def described(error: BaseException) -> str:
    """An error's class and text, for a log. Never its `repr`, which may hold a whole request with its headers.

    The text of an error that carries a response may quote the body, so its status stands in for that.
    """
    try:
        if all(getattr(error, name, None) is None for name in ("response", "resp", "body", "http_body")):
            text = str(error)
        else:
            status = getattr(getattr(error, "response", None), "status_code", None) or getattr(error, "status", None)
            text = str(status) if isinstance(status, int) else ""
    except Exception:
        text = ""
    return for_log(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def _without_login(rest: str, is_last: bool = False) -> str:
    found = re.match(_LOGIN, rest) or (is_last and re.match(_CUT_LOGIN, rest))
    return (found["user"] or "") + _MASK + rest[found.end() :] if found else rest


def _without_rest(found: re.Match[str]) -> str:
    return found[1] + _MASK


def _without_value(found: re.Match[str]) -> str:
    value = found[2] or ""
    secret = value.rstrip(_CLOSERS)
    return found[1] + _MASK + value[len(secret) :] if secret or not value else found[0]
