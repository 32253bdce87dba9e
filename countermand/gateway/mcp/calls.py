"""`tools/call`: starts a run or acts on one, and waits a while for it.

A run belongs to the call that started it until a result gives the host its id. If the call is
cancelled before then, so is the run. Afterwards the run goes on, whatever becomes of the host.
"""

import asyncio
import time

import anyio
from mcp import MCPError, types

from countermand.client.run import Run
from countermand.gateway.mcp import questions, results
from countermand.gateway.mcp.errors import explain, explained
from countermand.gateway.mcp.following import Follower
from countermand.gateway.mcp.host import Context, Host
from countermand.gateway.mcp.runs import DOOR, Runs
from countermand.gateway.mcp.tasks import Tasks
from countermand.gateway.mcp.tools import CONTROLS, Answer, Cancel, DelegationTool, Json, Status
from countermand.model.errors import Unavailable, UsageError, clip
from countermand.model.outcome import Outcome

Params = types.CallToolRequestParams
Result = types.CallToolResult | types.InputRequiredResult | Json

_NO_QUESTION = "\0"
_RECORD = 20.0
"""The longest wait for Temporal to take a cancel, in seconds."""


class Calls:
    def __init__(
        self, runs: Runs, tasks: Tasks, tools: dict[str, DelegationTool], wait: float, most: int
    ) -> None:
        self.closing = asyncio.Event()
        """Once it is set, every call returns the Outcome so far."""
        self._runs = runs
        self._tasks = tasks
        self._tools = tools
        self._wait = wait
        self._most = most
        self._open: set[asyncio.Future[None]] = set()
        self._between_rounds: dict[str, tuple[Run, str]] = {}
        """On stdio, the runs whose call is to be repeated with answers, each with its host."""

    async def call(self, context: Context, params: Params) -> Result:
        if params.name not in self._tools and params.name not in CONTROLS:
            known = clip(", ".join([*self._tools, *CONTROLS]))
            message = f"there is no tool called {clip(params.name, 200)!r}; use one of: {known}"
            raise MCPError(types.INVALID_PARAMS, message)
        if params.input_responses and params.request_state is None:
            raise MCPError(types.INVALID_PARAMS, "send inputResponses with their requestState")
        ended: asyncio.Future[None] = asyncio.Future()
        self._open.add(ended)
        try:
            if tool := self._tools.get(params.name):
                return await self._delegate(Host(context), tool, params)
            return await self._control(Host(context), params)
        except MCPError:
            raise
        except Exception as error:
            # A model is shown a result, and may never be shown a protocol error.
            return results.error(explain(error).message)
        finally:
            self._open.remove(ended)
            ended.set_result(None)

    async def finish(self) -> None:
        """End the calls, and record the cancels. Raises Unavailable if Temporal takes too long."""
        self.closing.set()
        for run, by in self._between_rounds.values():
            self._runs.abandon(run, by, "the host left")
        with anyio.move_on_after(_RECORD):
            while pending := [*self._open, *self._runs.unrecorded]:
                await asyncio.wait(pending)
        if left := ", ".join(self._runs.unrecorded.values()):
            raise Unavailable(
                f"Temporal did not take the cancel of {left}; once it is back, "
                "use `countermand cancel ID`"
            )

    async def _delegate(self, host: Host, tool: DelegationTool, params: Params) -> Result:
        host.caller.need("agents:run")
        if params.request_state is None:
            input, run = tool.input_of(params.arguments or {}), self._runs.new(tool.delegation)
        else:
            with explained():
                run = await self._runs.find(host.caller, params.request_state, tool.delegation.name)
            self._between_rounds.pop(run.id, None)
        try:
            if params.request_state is not None:
                result = await self._resume(host, run, params, tool)
            else:
                await self._runs.start(run, tool.delegation, input, host.caller)
                if host.has_tasks:
                    return await self._tasks.created(run)
                result = self._reply(host, await self._follow(host, run, since=0), tool)
        except asyncio.CancelledError:
            recording = self._runs.abandon(run, host.by, "the host cancelled the call, or left")
            with anyio.move_on_after(_RECORD, shield=True):
                await asyncio.wait([recording])
            raise
        except Exception as error:
            return results.error(
                f"{explain(error).message}. The run {run.id} may be going on: call `status` or "
                "`cancel` with this id before you start another."
            )
        if host.is_on_stdio and isinstance(result, types.InputRequiredResult):
            self._between_rounds[run.id] = run, host.by
        return result

    async def _control(self, host: Host, params: Params) -> Result:
        order, since = CONTROLS[params.name].read(params.arguments or {}), time.time()
        host.caller.need("agents:read" if isinstance(order, Status) else "agents:run")
        run = await self._runs.find(host.caller, order.id)
        if isinstance(order, Cancel):
            receipt = await run.cancel(by=host.by, note=order.note, door=DOOR)
            if receipt.answer == "too-late":
                return results.of_cancel(await self._runs.read(run), too_late=True)
            return results.of_cancel(await self._follow(host, run, since), too_late=False)
        if params.request_state is not None:
            host.caller.need("agents:run")
            return await self._resume(host, run, params, None)
        if isinstance(order, Answer):
            await self._answer(host, run, order)
        if isinstance(order, Status) and not order.wait:
            return results.of(await self._runs.read(run))
        return self._reply(host, await self._follow(host, run, since), None)

    async def _answer(self, host: Host, run: Run, order: Answer) -> None:
        """A model makes this call, so an approval is left open, for the host's form to put."""
        asked = [each for each in (await run.show()).questions if order.to in (None, each.name)]
        if len(asked) != 1:
            # One that opens meanwhile was not checked. No question has this text, so this raises.
            await run.answer(order.value, to=order.to, by=host.by, question=_NO_QUESTION)
        elif not questions.is_for_a_person(asked[0], order.value):
            value = questions.refusal_of(asked[0]) or order.value
            await run.answer(value, to=asked[0].name, by=host.by, question=asked[0].text)
        elif not host.can_answer:
            raise UsageError(questions.how_to_approve(run.id, asked[0]))

    async def _resume(
        self, host: Host, run: Run, params: Params, tool: DelegationTool | None
    ) -> Result:
        """A stateless host answers a form by repeating its call."""
        since = time.time()
        if not await questions.take_all(run, params.input_responses or {}, host.by):
            return results.of(await self._runs.read(run), tool)
        return self._reply(host, await self._follow(host, run, since), tool)

    async def _follow(self, host: Host, run: Run, since: float) -> Outcome:
        if len(self._open) > self._most:
            return await self._runs.read(run)
        return await Follower(self._runs, run, host, since, self.closing).follow(self._wait)

    def _reply(self, host: Host, outcome: Outcome, tool: DelegationTool | None) -> Result:
        if outcome.questions and host.is_stateless and host.can_answer:
            asked = questions.requests(outcome)
            return types.InputRequiredResult(input_requests=asked, request_state=outcome.id)
        return results.of(outcome, tool)
