"""Gateways on loopback, and a caller that speaks to them as curl would."""

import asyncio
import contextlib
import json
import uuid

import httpx
from httpx_sse import aconnect_sse
from starlette.requests import Request
from starlette.responses import Response

from countermand.gateway.app import Gateway, serving
from countermand.testing.loopback import Loopback
from tests.gateway import delegations
from tests.support.fleet import eventually

MODULE = delegations.__name__


class RpcError(Exception):
    def __init__(self, status, error):
        super().__init__(error["message"])
        self.status, self.code = status, error["code"]


def message(value, **fields):
    part = {"text": value} if isinstance(value, str) else {"data": value}
    return {"messageId": uuid.uuid4().hex, "role": "ROLE_USER", "parts": [part], **fields}


def envelope(method, params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def state(task):
    return task["status"]["state"].removeprefix("TASK_STATE_").lower()


def ours(task):
    return task["metadata"]["countermand"]


def said(task):
    return task["status"]["message"]["parts"][0]["text"]


def result(task):
    [part] = next(each for each in task["artifacts"] if each["artifactId"] == "result")["parts"]
    return part.get("text", part.get("data"))


class Caller:
    def __init__(self, http, url, headers):
        self.http, self.url, self.headers = http, url, headers

    async def post(self, path="", **options):
        headers = self.headers | options.pop("headers", {})
        return await self.http.post(self.url + path, headers=headers, **options)

    async def rpc(self, method, path="", **params):
        response = await self.post(path, json=envelope(method, params))
        if "error" in (body := response.json()):
            raise RpcError(response.status_code, body["error"])
        return body["result"]

    async def refused(self, method, **params):
        try:
            reply = await self.rpc(method, **params)
        except RpcError as error:
            return error
        raise AssertionError(f"{method} gave {reply}")

    async def send(self, value, wait=True, metadata=None, hook=None, **fields):
        configuration = {"returnImmediately": not wait, "taskPushNotificationConfig": hook}
        sent = {"message": message(value, **fields), "configuration": configuration}
        return (await self.rpc("SendMessage", **sent, metadata=metadata))["task"]

    async def cancel(self, id, **fields):
        return await self.rpc("CancelTask", id=id, metadata={"countermand": fields})

    async def reads(self, id, wanted):
        async def check():
            task = await self.rpc("GetTask", id=id)
            return state(task) == wanted and task

        return await eventually(check)

    async def lists(self, count, **filters):
        """Temporal's index follows a moment behind."""

        async def check():
            await asyncio.sleep(0.1)  # A list is dear, so it is polled for gently.
            page = await self.rpc("ListTasks", **filters)
            return page["totalSize"] == len(page["tasks"]) == count and page

        return (await eventually(check))["tasks"]

    @contextlib.asynccontextmanager
    async def stream(self, method, path="", **params):
        body, headers = envelope(method, params), dict(self.headers)
        async with aconnect_sse(
            self.http, "POST", self.url + path, json=body, headers=headers
        ) as source:
            yield (json.loads(event.data)["result"] async for event in source.aiter_sse())


class Site:
    """The gateways of one fleet. Change `config` before opening the first."""

    def __init__(self, fleet, http, stack):
        self.fleet, self.http, self.stack = fleet, http, stack
        self.config = fleet.config["gateway"] = {}
        self.url = None

    async def open(self, worker=True):
        if worker:
            await self.fleet.serve(delegations)
        gateway = Gateway(await self.fleet.client(), delegations.ALL)
        self.url = await self.stack.enter_async_context(serving(gateway, "127.0.0.1", 0))
        return self.url

    async def spawn(self, *arguments, **options):
        """A gateway in a process of its own."""
        process = await self.fleet.process("gateway", "--json", "--port", 0, *arguments, **options)
        self.url = json.loads(await process.stdout.readline())["url"]
        return process

    def caller(self, name, token=None, url=None, **headers):
        headers |= {"Authorization": f"Bearer {token}"} if token else {}
        return Caller(self.http, f"{url or self.url}/a2a/agents/{name}", headers)

    async def agent(self, name):
        if self.url is None:
            await self.open()
        return self.caller(name)


class Receiver:
    """A webhook. `posts` has each request that it took, and `turned_away` counts the others."""

    def __init__(self):
        self.posts, self.turned_away, self.status = [], 0, 200
        self.server = Loopback(self._serve)

    async def post(self, number):
        await eventually(lambda: len(self.posts) >= number)
        return self.posts[number - 1]

    async def _serve(self, scope, receive, send):
        request = Request(scope, receive)
        body = await request.json()
        if self.status == 200:
            self.posts.append((request.url.path, request.headers, body))
        else:
            self.turned_away += 1
        await Response(status_code=self.status, headers={"Location": "/else"})(scope, receive, send)


def client():
    return httpx.AsyncClient(timeout=120, trust_env=False, verify=False)
