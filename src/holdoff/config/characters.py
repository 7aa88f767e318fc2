"""Naming a character that looks right and is not, as text copied from a web page or a chat often has."""

import unicodedata

_SPACE, _DELETE = "replace it with a plain space", "delete it"
_QUOTE = 'replace it with a straight quote (")'
_CURES = {"Zs": _SPACE, "Zl": _DELETE, "Zp": _DELETE, "Cc": _DELETE, "Cf": _DELETE, "Pi": _QUOTE, "Pf": _QUOTE}


def odd_character(text: str, position: int) -> str | None:
    """What is wrong with the character at which a parser stopped, unless it is an ordinary one."""
    if text.startswith("```", position):
        return "found a Markdown fence; delete it"
    found = text[position : position + 1]
    if found in ("", "\n"):  # text that a curly quote was meant to close runs on to the end of its line
        unclosed = text[:position].rpartition("\n")[2].rpartition('"')[2]
        found = next((each for each in unclosed if each == "\N{RIGHT DOUBLE QUOTATION MARK}"), "")
    if not found or found == "\t" or found.isalpha() or (found.isascii() and found.isprintable()):
        return None
    name = unicodedata.name(found, "control character").lower()
    cure = _CURES.get(unicodedata.category(found), "type it again in ASCII, or put it in quotes")
    return f"found U+{ord(found):04X} ({name}); {cure}"
