"""JSON-RPC with one message a line, handled strictly in the order of arrival.

Order is what tells a final update from a late one, and a first stop reason from a second.
"""

import json
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from itertools import count

from countermand.agents.processes.pipes import LineSplitter, read_line
from countermand.agents.runtime.json_values import Json, fields, storable
from countermand.agents.secrets.scrubber import Scrubber
from countermand.model.errors import clip
from countermand.model.limits import MIB

RequestId = int | str | None

CANCELLED = -32800
METHOD_NOT_FOUND = -32601
CANCEL_REQUEST = "$/cancel_request"

_LONGEST_LINE = 64 * MIB
_NOISE_KEPT = 100
_SENT_KEPT = 16


@dataclass
class PendingRequest:
    """A request of ours, and its response once there is one."""

    id: int
    on_done: Callable[["PendingRequest"], None]
    result: Json | None = None
    error: Json | None = None

    @property
    def done(self) -> bool:
        return self.result is not None or self.error is not None

    @property
    def complaint(self) -> str:
        """The error as one line."""
        error = self.error or {}
        data = f": {json.dumps(error['data'], ensure_ascii=False)}" if error.get("data") else ""
        return clip(f"{error.get('message', 'error')} ({error.get('code')}){data}", 600)


class Wire:
    """One end of a connection. `on_message` gets each request and notification."""

    def __init__(
        self, write: Callable[[bytes], None], on_message: Callable[[Json], None], scrub: Scrubber
    ) -> None:
        self.stray: str | None = None
        """The first line since the last message that was no message, such as a banner."""
        self.broken: str | None = None
        """Why a message was lost."""
        self.noise: list[str] = []
        """The first pieces of output that were skipped, for they were no messages."""
        self._write = write
        self._on_message = on_message
        self._scrub = scrub
        self._lines = LineSplitter(_LONGEST_LINE)
        self._ids = count()
        self._open: dict[int, PendingRequest] = {}
        self._sent: deque[Json] = deque(maxlen=_SENT_KEPT)
        self._latest: tuple[Json, bool] | None = None
        """The last message taken, and whether it came amid noise."""

    def request(
        self, method: str, params: Json, on_done: Callable[[PendingRequest], None] = lambda _: None
    ) -> PendingRequest:
        exchange = PendingRequest(next(self._ids), on_done)
        self._open[exchange.id] = exchange
        self._send(id=exchange.id, method=method, params=params)
        return exchange

    def notify(self, method: str, params: Json) -> None:
        self._send(method=method, params=params)

    def reply(self, id: RequestId, result: Json) -> None:
        self._send(id=id, result=result)

    def refuse(self, id: RequestId, code: int, message: str) -> None:
        self._send(id=id, error={"code": code, "message": message})

    def feed(self, data: bytes) -> None:
        """Take in bytes from the other end."""
        for line in self._lines.feed(data):
            self._read(line)
        if self._lines.overflowed:
            self.broken = f"it printed a line of more than {_LONGEST_LINE // MIB} MiB"

    def _read(self, text: str) -> None:
        line = read_line(text)
        if line.noise:
            self._skip(line.noise, line.damaged)
        for message in line.messages:
            if not self._is_quoted(message, amid_noise=bool(line.noise)):
                self.stray = None
                self._take(self._scrub.value(storable(message), is_message=True))

    def _skip(self, noise: str, damaged: bool) -> None:
        noise = clip(self._scrub.diagnostic(noise), 200)
        if len(self.noise) < _NOISE_KEPT:
            self.noise.append(noise)
        fault = f"it printed a line that is not JSON-RPC: {noise!r}"
        self.stray = self.stray or fault
        if damaged:
            self.broken = self.broken or fault

    def _is_quoted(self, message: Json, amid_noise: bool) -> bool:
        """Whether a log line only repeats a message: one of ours, or the one before or after it."""
        if amid_noise and message in self._sent:
            return True
        repeats = self._latest == (message, not amid_noise)
        self._latest = None if repeats else (message, amid_noise)
        return repeats

    def _take(self, message: Json) -> None:
        id = message.get("id")
        if "method" in message:
            self._on_message(message)
        elif type(id) is int and (exchange := self._open.pop(id, None)):
            if message.get("error") is not None:
                exchange.error = fields(message["error"])
            else:
                exchange.result = fields(message.get("result"))
            exchange.on_done(exchange)

    def _send(self, **members: object) -> None:
        self._sent.append(message := {"jsonrpc": "2.0", **members})
        self._write(json.dumps(message).encode() + b"\n")
