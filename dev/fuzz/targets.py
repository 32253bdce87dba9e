"""Each target gives its samples, and a function that feeds it one case and says if it was taken.

That function raises if the parser lets out an error that is not its own, or gives a value that
could not be stored.
"""

import asyncio
import json
import re
import tempfile
from contextlib import aclosing, asynccontextmanager, suppress
from pathlib import Path

import httpx
from starlette.responses import Response

import countermand
from countermand.agents.a2a.client import A2AClient
from countermand.agents.a2a.settings import A2ASettings
from countermand.agents.acp import output as acp_output
from countermand.agents.acp.questions import Permission
from countermand.agents.acp.wire import Wire
from countermand.agents.runtime.endings import ending
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.forms import Form
from countermand.agents.runtime.json_values import fields, string
from countermand.agents.runtime.output import Output
from countermand.agents.secrets.scrubber import Scrubber
from countermand.cli.run import _read_job
from countermand.gateway.app import Gateway, serving
from countermand.model.calls import Call, Report
from countermand.settings.config import load
from countermand.testing import local_temporal
from countermand.testing.loopback import Loopback
from tests.builtin.test_jobs import JOB
from tests.gateway import delegations
from tests.gateway.harness import envelope, message
from tests.support.samples import CONFIG, RESULTS, UPDATES, assert_storable

_LONGEST_MESSAGE = 3000


def _is_clear(error):
    text = str(error)
    assert 0 < len(text) < _LONGEST_MESSAGE, f"its message has {len(text)} characters"
    assert not re.search(r"Traceback|errors\.pydantic\.dev|MemoryError", text), text


def _plain(content):
    return content


def _as_event(content):
    return b": ping\n\nevent: message\ndata: " + content + b"\r\n\r\n"


def _as_line(content):
    return content + b"\n"


@asynccontextmanager
async def _agent_that_replies(feed_client):
    body = [b""]

    async def reply(scope, receive, send):
        await Response(body[0])(scope, receive, send)

    async def feed(content):
        body[0] = content
        try:
            await feed_client(server.url, len(content))
        except AgentError as error:
            _is_clear(error)
            assert_storable(Report(fault=str(error)))
            return False
        return True

    async with Loopback(reply) as server:
        yield feed


@asynccontextmanager
async def a2a_replies():
    dialects, clients = ["jsonrpc-1.0", "jsonrpc-0.3", "http+json", "agno"], {}

    async def send(url, choice):
        dialect, output = dialects[choice % len(dialects)], Output(limit=10**7)
        settings = A2ASettings(a2a=url, endpoint=f"{url}/a2a/agents/x", dialect=dialect)
        client = clients.setdefault(dialect, A2AClient(settings))
        async with aclosing(client.send(Call(key="k", agent="a", context_id="k"))) as updates:
            async for update in updates:
                chunks = [chunk for piece in update.pieces for chunk in output.streamed(piece)]
                assert_storable(Report(chunks=chunks, progress=update.note, usage=update.usage))
                assert_storable(ending(update, output))

    documents = [*RESULTS, *({"result": result} for result in RESULTS)]
    documents.append({"error": {"code": -32001, "message": "m", "details": [{"reason": "R"}]}})
    async with _agent_that_replies(send) as feed:
        yield [(d, frame) for d in documents for frame in (_plain, _as_event, _as_line)], feed
        await asyncio.gather(*(client.aclose() for client in clients.values()))


@asynccontextmanager
async def a2a_cards():
    async def discover(url, _):
        # With `endpoint`, no address in a card is ever called.
        async with aclosing(A2AClient(A2ASettings(a2a=url, endpoint=url))) as client:
            await client.dialect()

    interface = {"url": "/rpc", "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    cards = [
        {"supportedInterfaces": [interface], "capabilities": {"streaming": True}},
        {"url": "/", "preferredTransport": "HTTP+JSON", "protocolVersion": "0.3.0"}
        | {"additionalInterfaces": [{"url": "/v1", "transport": "JSONRPC"}]},
    ]
    async with _agent_that_replies(discover) as feed:
        yield [(card, _plain) for card in cards], feed


@asynccontextmanager
async def acp_lines():
    async def feed(content):
        reports, scrub = [], Scrubber(["a-long-secret"])
        output = acp_output.Output(reports.append, scrub)

        def take(taken):
            params = fields(taken.get("params"))
            output.take(params)
            form = Form(string(params.get("message")), fields(params.get("requestedSchema")))
            for asked in (Permission.read(params, {}), form):
                reports.append(Report(detail=asked.text, choices=asked.choices))

        wire = Wire(lambda _: None, take, scrub)
        for start in range(0, len(content), 4096):
            wire.feed(content[start : start + 4096])
        for report in (*reports, Report(fault=wire.broken or wire.stray)):
            assert_storable(report)
        return bool(reports)

    form = {"type": "object", "properties": {"n": {"type": "string", "enum": ["a"]}}}
    asks = [
        {"title": "t", "options": [{"optionId": "y", "kind": "allow_once"}]},
        {"message": "m", "requestedSchema": form},
    ]
    lines = [{"jsonrpc": "2.0", "method": "m", "params": each} for each in (*UPDATES, *asks)]
    frames = (_as_line, lambda line: b"\x1b[2K[log] " + line + b"\r\n")
    yield [(line, frame) for line in lines for frame in frames], feed


@asynccontextmanager
async def _file_for(read):
    async def feed(content):
        path.write_bytes(content)
        try:
            read(path)
        except countermand.UsageError as error:
            _is_clear(error)
            assert str(error).startswith(str(path)), f"it does not name the file: {error}"
            return False
        return True

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "file.yaml")
        yield feed


@asynccontextmanager
async def config():
    typed = (Path(__file__).parents[2] / "countermand.yaml").read_bytes()
    async with _file_for(load) as feed:
        yield [(CONFIG, _plain), typed, typed.decode().encode("utf-16")], feed


@asynccontextmanager
async def job():
    agents = load({"agents": {"agent": {"a2a": "http://127.0.0.1:1"}}})
    call = {"agent": "agent", "message": {"n": [1]}, "undo": "undo", "timeout": "5m"}
    async with _file_for(lambda path: _read_job(f"@{path}", agents)) as feed:
        yield [({"calls": [call], "mode": "quorum", "quorum": 1}, _plain), JOB.encode()], feed


def _to(path):
    return lambda body: path + b" " + body


@asynccontextmanager
async def gateway_bodies():
    async def feed(content):
        name, _, body = content.partition(b" ")
        # A send that blocks, or a stream, waits for a worker, and there is none.
        with suppress(TimeoutError):
            async with asyncio.timeout(0.5):
                reply = await http.post(paths.get(name, paths[b"rpc"]), content=body)
            assert reply.status_code < 500 and '"code":-32603' not in reply.text, reply.text[:300]
            if reply.is_error or (reply.text.startswith('{"jsonrpc"') and "error" in reply.json()):
                _is_clear(json.dumps(reply.json()["error"].get("message"), ensure_ascii=False))
                return False
        return True

    agent = "/a2a/agents/order"
    paths = {b"rpc": agent, b"rest": f"{agent}/message:send", b"bulk": "/runs:cancel"}
    ours = {
        "deadline": "2030-01-31T12:00:00Z",
        "labels": {"tenant": "acme"},
        "reason": {"code": "c"},
    }
    send = {
        "message": message({"item": "tea", "count": 2}, messageId="m", contextId="c"),
        "configuration": {"returnImmediately": True, "historyLength": 1},
        "metadata": {"countermand": ours},
    }
    old = {"messageId": "m", "role": "user", "parts": [{"kind": "text", "text": "{}"}]}
    calls = {
        "SendMessage": send,
        "message/send": {"message": old, "configuration": {"blocking": False}},
        "GetTask": {"id": "t", "historyLength": 1},
        "CancelTask": {"id": "t", "metadata": {"countermand": ours}},
        "ListTasks": {"contextId": "c", "pageSize": 1, "pageToken": "", "status": 2},
        "CreateTaskPushNotificationConfig": {"taskId": "t", "url": "http://127.0.0.1:1/"},
    }
    samples = [(envelope(*call), _to(b"rpc")) for call in calls.items()]
    samples += [(send, _to(b"rest")), ({"labels": {"a": "b"}, "dryRun": True}, _to(b"bulk"))]
    with tempfile.TemporaryDirectory() as store:
        async with local_temporal(ui_port=None) as temporal:
            settings = {"store": {"folder": store}}
            client = await countermand.connect(await temporal.connect(), config=settings)
            async with (
                serving(Gateway(client, delegations.ALL), "127.0.0.1", 0) as url,
                httpx.AsyncClient(base_url=url, trust_env=False) as http,
            ):
                yield samples, feed


TARGETS = {
    target.__name__.replace("_", "-"): target
    for target in (a2a_replies, a2a_cards, acp_lines, config, job, gateway_bodies)
}
