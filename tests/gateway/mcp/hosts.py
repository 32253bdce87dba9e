"""The official SDK's client as a host, on a gateway or on `countermand mcp`."""

import asyncio
import contextlib
import sys
from typing import Any, Literal

import httpx2
from mcp import Client, Method, StdioServerParameters, types
from mcp.client.extension import ClientExtension, ResultClaim
from mcp.client.streamable_http import streamable_http_client
from pydantic import ConfigDict

from countermand.gateway.app import Gateway, serving
from tests.gateway.mcp import delegations
from tests.support.fleet import ROOT, eventually

OLD, NEW = "legacy", "2026-07-28"
ACCEPT = {"Accept": "application/json, text/event-stream"}


def said(result):
    return result.content[0].text


def accept(value):
    return types.ElicitResult(action="accept", content={"answer": value})


class User:
    """Gives its responses in turn, and then leaves each form open."""

    def __init__(self, *responses):
        self.forms, self.withdrawn, self._responses = [], 0, list(responses)

    async def __call__(self, context, form):
        self.forms.append(form)
        if self._responses:
            return self._responses.pop(0)
        try:
            await asyncio.Future()
        finally:
            self.withdrawn += 1


class Progress:
    def __init__(self):
        self.numbers, self.messages = [], []

    async def __call__(self, number, total, message):
        self.numbers.append(number)
        self.messages.append(message)

    async def run_id(self):
        return (await eventually(lambda: self.messages))[0].removeprefix("run ")


class Task(types.Result):
    result_type: Literal["task"]
    task_id: str


class Reply(types.Result):
    model_config = ConfigDict(extra="allow")


class TaskParams(types.GetTaskRequestParams):
    input_responses: dict[str, Any] | None = None


class WithTasks(ClientExtension):
    """A call gives the task's id as its text, and leaves the polling to the test."""

    identifier = "io.modelcontextprotocol/tasks"

    def claims(self):
        async def resolve(task, context):
            return types.CallToolResult(content=[types.TextContent(type="text", text=task.task_id)])

        return [ResultClaim(result_type="task", model=Task, resolve=resolve)]


async def on_task(host, verb, id, **params):
    method = Method(f"tasks/{verb}", TaskParams, Reply, name_param="taskId")
    return (await host.request(method, TaskParams(task_id=id, **params))).model_extra


async def task_reads(host, id, status):
    async def check():
        task = await on_task(host, "get", id)
        return task["status"] == status and task

    return await eventually(check)


class Hosts:
    """Change `config` before the first host connects."""

    def __init__(self, fleet, stack):
        self.fleet, self.gateway, self.url = fleet, stack, None
        self.config = fleet.config["gateway"] = {"mcp_wait": "80s"}

    async def open(self, worker=True, client=None):
        if worker:
            await self.fleet.serve(delegations)
        gateway = Gateway(client or await self.fleet.client(), delegations.ALL)
        self.url = await self.gateway.enter_async_context(serving(gateway, "127.0.0.1", 0)) + "/mcp"

    @contextlib.asynccontextmanager
    async def over_http(self, era=NEW, user=None, token=None, **options):
        if self.url is None:
            await self.open()
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        async with httpx2.AsyncClient(
            headers=headers, timeout=120, trust_env=False, verify=False
        ) as http:
            transport = streamable_http_client(self.url, http_client=http)
            async with Client(transport, mode=era, elicitation_callback=user, **options) as host:
                yield host

    def with_tasks(self, **options):
        return self.over_http(extensions=[WithTasks()], validate_tool_results=False, **options)

    def over_stdio(self, era, user, *arguments):
        command = StdioServerParameters(
            command=sys.executable,
            args=["-m", "countermand", "mcp", delegations.__name__, *arguments],
            env=self.fleet.environment,
            cwd=ROOT,
        )
        return Client(command, mode=era, elicitation_callback=user)

    async def run(self, id):
        return (await self.fleet.client()).run(id)


async def open_session(http, url, **headers):
    """The handshake of the old era, as curl would do it. Gives the headers for the session."""
    hello = {
        "protocolVersion": "2025-11-25",
        "capabilities": {},
        "clientInfo": {"name": "curl", "version": "1"},
    }
    body = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    reply = await http.post(url, json=body, headers=ACCEPT | headers)
    return ACCEPT | headers | {"Mcp-Session-Id": reply.headers["mcp-session-id"]}
