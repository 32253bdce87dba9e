"""Finds one secret in a text, however it was escaped or broken up on its way there.

Escaping and wrapping change what lies between a secret's letters and digits, and leave those as
they are. So a long secret is looked for by its letters and digits alone. One with too few of them
is looked for with each of its marks either escaped or not.
"""

import json
import re
from bisect import bisect_right
from collections.abc import Iterator
from functools import cached_property
from urllib.parse import quote, quote_plus

from countermand.agents.secrets.variables import is_plain

Span = tuple[int, int]

LONG = 8
"""A shorter secret counts only as a whole word, for it may be a part of any other."""
CONTEXT = 16
"""How much of the text before a word shows whether it begins there."""
_LONG_WORDS = 12

_ESCAPES = r"\\u[0-9a-fA-F]{4}|\\[nrt]|%(?:25)*[0-9a-fA-F]{2}|&#?\w{2,5};|\x1b\[[\d;]*[mK]"
_ESCAPE = re.compile(_ESCAPES)
_GAP = re.compile(f"{_ESCAPES}|[^A-Za-z0-9]")
_MARKS = bytes(code for code in range(128) if not chr(code).isalnum())
_BEFORE_A_WORD = re.compile(rf"(^|[\W_]|{_ESCAPES})\Z")
_OPEN_ESCAPE = re.compile(r"(\\(u\w{0,3})?|%(25)*\w?|&#?\w{0,5}|\x1b(\[[\d;]*)?)\Z")


class Text:
    """A text, and its letters and digits, of which only those in ASCII count."""

    def __init__(self, raw: str) -> None:
        self.raw = raw

    @cached_property
    def letters(self) -> str:
        encoded = _ESCAPE.sub("", self.raw).encode("ascii", "ignore")
        return encoded.translate(None, _MARKS).decode()

    def spans_of(self, letters: str) -> Iterator[Span]:
        for start, end in _occurrences(letters, self.letters):
            yield self.place_of(start), self.place_of(end - 1) + 1

    def place_of(self, letter: int) -> int:
        letters_before, skipped = self._gaps
        return letter + skipped[bisect_right(letters_before, letter) - 1]

    @cached_property
    def _gaps(self) -> tuple[list[int], list[int]]:
        letters_before, skipped = [0], [0]
        for gap in _GAP.finditer(self.raw):
            letters_before.append(gap.start() - skipped[-1])
            skipped.append(skipped[-1] + len(gap[0]))
        return letters_before, skipped


class _Escaped:
    """Encoders differ in the marks that they escape: Go's writes `&` as a code point, for one."""

    def __init__(self, value: str) -> None:
        units = [
            char if char.isalnum() else rf"(?:\\u(?i:{ord(char):04x})|\\?{re.escape(char)})"
            for char in value
        ]
        self.whole = re.compile("".join(units))
        unless_cut = "".join(rf"(?:{unit}|(?:\\(?:u\w{{0,3}})?)?\Z)" for unit in units)
        self.begun = re.compile(rf"(?={unless_cut}\Z)")
        """Matches where all the rest of a text is how the secret begins."""


class Secret:
    def __init__(self, value: str) -> None:
        self.is_a_word = len(value) < LONG or is_plain(value)
        encoded = value.encode(errors="surrogatepass")
        self._spellings = {value, quote(encoded, safe=""), quote(encoded), quote_plus(encoded)}
        for escaped in (json.dumps(value)[1:-1], json.dumps(value, ensure_ascii=False)[1:-1]):
            self._spellings |= {escaped, escaped.replace("/", "\\/"), json.dumps(escaped)[1:-1]}
        letters = Text(value).letters
        self._letters = letters if is_distinctive(letters) and not self.is_a_word else ""
        self._escaped = None if self._letters or value.isalnum() else _Escaped(value)
        self._shortest = len(self._letters or value)
        self._reach = 8 * len(value) + 64

    def spans(self, text: Text) -> list[Span]:
        raw = text.raw
        if len(raw) < self._shortest:
            return []
        places = [span for spelling in self._spellings for span in _occurrences(spelling, raw)]
        if self._escaped and "\\" in raw:
            places += [match.span() for match in self._escaped.whole.finditer(raw)]
        found = [
            (start, end)
            for start, end in places
            if self._may_begin(raw, start) and not (self.is_a_word and raw[end : end + 1].isalnum())
        ]
        if not self._letters:
            return found
        # To place letters in a long text is slow, and seldom needed.
        placed = sum(self._letters in Text(raw[max(a - CONTEXT, 0) : b]).letters for a, b in found)
        has_others = text.letters.count(self._letters) != placed
        return [*found, *text.spans_of(self._letters)] if has_others else found

    def pieces(self, text: Text) -> Iterator[Span]:
        """Where there is enough of it to know it by."""
        for piece in self._pieces:
            if piece in text.letters:
                yield from text.spans_of(piece)

    def begun(self, text: str) -> int:
        """The place from which the end of `text` may be its beginning, or else that end."""
        offset = max(len(text) - self._reach, 0)
        places = [len(text)]
        for spelling in self._spellings:
            starts = _beginnings(spelling, text, offset)
            places += [start for start in starts if self._may_begin(text, start)][:1]
        if self._escaped:
            starts = [match.start() for match in self._escaped.begun.finditer(text, offset)]
            places += [start for start in starts if self._may_begin(text, start)][:1]
        if self._letters:
            for tail in map(Text, {text[offset:], _OPEN_ESCAPE.sub("", text[offset:])}):
                starts = _beginnings(self._letters, tail.letters, 0)
                places += [offset + tail.place_of(start) for start in starts[:1]]
        return min(places)

    def _may_begin(self, text: str, at: int) -> bool:
        return not self.is_a_word or bool(_BEFORE_A_WORD.search(text[max(at - CONTEXT, 0) : at]))

    @cached_property
    def _pieces(self) -> set[str]:
        pieces = (
            self._letters[start : start + size]
            for size in (LONG, _LONG_WORDS)
            for start in range(len(self._letters) - size + 1)
        )
        return set(filter(is_distinctive, pieces))


def is_distinctive(letters: str) -> bool:
    """Whether ordinary text is unlikely to have these in a row."""
    are_words = letters.isdigit() or (letters.isalpha() and letters[1:].islower())
    return len(letters) >= (_LONG_WORDS if are_words else LONG)


def _occurrences(sought: str, text: str, at: int = 0) -> Iterator[Span]:
    while (start := text.find(sought, at)) >= 0:
        yield start, (at := start + len(sought))


def _beginnings(sought: str, text: str, at: int) -> list[int]:
    """The places from which all the rest of `text` is how `sought` begins."""
    firsts = _occurrences(sought[0], text, max(at, len(text) - len(sought)))
    return [start for start, _ in firsts if sought.startswith(text[start:])]
