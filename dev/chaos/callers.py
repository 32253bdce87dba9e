"""A caller: it starts one run, cancels or terminates it, and writes down what it was told."""

import asyncio
import contextlib
from collections import Counter
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

import httpx
from temporalio.service import RPCError, RPCStatusCode

from countermand import Outcome, Unavailable
from dev.chaos.delegations import planned
from dev.chaos.fleet import Fleet
from dev.chaos.plans import Script
from dev.chaos.world import World

T = TypeVar("T")

PATIENCE = 240
"""Seconds after which a run counts as never having settled."""
_STALL = 30
_A2A_NOT_CANCELABLE = -32002


async def insist(call: Callable[[], Awaitable[T]]) -> T:
    """Repeat a call through outages, as a careful caller does."""
    while True:
        try:
            return await call()
        except (Unavailable, httpx.TransportError):
            pass
        except RPCError as error:
            if error.status == RPCStatusCode.NOT_FOUND:
                raise
        await asyncio.sleep(0.5)


class Caller:
    def __init__(self, script: Script, fleet: Fleet, world: World, http: httpx.AsyncClient) -> None:
        self.id = script.name
        self.record: dict[str, Any] = {"name": script.name, "cancel": None, "readings": []}
        self.record["plan"] = script.plan.model_dump()
        self._script = script
        self._fleet = fleet
        self._world = world
        self._http = http

    async def attend(self, tally: Counter[str]) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(PATIENCE):
                await insist(self._start)
                settling = asyncio.create_task(self._await_outcome())
                try:
                    await self._await_moment(settling)
                    if (done := await insist(self._end)) is not None:
                        tally[done] += 1
                    await settling
                finally:
                    settling.cancel()

    async def look_again(self, retry: bool) -> None:
        """Read the Outcome with its follow-up laid over it."""
        run = self._fleet.client.run(self.id)
        self._note(await insist(run.retry if retry else run.show))

    async def _await_outcome(self) -> None:
        self._note(await insist(self._fleet.client.run(self.id).outcome))

    def _note(self, outcome: Outcome) -> None:
        said, readings = outcome.model_dump(mode="json"), self.record["readings"]
        if not readings or readings[-1]["outcome"] != said:
            readings.append({"outcome": said, "logs": self._world.mark()})

    async def _await_moment(self, settling: asyncio.Task[None]) -> None:
        script, loop = self._script, asyncio.get_running_loop()
        reached, since = 0, loop.time()
        while reached < script.after and not settling.done() and loop.time() - since < _STALL:
            await asyncio.sleep(0.02)
            if (now := self._world.reached(script.name)) > reached:
                reached, since = now, loop.time()
        await asyncio.sleep(script.delay)

    async def _start(self) -> None:
        script = self._script
        if script.ending != "gateway":
            deadline = 2 + 2 * script.after if script.ending == "deadline" else None
            await self._fleet.client.start(planned, script.plan, id=self.id, deadline=deadline)
            return
        message = {
            "messageId": script.name,
            "contextId": script.name,
            "role": "ROLE_USER",
            "parts": [{"text": script.plan.model_dump_json(exclude_defaults=True)}],
        }
        promptly = {"returnImmediately": True}
        reply = await self._a2a("SendMessage", message=message, configuration=promptly)
        self.id = reply["result"]["task"]["id"]

    async def _end(self) -> str | None:
        """Gives the name of what was done, if it was in time."""
        script, client = self._script, self._fleet.client
        handle = client.temporal.get_workflow_handle(self.id)
        try:
            match script.ending:
                case "client":
                    receipt = await client.run(self.id).cancel("chaos")
                    return self._accepted(receipt.answer != "too-late")
                case "gateway":
                    return self._accepted("result" in await self._a2a("CancelTask", id=self.id))
                case "signal":
                    await handle.signal("cancel", {"code": "chaos"})
                    return self._accepted(True)
                case "temporal":
                    # Temporal says OK even of a closed run, so ask whether it was recorded.
                    await handle.cancel()
                    described = (await handle.describe()).raw_description
                    return self._accepted(described.workflow_extended_info.cancel_requested)
                case "terminate":
                    await handle.terminate("chaos")
                    return "runs terminated"
                case "terminate-child":
                    child = client.temporal.get_workflow_handle(f"{self.id}/{script.child}")
                    await child.terminate("chaos")
                    return "children terminated"
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
        return None

    def _accepted(self, accepted: bool) -> str | None:
        self.record["cancel"] = "accepted" if accepted else "too-late"
        return "cancels accepted" if accepted else None

    async def _a2a(self, method: str, **params: object) -> dict[str, Any]:
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        reply = await self._http.post(
            self._fleet.gateway_url, json=body, headers={"A2A-Version": "1.0"}
        )
        document: dict[str, Any] = reply.json() if reply.status_code == httpx.codes.OK else {}
        too_late = document.get("error", {}).get("code") == _A2A_NOT_CANCELABLE
        if "result" not in document and not too_late:
            raise Unavailable(reply.text)
        return document
