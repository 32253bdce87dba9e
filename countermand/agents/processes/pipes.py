"""Reads what a program prints: the lines, the JSON-RPC messages in them, and its last words.

Agents and their libraries print banners, logs, spinners and terminal codes on stdout, and not
always with a line break before the next message.
"""

import codecs
import json
import re
from dataclasses import dataclass, field
from typing import Any

from countermand.agents.secrets.scrubber import Scrubber, TextStream

_MEMBERS = {"id", "method", "params", "result", "error"}
_MARK = re.compile(r'"jsonrpc"\s*:')
_OBJECT = re.compile(r'\{\s*"')
_MOST_FALSE_STARTS = 50
_STDERR_KEPT = 16 * 1024


class LineSplitter:
    """Holds at most `limit` bytes of a line that has not ended. Beyond that it has `overflowed`."""

    def __init__(self, limit: float = float("inf")) -> None:
        self.overflowed = False
        self._limit = limit
        self._begun = bytearray()

    def feed(self, data: bytes) -> list[str]:
        """The lines that `data` ends."""
        *lines, rest = data.split(b"\n")
        if lines:
            lines[0], self._begun = bytes(self._begun) + lines[0], bytearray()
        self._begun += rest
        if len(self._begun) > self._limit:
            self._begun.clear()
            self.overflowed = True
        return [line.decode(errors="replace").strip() for line in lines]


class LastWords:
    """The end of a program's stderr, to explain why it failed.

    Secrets are masked as it comes, for a cut could leave too little of one to know it by.
    """

    def __init__(self, scrub: Scrubber) -> None:
        self._scrub = scrub
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._stream = TextStream(scrub)
        self._kept = ""

    def feed(self, data: bytes) -> None:
        self._kept = (self._kept + self._stream.feed(self._decoder.decode(data)))[-_STDERR_KEPT:]

    def line(self, length: int) -> str:
        self._kept += self._stream.flush()
        return " ".join(self._scrub.diagnostic(self._kept).split())[-length:]


@dataclass
class Line:
    messages: list[dict[str, Any]] = field(default_factory=list)
    noise: str = ""
    damaged: bool = False
    """The noise has a piece of a message in it, so that message is lost."""


def read_line(text: str) -> Line:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return _search(text) if _MARK.search(text) else Line(noise=text)
    if _is_message(value):
        return Line([value])
    # A JSON log record may quote a message, and nothing is lost with it.
    is_record = isinstance(value, dict) and "jsonrpc" not in value
    return Line(noise=text, damaged=not is_record and bool(_MARK.search(text)))


def _search(text: str) -> Line:
    line, decoder = Line(), json.JSONDecoder()
    taken = at = false_starts = 0
    while false_starts < _MOST_FALSE_STARTS and (start := _OBJECT.search(text, at)):
        try:
            value, at = decoder.raw_decode(text, start.start())
        except (ValueError, RecursionError):
            at, false_starts = start.end(), false_starts + 1
            continue
        if "jsonrpc" in value and _is_message(value):
            line.messages.append(value)
            line.noise += text[taken : start.start()]
            taken = at
    line.noise += text[taken:]
    line.damaged = bool(_MARK.search(line.noise))
    return line


def _is_message(value: object) -> bool:
    # A log record may have an `id`, a `method` or an `error` too, but it has more besides.
    if not isinstance(value, dict) or not ("jsonrpc" in value or value.keys() <= _MEMBERS):
        return False
    if "method" in value:
        return isinstance(value["method"], str) and isinstance(value.get("id"), int | str | None)
    return "result" in value or "error" in value
