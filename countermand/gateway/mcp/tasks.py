"""MCP's tasks extension, which the SDK lacks. A task is a run, and has its id."""

from datetime import UTC, datetime
from typing import Any

from mcp import MCPError, Method, types
from mcp.server import Server

from countermand.client.history import executions
from countermand.client.run import Run
from countermand.gateway import verdicts
from countermand.gateway.mcp import questions, results
from countermand.gateway.mcp.host import TASKS, Context, Host, explained
from countermand.gateway.mcp.tools import DelegationTool, Json
from countermand.gateway.runs import Runs
from countermand.model.messages import CLIENT_REQUESTED
from countermand.model.outcome import Outcome
from countermand.settings.gateway import Scope

_POLL_MS = 1000


class Update(types.GetTaskRequestParams):
    input_responses: Json
    """Read only under the keys that were asked for, since the others are to be ignored."""


class Tasks:
    def __init__(self, runs: Runs, tools: dict[str, DelegationTool]) -> None:
        self._runs = runs
        self._tools = {tool.delegation.name: tool for tool in tools.values()}

    def add_to(self, server: Server[Any]) -> None:
        server.extensions[TASKS] = {}
        handlers: list[tuple[str, Any, Any]] = [
            ("tasks/get", types.GetTaskRequestParams, self._get),
            ("tasks/update", Update, self._update),
            ("tasks/cancel", types.GetTaskRequestParams, self._cancel),
        ]
        for name, params, handler in handlers:
            server.add_method(Method(name, params, types.Result, name_param="taskId"), handler)

    async def created(self, host: Host, run: Run) -> Json:
        return {"resultType": "task", "status": "working", **await self._basics(host, run)}

    async def _get(self, context: Context, params: types.GetTaskRequestParams) -> Json:
        host = Host(context)
        with explained():
            run = await self._find(host, params.task_id, "agents:read")
            outcome = await self._runs.read(run)
            task = await self._basics(host, run)
        status = _status(outcome)
        if status == "input_required" and not host.can_answer:
            status = "working"  # It may not be sent a form. The message has the question.
        message = "\n".join([verdicts.for_a_model(outcome), *(outcome.warnings or ())])
        task |= {"status": status, "statusMessage": message}
        if status == "completed":
            task["result"] = _wire(results.of(outcome, self._tools[outcome.delegation]))
        elif status == "input_required":
            asked = questions.requests(outcome)
            task["inputRequests"] = {key: _wire(request) for key, request in asked.items()}
        return task

    async def _update(self, context: Context, params: Update) -> Json:
        host = Host(context)
        with explained():
            run = await self._find(host, params.task_id, "agents:run")
            await questions.take_all(self._runs, run, params.input_responses, host)
        return {}

    async def _cancel(self, context: Context, params: types.GetTaskRequestParams) -> Json:
        host = Host(context)
        with explained():
            run = await self._find(host, params.task_id, "agents:run")
            await self._runs.cancel(run, host.reason())
        return {}

    async def _find(self, host: Host, id: str, scope: Scope) -> Run:
        if not host.is_stateless:
            raise MCPError(types.METHOD_NOT_FOUND, "tasks need MCP 2026-07-28; use the tool status")
        if not host.has_tasks:
            raise MCPError(
                types.MISSING_REQUIRED_CLIENT_CAPABILITY,
                f"declare the extension {TASKS}, or use the tool status",
                {"requiredCapabilities": {"extensions": {TASKS: {}}}},
            )
        host.caller.need(scope)
        await self._runs.find(host.caller, id, self._tools)
        return self._runs.client.run(id)

    async def _basics(self, host: Host, run: Run) -> Json:
        found = await self._runs.find(host.caller, run.id, self._tools)
        return {
            "taskId": run.id,
            "createdAt": (await executions.first_start(found)).isoformat(),
            "lastUpdatedAt": (found.close_time or datetime.now(UTC)).isoformat(),
            "ttlMs": None,
            "pollIntervalMs": _POLL_MS,
        }


def _status(outcome: Outcome) -> str:
    """`cancelled` carries no result, so it is only for a cancel that leaves nothing to say."""
    if not outcome.settled:
        return "input_required" if outcome.questions else "working"
    asked_for = outcome.reason is not None and outcome.reason.code == CLIENT_REQUESTED
    return (
        "cancelled" if outcome.state == "canceled" and asked_for and outcome.clean else "completed"
    )


def _wire(value: types.CallToolResult | types.InputRequest) -> Json:
    return value.model_dump(mode="json", by_alias=True, exclude_none=True)
