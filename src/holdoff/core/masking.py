"""Taking secrets out of a text before it is logged or stored. Patterns are matched first, on the whole text.

A server chooses these texts, so each search must be linear: a repeat stops wherever another match could begin, or
else it cannot fail. The expressions are compiled on first use, which keeps the import quick.
"""

import re

LONGEST_SHOWN = 2000  # characters, which is room for a stored failure and the words around it

_MASK = "***"
_CLOSERS = "'\")]},.;:\\"  # at the end of a value, these belong to the sentence around it
_MASKED = r"(?:\*\*\*|\*{0,2}\.\.\.)"  # a text may come here again, perhaps cut in the middle of a mask
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'?|"(?:[^"\\]|\\.)*"?)"""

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

# No host is needed, since urllib3 writes only the path. Nor is a `?`, since a space may have come between.
_QUERY_VALUE = rf"([?&#][^\s?&#=\"<>]*=)(?!{_MASKED})([^\s&\"<>]+)"
_QUERY_THAT_IS_A_TOKEN = r"(?<=\S\?)[\w%+/~.-]{16,}+(?<!\.\.\.)=*+(?![^\s'\")])"
_PASSWORD = rf"(?i)((?:password|passwd|pwd) ?= ?)(?!{_MASKED})(?:{_QUOTED}|\{{[^}}]*\}}?|((?:[^\s&]|&(?!\w+=))+))"
_HEADER = rf"(?i)((?:authorization|cookie|api-?key|-token)['\"]: ?)b?{_QUOTED}"
# Clients quote a header's value when they refuse it, and the usual one is a token that was read with its newline.
_REFUSED_HEADER = rf"(header value:? )b?{_QUOTED}"
_SQL_PARAMETERS = r"(?s)(\[parameters: ).*"  # SQLAlchemy's, which end its message


def may_hold_secret(text: str) -> bool:
    """A quick check, which is False for most texts. If it is False, `masked` would change nothing."""
    if "=" in text or "?" in text or "@" in text or "://" in text:
        return True
    return "':" in text or '":' in text or "header value" in text or "[parameters: " in text


def masked(text: str) -> str:
    """The text without query values, passwords in URLs and DSNs, or credentials in printed headers."""
    if "[parameters: " in text:
        text = re.sub(_SQL_PARAMETERS, rf"\1{_MASK}]", text)
    if "header value" in text:
        text = re.sub(_REFUSED_HEADER, rf"\1{_MASK}", text)
    if "://" in text:
        first, *rest = text.split("://")
        text = "://".join([first, *map(_without_login, rest[:-1]), _without_login(rest[-1], is_last=True)])
    if "@" in text:
        text = re.sub(_LOGIN_WITHOUT_SCHEME, rf"\1{_MASK}", text)
    if "':" in text or '":' in text:
        text = re.sub(_HEADER, rf"\1{_MASK}", text)
    if "?" in text:
        text = re.sub(_QUERY_THAT_IS_A_TOKEN, _MASK, text)
    if "=" in text:
        if "passw" in (lower := text.lower()) or "pwd" in lower:
            text = re.sub(_PASSWORD, _without_value, text)
        text = re.sub(_QUERY_VALUE, _without_value, text)
    return text


def printable(text: str) -> str:
    """Text that cannot break a line or drive a terminal."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)


def for_log(text: str, longest: int = LONGEST_SHOWN) -> str:
    """The text masked, on one line, and cut. Cutting comes last, as half a URL may not be recognised."""
    text = printable(masked(text)[: longest + 1])
    return text if len(text) <= longest else text[: longest - 3] + "..."


def described(error: BaseException) -> str:
    """An error's class and text, for a log. Never its `repr`, which may hold a whole request with its headers."""
    try:
        text = str(error)
    except Exception:
        text = ""
    return for_log(f"{type(error).__name__}: {text}" if text else type(error).__name__)


def _without_login(rest: str, is_last: bool = False) -> str:
    found = re.match(_LOGIN, rest) or (is_last and re.match(_CUT_LOGIN, rest))
    return (found["user"] or "") + _MASK + rest[found.end() :] if found else rest


def _without_value(found: re.Match[str]) -> str:
    value = found[2] or ""
    secret = value.rstrip(_CLOSERS)
    return found[1] + _MASK + value[len(secret) :] if secret or not value else found[0]
