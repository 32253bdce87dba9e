"""What the specification asks of a client, judged by the messages that a server gets."""

import asyncio
import contextlib
import json
import shlex
import uuid

import pytest
from starlette.responses import Response, StreamingResponse

from countermand.adapters import NoEvidence, NotStarted
from countermand.agents.mcp.adapter import MCPAdapter, SessionRequest
from countermand.agents.mcp.probe import survey
from countermand.agents.mcp.settings import MCPSettings
from countermand.model.values import Part, Session
from countermand.testing.loopback import Loopback
from tests.agents.mcp.scripted import DONE, Scripted, error, listed
from tests.agents.mcp.servers import NEW, OLD, SHOP, tool
from tests.support.fleet import eventually

pytestmark = pytest.mark.heavy

AS_TASK = [listed(execution={"taskSupport": "required"})]
WORKING = {"taskId": "t", "status": "working", "pollInterval": 10}


@pytest.fixture
async def connect():
    async with contextlib.AsyncExitStack() as stack:

        async def connect(era, **settings):
            server = Scripted(era)
            site = await stack.enter_async_context(Loopback(server))
            client = MCPAdapter(MCPSettings(mcp=site.url, **settings))
            stack.push_async_callback(client.aclose)
            client.open_session(Session(id="run"))
            return server, client

        yield connect


async def start(client, name="work", session="run", **arguments):
    parts = [Part(data=tool(name, **arguments))]
    return await client.start(SessionRequest(uuid.uuid4().hex, parts, "run", session))


async def until(client, id, holds):
    async with asyncio.timeout(30):
        async for task in client.stream(id):
            if holds(task):
                return task
    return await client.read(id)


async def end_of(client, id):
    return await until(client, id, lambda task: task.state not in ("working", "input-required"))


async def called(client, *what, **more):
    return await end_of(client, await start(client, *what, **more))


def asking(server, request, **more):
    """The tool asks this, in the way of the new era, and is done once it has an answer."""
    asks = {"resultType": "input_required", "inputRequests": {"q": request}, **more}
    server.replies["tools/call"] = lambda params: DONE if "inputResponses" in params else asks


def form(**properties):
    schema = {"type": "object", "properties": properties}
    return {"method": "elicitation/create", "params": {"message": "?", "requestedSchema": schema}}


async def answered(client, id, answer):
    await client.answer(id, SessionRequest("answer", [Part(text=answer)], "run"))


@pytest.mark.parametrize("cursors", [[""], list(map(str, range(101)))], ids=["empty", "many"])
async def test_tools_are_listed_until_there_is_no_cursor(connect, cursors):
    server, client = await connect(NEW)
    after = dict(zip([None, *cursors], cursors, strict=False))
    server.replies["tools/list"] = lambda params: (
        server.page([], nextCursor=after[params.get("cursor")])
        if params.get("cursor") in after
        else server.page([listed()])
    )
    assert (await called(client)).text == "done"


@pytest.mark.parametrize("is_refused", [False, True])
async def test_a_server_that_ends_its_list_with_an_empty_cursor_still_works(connect, is_refused):
    server, client = await connect(OLD)
    page = server.page([listed()], nextCursor="")
    server.replies["tools/list"] = lambda p: error(-32602) if is_refused and "cursor" in p else page
    assert (await called(client)).text == "done"


async def test_a_list_is_begun_again_if_its_cursor_has_expired(connect):
    server, client = await connect(NEW)
    pages = [server.page([], nextCursor="old"), error(-32602), server.page([listed()])]
    server.replies["tools/list"] = lambda _: pages.pop(0)
    assert (await called(client)).text == "done"


@pytest.mark.parametrize("era", [OLD, NEW])
async def test_a_session_lists_its_tools_again_once_they_are_stale(connect, era):
    server, client = await connect(era)

    async def changing(_):
        server.tools = []
        if era == OLD:
            yield {"method": "notifications/tools/list_changed"}
        yield DONE

    server.replies["tools/call"] = changing
    await called(client)
    with pytest.raises(NotStarted, match="no tool 'work'"):
        await start(client)


async def test_a_header_mismatch_is_tried_again_with_the_new_schema(connect):
    server, client = await connect(NEW)
    mirrored = {"type": "object", "properties": {"in": {"type": "string", "x-mcp-header": "In"}}}

    def reply(_):
        server.tools = [listed(inputSchema=mirrored)]
        return DONE if "mcp-param-in" in server.heard[-1]["headers"] else error(-32020)

    server.replies["tools/call"] = reply
    assert (await called(client, **{"in": "eu"})).text == "done"


async def test_a_tool_with_an_invalid_header_is_left_out_with_a_warning(connect, caplog):
    server, client = await connect(NEW)
    bad = {"type": "object", "properties": {"n": {"type": "number", "x-mcp-header": "N"}}}
    server.tools.append(listed("bad", inputSchema=bad))
    assert [each["name"] for each in (await survey("a", client.settings)).tools] == ["work"]
    assert "'bad'" in caplog.text and "x-mcp-header" in caplog.text


@pytest.mark.parametrize("state", ["holds a-key-of-some-length and \0", None])
async def test_request_state_goes_back_exactly(connect, monkeypatch, state):
    monkeypatch.setenv("SHOP_KEY", "a-key-of-some-length")
    server, client = await connect(NEW, token_env="SHOP_KEY")
    asking(server, form(), requestState=state)
    await answered(client, id := await start(client), "accept")
    await end_of(client, id)
    assert server.got("tools/call")[1]["params"].get("requestState", "none") == (state or "none")


async def test_a_url_is_not_put_to_a_person_as_a_form(connect):
    server, client = await connect(NEW)
    params = {"mode": "url", "message": "Sign in", "url": "http://127.0.0.1/login"}
    asking(server, {"method": "elicitation/create", "params": params})
    task = await until(client, await start(client), lambda task: task.state != "working")
    assert task.state == "failed" and "URL elicitation" in task.detail


COLOURS = {"type": "array", "maxItems": 1, "items": {"anyOf": [{"const": "red"}, {"const": "tan"}]}}


@pytest.mark.parametrize(
    ("rule", "wrong", "right"),
    [
        ({"type": "integer", "minimum": 18}, "17", 18),
        ({"type": "number", "maximum": 1}, "1.5", 1),
        ({"type": "string", "minLength": 3}, "ab", "abc"),
        (COLOURS, '["blue"]', ["red"]),
        (COLOURS, '["red", "tan"]', ["tan"]),
    ],
)
async def test_an_answer_must_fit_its_form(connect, rule, wrong, right):
    server, client = await connect(NEW)
    asking(server, form(it=rule))
    await answered(client, id := await start(client), wrong)
    asked = await until(client, id, lambda task: "does not fit" in (task.detail or ""))
    assert asked.state == "input-required" and (rule is not COLOURS or '"tan"' in asked.detail)
    await answered(client, id, right if isinstance(right, str) else json.dumps(right))
    await end_of(client, id)
    assert server.got("tools/call")[1]["params"]["inputResponses"]["q"]["content"] == {"it": right}


async def test_a_field_that_is_left_out_has_its_default(connect):
    server, client = await connect(NEW)
    request = form(a={"type": "string"}, b={"type": "integer", "default": 2})
    request["params"]["requestedSchema"]["required"] = ["a", "b"]
    asking(server, request)
    await answered(client, id := await start(client), '{"a": "x"}')
    await until(client, id, lambda task: "does not fit" in (task.detail or ""))
    [_, again] = server.got("tools/call")
    assert again["params"]["inputResponses"]["q"]["content"] == {"a": "x", "b": 2}


@pytest.mark.parametrize(
    ("method", "params", "code"),
    [
        ("ping", {}, None),
        ("roots/list", {}, -32601),
        ("sampling/createMessage", {"messages": [], "maxTokens": 1}, -32601),
        (
            "elicitation/create",
            {"mode": "url", "message": "", "url": "a:b", "elicitationId": "e"},
            -32602,
        ),
    ],
)
async def test_a_servers_request_gets_the_standard_answer(connect, method, params, code):
    server, client = await connect(OLD)

    async def reply(_):
        yield {"id": "theirs", "method": method, "params": params}
        await server.answer_to("theirs")
        yield DONE

    server.replies["tools/call"] = reply
    await called(client)
    assert (await server.answer_to("theirs")).get("error", {}).get("code") == code


async def test_a_question_moves_on_when_the_call_that_showed_it_is_stopped(connect):
    server, client = await connect(OLD, cancel_timeout=0)
    has_both, is_over = asyncio.Event(), asyncio.Event()

    async def unprompted():
        await has_both.wait()
        yield f"data: {json.dumps({'jsonrpc': '2.0', 'id': 'q', **form()})}\n\n"
        await is_over.wait()

    async def reply(_):
        await is_over.wait()
        return DONE

    server.replies["GET"] = StreamingResponse(unprompted(), media_type="text/event-stream")
    server.replies["tools/call"] = reply
    first, second = await start(client), await start(client)
    has_both.set()
    await until(client, second, lambda task: task.state == "input-required")
    await client.cancel(second)
    await asyncio.wait_for(answered(client, first, "accept"), 30)
    assert (await server.answer_to("q"))["result"]["action"] == "accept"
    is_over.set()


async def test_progress_goes_on_after_a_call_has_become_a_task(connect):
    server, client = await connect(OLD)

    async def status(_):
        token = server.got("tools/call")[0]["params"]["_meta"]["progressToken"]
        params = {"progressToken": token, "progress": 1, "total": 2}
        yield {"method": "notifications/progress", "params": params}
        yield WORKING

    server.tools = AS_TASK
    server.replies |= {"tools/call": {"task": WORKING}, "tasks/get": status}
    server.replies["tasks/cancel"] = lambda _: server.replies.pop("tasks/get") and {}
    assert (await until(client, await start(client), lambda task: task.detail)).detail == "1 of 2"


async def test_a_task_that_is_slow_to_be_named_is_cancelled_only_as_a_task(connect):
    server, client = await connect(OLD, cancel_timeout=0)
    may_name = asyncio.Event()

    async def reply(_):
        await may_name.wait()
        return {"task": WORKING}

    server.tools = AS_TASK
    cancelled = WORKING | {"status": "cancelled"}
    server.replies |= {"tools/call": reply, "tasks/cancel": cancelled, "tasks/get": cancelled}
    await client.cancel(id := await start(client))
    with pytest.raises(NoEvidence):
        await end_of(client, id)
    may_name.set()
    await eventually(lambda: server.got("tasks/cancel"))
    assert not server.got("notifications/cancelled")


async def test_a_call_that_has_been_answered_is_not_cancelled(connect):
    server, client = await connect(OLD)
    server.replies["tools/call"] = {"resultType": "later"}
    with pytest.raises(NoEvidence):
        await called(client)
    server.replies["tools/call"] = DONE
    await called(client)  # The SDK posts a notification before any later request.
    assert not server.got("notifications/cancelled")


async def test_a_broken_stream_is_resumed_in_the_old_era(connect):
    server, client = await connect(OLD)

    def events(text):
        return Response(text, media_type="text/event-stream")

    def rest(_):
        if server.heard[-1]["headers"].get("last-event-id") != "7":
            return Response(status_code=405)
        id = server.got("tools/call")[0]["id"]
        return events(f"data: {json.dumps({'jsonrpc': '2.0', 'id': id, 'result': DONE})}\n\n")

    server.replies |= {"tools/call": events("id: 7\nretry: 10\ndata:\n\n"), "GET": rest}
    assert (await called(client)).text == "done" and len(server.got("tools/call")) == 1


@pytest.mark.parametrize("read_only", [["work"], []])
async def test_a_broken_stream_is_sent_again_only_if_that_can_do_no_harm(connect, read_only):
    server, client = await connect(NEW, read_only=read_only)
    replies = [Response(": nothing\n\n", media_type="text/event-stream"), DONE]
    server.replies["tools/call"] = lambda _: replies.pop(0)
    with contextlib.suppress(NoEvidence):
        await called(client)
    assert len(server.got("tools/call")) == 1 + len(read_only)


async def test_a_session_that_waits_is_pinged(connect):
    server, client = await connect(OLD, ping_every=0.01)
    await called(client)
    await eventually(lambda: len(server.got("ping")) > 1)


async def test_a_server_that_never_answers_a_delete_does_not_hold_up_the_worker(connect):
    server, client = await connect(OLD, cancel_timeout=0)
    server.replies["DELETE"] = lambda _: asyncio.Future()
    await called(client)
    closing = asyncio.create_task(client.aclose())
    assert (await asyncio.wait([closing], timeout=30))[0] and server.got("DELETE")


async def test_a_call_is_not_made_outside_a_session_that_has_just_ended(connect):
    server, client = await connect(OLD)
    await called(client)
    await client.end_session("run")
    with pytest.raises(NotStarted, match="session with the server is gone"):
        await start(client)
    assert len(server.got("tools/call")) == 1


async def test_the_era_is_remembered_until_it_fails(connect):
    server, client = await connect(OLD)
    for _ in range(2):
        await called(client, session=None)
    assert (len(server.got("server/discover")), len(server.got("initialize"))) == (1, 2)
    server.era, server.replies = NEW, Scripted(NEW).replies
    assert (await called(client, session=None)).text == "done"


@pytest.mark.parametrize(
    ("reply", "why"),
    [
        (error(-32022, supported=["2099-01-01"], requested=NEW), "2099-01-01"),
        (Response(status_code=429), "429"),
    ],
    ids=["too new", "busy"],
)
async def test_only_an_old_server_is_taken_for_one(connect, reply, why):
    server, client = await connect(OLD)
    server.replies["server/discover"] = reply
    with pytest.raises(NotStarted, match=why):
        await start(client)
    assert not server.got("initialize")


async def test_a_process_that_outstays_its_input_gets_sigterm_first(tmp_path):
    log, told = tmp_path / "log", tmp_path / "told"
    script = f"trap ': > {told}; exit' TERM; {shlex.join([*SHOP, str(log)])}; sleep 600 & wait"
    await survey("a", MCPSettings(mcp=["sh", "-c", script]))
    assert told.exists()


@pytest.mark.parametrize("arrives", [False, True])
async def test_a_call_that_got_no_connection_was_not_made_and_one_cut_off_may_have_been(arrives):
    async def resumable(_):
        async def events():
            yield "id: 1\nretry: 10\ndata:\n\n"
            has_replied.set()
            await asyncio.Future()

        return StreamingResponse(events(), media_type="text/event-stream")

    server, has_replied = Scripted(OLD), asyncio.Event()
    async with contextlib.AsyncExitStack() as stack:
        site = await stack.enter_async_context(Loopback(server))
        stack.push_async_callback((client := MCPAdapter(MCPSettings(mcp=site.url))).aclose)
        client.open_session(Session(id="run"))
        await end_of(client, await start(client))
        if arrives:
            server.replies["tools/call"] = resumable
            id = await start(client)
            await has_replied.wait()
            await site.__aexit__()
            with pytest.raises(NoEvidence):
                await end_of(client, id)
            return
        await site.__aexit__()
        await asyncio.sleep(0.05)  # For the client to see that its idle connection has closed.
        with contextlib.suppress(NotStarted):  # If the refusal comes at once.
            id = await start(client)
            assert (await end_of(client, id)).state == "failed"
            assert client.made(id, None).is_unchanged
