"""A small bank with idempotency keys, and a mail room, for the trip. It keeps its own log.

    PUT /holds/KEY {"amount": "12.50"}    409 if the key was voided first
    PUT /holds/KEY/void                   also of a key that it has not seen
    PUT /holds/KEY/capture
    PUT /letters/KEY {"to": ..., "text": ...}
    GET /balance

`python -m dev.demos.bank --port 9100` serves it.
"""

import argparse
import asyncio
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any, Self

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route

from countermand.testing.loopback import Loopback


@dataclass
class Fault:
    """What the bank does to every request of one kind: hold, void, capture or letter."""

    wait_before: asyncio.Event | None = None
    wait_after: asyncio.Event | None = None
    drop_reply: bool = False
    refuse: bool = False


@dataclass
class Bank:
    host: str = "127.0.0.1"
    port: int = 0
    faults: dict[str, Fault] = field(default_factory=dict)
    amounts: dict[str, Decimal] = field(default_factory=dict)
    states: dict[str, str] = field(default_factory=dict)
    """Each key is held, voided or captured."""
    letters: dict[str, dict[str, str]] = field(default_factory=dict)
    requests: list[tuple[str, str]] = field(default_factory=list)
    """The kind and key of each request, as it arrived."""
    log: list[tuple[str, str]] = field(default_factory=list)
    """Each request that changed something, and each hold that came too late: `refused`."""

    @property
    def balance(self) -> Decimal:
        """What is held on, or has been taken from, the customers' cards."""
        taken = (amount for key, amount in self.amounts.items() if self.states[key] != "voided")
        return sum(taken, Decimal(0))

    @property
    def url(self) -> str:
        return self._server.url

    async def __aenter__(self) -> Self:
        routes = [
            Route("/balance", self._balance),
            Route("/{book}/{key}", self._serve, methods=["PUT"]),
            Route("/{book}/{key}/{action}", self._serve, methods=["PUT"]),
        ]
        self._server = Loopback(Starlette(routes=routes), host=self.host, port=self.port)
        await self._server.__aenter__()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._server.__aexit__()

    async def _balance(self, request: Request) -> Response:
        return JSONResponse({"balance": str(self.balance)})

    async def _serve(self, request: Request) -> Response:
        path = request.path_params
        kind, key = path.get("action") or path["book"].removesuffix("s"), path["key"]
        body = await request.json() if await request.body() else {}
        self.requests.append((kind, key))
        fault = self.faults.get(kind, Fault())
        if fault.refuse:
            return JSONResponse({"error": "out of order"}, 503)
        if fault.wait_before:
            await fault.wait_before.wait()
        done = self._apply(kind, key, body)
        if fault.wait_after:
            await fault.wait_after.wait()
        if fault.drop_reply:
            self._server.drop(request.scope)
        return JSONResponse({"key": key, "state": self.states.get(key)}, 200 if done else 409)

    def _apply(self, kind: str, key: str, body: dict[str, Any]) -> bool:
        state = self.states.get(key)
        if kind == "letter":
            if key not in self.letters:
                self.letters[key] = body
                self.log.append((kind, key))
            return True
        before, after = _MOVES.get(kind, ((), ""))
        if state in before:
            self.states[key] = after
            if kind == "hold":
                self.amounts[key] = Decimal(body["amount"])
            self.log.append((kind, key))
        elif state != after:
            self.log.append(("refused", key))
        return self.states.get(key) == after


_MOVES: dict[str, tuple[tuple[str | None, ...], str]] = {
    "hold": ((None,), "held"),
    "void": ((None, "held"), "voided"),
    "capture": (("held",), "captured"),
}


async def _main() -> None:
    parser = argparse.ArgumentParser(description="Serve the trip's bank.")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=9100)
    given = parser.parse_args()
    async with Bank(given.host, given.port) as bank:
        print(bank.url, flush=True)
        await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_main())
