"""Finds the characters that look like a space or like nothing, and that YAML takes for letters.

They come with text that is pasted from a web page, a chat or a word processor.
"""

import re
import unicodedata

_ODD = "([\u00a0\u1680\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff])"
_IN_A_BARE_WORD = re.compile(rf"^(?:-|[\w.-]+:)?{_ODD}|{_ODD}(?:$|#)")
_BESIDE_PUNCTUATION = re.compile(rf"(?:^ *-?|[:,\[{{] *){_ODD}|{_ODD} *(?:[:,\]}}#]|$)", re.M)


def in_unquoted(word: str) -> str | None:
    """What to say of one that is where a space would have been no part of this key or value."""
    found = _IN_A_BARE_WORD.search(word)
    return found and f"{_complaint(found)}, or put the text in quotes if it belongs there"


def before(text: str, line: int) -> tuple[int, str] | None:
    """The line of one that may be why the parser gave up at `line`, and what to say of it."""
    lines = text.split("\n")[:line]
    for number in range(len(lines), 0, -1):
        if found := _BESIDE_PUNCTUATION.search(lines[number - 1]):
            return number, _complaint(found)
    return None


def _complaint(found: re.Match[str]) -> str:
    odd = found[1] or found[2]
    name = f"{unicodedata.name(odd).lower()} (U+{ord(odd):04X})"
    return f"this line has a {name}; delete it, or type a plain space in its place"
