"""`tools/call`: starts a run or acts on one, and waits a while for it.

A run belongs to the call that started it until a result gives the host its id. If the call is
cancelled before then, so is the run. Afterwards the run goes on, whatever becomes of the host.

In 2026-07-28 a dropped HTTP connection is a cancel. In 2025-11-25 the run goes on until the session
ends. If the gateway stops, the call gives the id.
"""

import asyncio
import hmac
import time
from collections.abc import Coroutine
from typing import Any, TypeVar

import anyio
from mcp import MCPError, types

from countermand.client.repairs.decisions import SAME_INPUT
from countermand.client.run import Run
from countermand.gateway.mcp import questions, results
from countermand.gateway.mcp.following import Follower
from countermand.gateway.mcp.host import Context, Host, explain, explained
from countermand.gateway.mcp.rates import Rate
from countermand.gateway.mcp.tasks import Tasks
from countermand.gateway.mcp.tools import (
    CONTROLS,
    Answer,
    Cancel,
    DelegationTool,
    Json,
    Resume,
    Status,
    Undo,
)
from countermand.gateway.orders import Orders
from countermand.gateway.questions import REFUSALS, is_for_a_person, refusal_of
from countermand.gateway.runs import RECORD_SECONDS, Runs, check_recorded
from countermand.model.errors import UsageError, clip
from countermand.model.outcome import Outcome
from countermand.model.values import Reason
from countermand.model.views.forecast import Forecast
from countermand.settings.gateway import GatewaySettings

Params = types.CallToolRequestParams
Result = types.CallToolResult | types.InputRequiredResult | Json

T = TypeVar("T")

_NO_QUESTION = "\0"
_LEAST_WAIT = 10.0
"""An order that is not waited for at all would never be given."""


class Calls:
    def __init__(
        self,
        runs: Runs,
        tasks: Tasks,
        tools: dict[str, DelegationTool],
        wait: float,
        settings: GatewaySettings,
    ) -> None:
        self.closing = asyncio.Event()
        """Once it is set, every call returns the Outcome so far."""
        self._runs = runs
        self._tasks = tasks
        self._tools = tools
        self._wait = wait
        self._most = settings.max_streams
        self._rate = Rate(settings.mcp_calls_per_minute, 60)
        self._delegations = {tool.delegation.name: tool.delegation for tool in tools.values()}
        self._unrecorded: dict[asyncio.Task[Any], str] = {}
        """The cancels that Temporal has not taken yet, each with its run's id."""
        self._open: set[asyncio.Future[None]] = set()
        self._between_rounds: dict[str, tuple[Run, Reason, bool]] = {}
        """On stdio, the runs whose call is to be repeated with answers, each with its cancel."""

    async def call(self, context: Context, params: Params) -> Result:
        if params.name not in self._tools and params.name not in CONTROLS:
            known = clip(", ".join([*self._tools, *CONTROLS]))
            message = f"there is no tool called {clip(params.name, 200)!r}; use one of: {known}"
            raise MCPError(types.INVALID_PARAMS, message)
        if params.input_responses and params.request_state is None:
            raise MCPError(types.INVALID_PARAMS, "send inputResponses with their requestState")
        host, is_exempt = Host(context), params.name == "cancel" or params.request_state is not None
        if not (is_exempt or self._rate.allows(host.caller.principal)):
            return results.error(
                f"This call was not made: {self._rate.most} a minute is the limit "
                "(gateway.mcp_calls_per_minute). Try again in a minute."
            )
        ended: asyncio.Future[None] = asyncio.Future()
        self._open.add(ended)
        try:
            if tool := self._tools.get(params.name):
                return await self._delegate(host, tool, params)
            return await self._control(host, params)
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
        for cancel in self._between_rounds.values():
            self._abandon(*cancel)
        with anyio.move_on_after(RECORD_SECONDS):
            while pending := [*self._open, *self._unrecorded]:
                await asyncio.wait(pending)
        check_recorded(self._unrecorded.values())

    def _abandon(self, run: Run, reason: Reason, keep: bool) -> asyncio.Task[Any]:
        cancel = self._runs.cancel_until_recorded(run, reason, before_start=True, keep=keep)
        task = asyncio.create_task(cancel)
        self._unrecorded[task] = run.id
        task.add_done_callback(self._unrecorded.pop)
        return task

    async def _delegate(self, host: Host, tool: DelegationTool, params: Params) -> Result:
        host.caller.need("agents:run")
        if params.request_state is None:
            input, run = tool.input_of(params.arguments or {}), self._runs.new(tool.delegation)
        else:
            run = await self._asked_in(host, params, params.request_state)
            self._between_rounds.pop(run.id, None)
        try:
            if params.request_state is not None:
                result = await self._take_forms(host, run, params, tool)
            else:
                await self._runs.start(run, tool.delegation, input, host.caller)
                if host.has_tasks:
                    return await self._tasks.created(host, run)
                result = await self._reply(host, params, await self._follow(host, run, 0), tool)
        except asyncio.CancelledError:
            await self._withdraw(host, run, keep=False)
            raise
        except Exception as error:
            return results.error(
                f"{explain(error).message}. The run {run.id} may be going on: call `status` or "
                "`cancel` with this id before you start another."
            )
        if host.is_on_stdio and isinstance(result, types.InputRequiredResult):
            self._between_rounds[run.id] = run, host.reason("the host left"), False
        return result

    async def _withdraw(self, host: Host, run: Run, keep: bool) -> None:
        recording = self._abandon(run, host.reason("the host cancelled the call, or left"), keep)
        with anyio.move_on_after(RECORD_SECONDS, shield=True):
            await asyncio.wait([recording])

    async def _control(self, host: Host, params: Params) -> Result:
        order, since = CONTROLS[params.name].read(params.arguments or {}), time.time()
        if isinstance(order, Undo | Resume):
            orders = await Orders.about(
                order.id, self._runs, host.caller, host.by, self._delegations
            )
            if isinstance(order, Resume):
                return await self._resume(host, orders, order, params)
            done = await self._in_time(orders.undo(order.names, dry_run=order.dry_run))
            if isinstance(done, Forecast):
                return results.of_dry_run(await orders.run.show(), done)
            return results.of_order(done)
        host.caller.need("agents:read" if isinstance(order, Status) else "agents:run")
        await self._runs.find(host.caller, order.id, self._delegations)
        run = self._runs.client.run(order.id)
        if isinstance(order, Cancel):
            return await self._cancel(host, run, order)
        if params.request_state is not None:
            host.caller.need("agents:run")
            run = await self._asked_in(host, params, params.request_state)
            return await self._take_forms(host, run, params, None)
        if isinstance(order, Answer):
            await self._answer(host, run, order)
        if isinstance(order, Status) and not order.wait:
            return results.of(await self._runs.read(run))
        return await self._reply(host, params, await self._follow(host, run, since), None)

    async def _cancel(self, host: Host, run: Run, order: Cancel) -> Result:
        if order.dry_run:
            foreseen = await run.forecast(keep=order.keep)
            return results.of_dry_run(await self._runs.read(run), foreseen)
        since = time.time()
        receipt = await self._runs.cancel(run, host.reason(order.note), keep=order.keep)
        if receipt.answer == "too-late":
            return results.of_cancel(await self._runs.read(run), too_late=True)
        result = results.of_cancel(await self._follow(host, run, since), too_late=False)
        if order.keep and receipt.answer != "accepted":
            return results.prefaced("An earlier cancel has decided what is kept.", result)
        return result

    async def _resume(self, host: Host, orders: Orders, order: Resume, params: Params) -> Result:
        """If the call is cancelled the new run keeps its work, as the old one did."""
        ours, is_ours = self._runs.new(orders.delegation), not order.dry_run
        if params.request_state is not None:
            ours = await self._asked_in(host, params, params.request_state)
            self._between_rounds.pop(ours.id, None)
        try:
            if params.request_state is not None:
                result = await self._take_forms(host, ours, params, None)
            else:
                resuming = orders.resume(ours.id, self._input(orders, order), dry_run=order.dry_run)
                if isinstance(run := await self._in_time(resuming), Forecast):
                    return results.of_dry_run(await orders.run.show(), run)
                if not (is_ours := run.id == ours.id):
                    before = "It had been resumed already, and this call changed nothing."
                    return results.prefaced(before, results.of(await self._runs.read(run)))
                result = await self._reply(host, params, await self._follow(host, run, 0), None)
        except asyncio.CancelledError:
            if is_ours:
                await self._withdraw(host, ours, keep=True)
            raise
        if host.is_on_stdio and isinstance(result, types.InputRequiredResult):
            self._between_rounds[ours.id] = ours, host.reason("the host left"), True
        return result

    def _input(self, orders: Orders, order: Resume) -> Any:
        tool = next(each for each in self._tools.values() if each.delegation is orders.delegation)
        return SAME_INPUT if order.arguments is None else tool.input_of(order.arguments)

    async def _in_time(self, order: Coroutine[Any, Any, T]) -> T:
        """Until it has been carried out, an Outcome would read as if nothing were owed."""
        tasks: list[asyncio.Task[Any]] = [*map(asyncio.create_task, (order, self.closing.wait()))]
        try:
            seconds = max(self._wait, _LEAST_WAIT)
            await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
            if not tasks[0].done():
                raise UsageError(
                    "This has not finished, and may be going on or waiting for a worker. Call it "
                    "again with the same arguments: nothing is done twice."
                )
            result: T = tasks[0].result()
            return result
        finally:
            for task in tasks:
                task.cancel()

    async def _answer(self, host: Host, run: Run, order: Answer) -> None:
        """A model makes this call, so an approval is left open, for the host's form to put."""
        outcome = await run.show()
        asked = [each for each in outcome.questions if order.to in (None, each.name)]
        if len(asked) != 1:
            # One that opens meanwhile was not checked. No question has this text, so this raises.
            await run.answer(order.value, to=order.to, by=host.by, question=_NO_QUESTION)
            return
        question, value = asked[0], order.value
        if is_for_a_person(question, outcome):
            is_no = str(value).strip().casefold() in (*REFUSALS, "false")
            # Anyone may refuse, as anyone may cancel.
            if (value := refusal_of(question) if is_no else None) is None:
                if host.can_answer:
                    return
                raise UsageError(results.how_to_approve(run.id, question))
        await run.answer(value, to=question.name, by=host.by, question=question.text)

    async def _asked_in(self, host: Host, params: Params, state: str) -> Run:
        """The run whose forms this call has answered."""
        with explained():
            found = await self._runs.find(host.caller, questions.run_of(state), self._delegations)
            if not hmac.compare_digest(ascii(state), ascii(questions.request_state(found, params))):
                raise UsageError("this requestState was not given for this call; send it unchanged")
        return self._runs.client.run(found.id)

    async def _take_forms(
        self, host: Host, run: Run, params: Params, tool: DelegationTool | None
    ) -> Result:
        """A stateless host answers a form by repeating its call."""
        since = time.time()
        if not await questions.take_all(self._runs, run, params.input_responses or {}, host):
            return results.of(await self._runs.read(run), tool)
        return await self._reply(host, params, await self._follow(host, run, since), tool)

    async def _follow(self, host: Host, run: Run, since: float) -> Outcome:
        if len(self._open) > self._most:
            return await self._runs.read(run)
        return await Follower(self._runs, run, host, since, self.closing).follow(self._wait)

    async def _reply(
        self, host: Host, params: Params, outcome: Outcome, tool: DelegationTool | None
    ) -> Result:
        if outcome.questions and host.is_stateless and host.can_answer:
            found = await self._runs.find(host.caller, outcome.id, self._delegations)
            return types.InputRequiredResult(
                input_requests=questions.requests(outcome),
                request_state=questions.request_state(found, params),
            )
        return results.of(outcome, tool)
