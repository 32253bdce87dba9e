"""Cards, replies and listings that no well-behaved agent gives."""

import gzip
from decimal import Decimal

import pytest
from starlette.responses import HTMLResponse, JSONResponse, Response

from countermand.agents.a2a import metadata
from countermand.agents.runtime.output import reconcile
from countermand.model.values import Part, Spend, as_parts
from tests.agents.a2a.driver import Worker, new_call
from tests.agents.a2a.stubs import card, greeting, result, stub

NOT_FOUND = {"error": {"code": -32001}}


def task(state, id="t1", **more):
    return {"id": id, "contextId": "c", "status": {"state": f"TASK_STATE_{state}"}, **more}


def methods(**answers):
    return lambda request: answers[request.sent["method"]]


def interface(url, binding, version):
    return {"url": url, "protocolBinding": binding, "protocolVersion": version}


SEVERAL = {
    "supportedInterfaces": [
        interface("/first", "JSONRPC", "0.3"),
        interface("/second", "JSONRPC", "1.0"),
    ]
}


@pytest.mark.parametrize(
    ("offered", "settings", "path", "method"),
    [
        (card("/new", url="/old", protocolVersion="0.3.0"), {}, "/new", "SendMessage"),
        ({"url": "/old", "capabilities": {}}, {}, "/old", "message/send"),
        (card("http://0.0.0.0:1/rpc"), {}, "/rpc", "SendMessage"),
        (card("/theirs"), {"dialect": "jsonrpc-0.3"}, "/theirs", "message/send"),
        (
            {
                "supportedInterfaces": [
                    interface("/g", "GRPC", "1.0"),
                    interface("/", "JSONRPC", "0.3"),
                ]
            },
            {},
            "/",
            "message/send",
        ),
        (SEVERAL, {}, "/first", "message/send"),
        (SEVERAL, {"dialect": "jsonrpc-1.0"}, "/second", "SendMessage"),
        (Response(status_code=404), {"dialect": "jsonrpc-0.3"}, "/", "message/stream"),
    ],
)
async def test_the_card_and_the_config_choose_the_dialect(offered, settings, path, method):
    async with stub(get=lambda _: offered) as server, Worker(server.url, **settings) as worker:
        assert (await worker.start()).text == "hello"
    assert (server.requests[-1].url.path, server.requests[-1].sent["method"]) == (path, method)


@pytest.mark.parametrize(
    ("offered", "words"),
    [
        (Response(status_code=404), "no agent card at"),
        (HTMLResponse("<html>Sign in</html>"), "its card: the body is HTML"),
        ({"supportedInterfaces": [interface("/", "GRPC", "1.0")]}, "offers neither"),
        (card("file:///agent"), "not HTTP"),
        ([], "not a JSON object"),
    ],
)
async def test_an_unusable_card_is_unsent_with_the_cause(offered, words):
    async with stub(get=lambda _: offered) as server, Worker(server.url) as worker:
        heard = await worker.start()
    assert (heard.last.state, heard.last.retry_in) == ("unsent", None)
    assert words in heard.last.detail


@pytest.mark.parametrize(("path", "state"), [("/mine", "completed"), ("/mistyped", "unsent")])
async def test_the_hosts_card_serves_only_the_agent_that_it_names(path, state):
    def get(request):
        at_root = request.url.path == "/.well-known/agent-card.json"
        return card("/mine") if at_root else Response(status_code=404)

    async with stub(get=get) as server, Worker(server.url + path) as worker:
        assert (await worker.start()).last.state == state


@pytest.mark.parametrize("status", [408, 500, 502, 503, 504])
async def test_a_status_that_may_follow_an_accepted_send_is_never_unsent(status):
    async with (
        stub(lambda _: JSONResponse({}, status)) as server,
        Worker(server.url, look_up_for=0) as worker,
    ):
        heard = await worker.start()
    assert heard.last.fault.startswith("send lost")
    assert [r.sent["method"] for r in server.requests if r.sent].count("SendMessage") == 1


@pytest.mark.parametrize(
    "reply",
    [
        result(None),
        result({"task": {"status": {"state": "TASK_STATE_COMPLETED"}}}),
        result({"task": task("COMPLETED", artifacts=[{"parts": "text"}])}),
        result({"task": task("COMPLETED", artifacts=[{"parts": [{"text": 7}]}])}),
        Response("[" * 100_000, media_type="application/json"),
        Response(gzip.compress(b"0" * 10**6), headers={"content-encoding": "gzip"}),
    ],
)
async def test_a_malformed_reply_is_a_fault(reply):
    async with stub(lambda _: reply) as server, Worker(server.url) as worker:
        assert (await worker.start()).last.fault.startswith("broken reply")


async def test_a_message_that_names_a_task_which_was_never_stored_completes():
    said = greeting()
    said["result"]["message"]["taskId"] = "t1"
    async with stub(methods(SendMessage=said, GetTask=NOT_FOUND)) as server:  # noqa: SIM117
        async with Worker(server.url) as worker:
            heard = await worker.start()
    assert (heard.last.state, heard.text) == ("completed", "hello")


async def test_a_task_with_no_artifact_gives_its_last_message():
    done = task("COMPLETED", history=[greeting()["result"]["message"]])
    post = methods(SendMessage=result({"task": done}), GetTask=result(done))
    async with stub(post) as server, Worker(server.url) as worker:
        assert (await worker.start()).text == "hello"


async def test_the_read_back_of_another_task_confirms_nothing():
    other = result(task("CANCELED", id="t2"))
    async with (
        stub(methods(CancelTask=other, GetTask=other)) as server,
        Worker(server.url) as worker,
    ):
        stopping = worker.stop(new_call(task_id="t1"))
        await stopping.until(lambda h: "not the task" in (h.latest("obstacle") or ""))
    assert stopping.latest("state") is None


async def test_a_send_and_a_cancel_carry_the_trace_context():
    trace = {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    post = methods(
        SendMessage=greeting(trace["traceparent"]),
        CancelTask=result(task("CANCELED")),
        GetTask=result(task("WORKING")),
    )
    async with stub(post) as server, Worker(server.url) as worker:
        assert (await worker.start(trace=trace)).text == trace["traceparent"]
        stopping = worker.stop(new_call(task_id="t1", trace=trace))
        await stopping.until(lambda h: "acknowledged" in (h.latest("obstacle") or ""))
    traced = {r.sent["method"] for r in server.requests if "traceparent" in r.headers}
    assert traced == {"SendMessage", "CancelTask"}


async def test_a_listing_that_ignores_its_filter_gets_no_stranger_cancelled():
    listed = result({"tasks": [task("WORKING", id="someone-elses")]})
    async with stub(methods(ListTasks=listed)) as server, Worker(server.url) as worker:
        stopping = worker.stop(new_call())
        await stopping.until(lambda h: "lists none" in (h.latest("obstacle") or ""))
    assert {r.sent["method"] for r in server.requests if r.sent} == {"ListTasks"}


async def test_a_question_that_is_still_stored_after_its_answer_is_not_asked_again():
    states = iter(["INPUT_REQUIRED"] * 3 + ["COMPLETED"])

    def post(request):
        if request.sent["method"] == "SendMessage":
            return result({"task": task("INPUT_REQUIRED")})
        return result(task(next(states)))

    async with stub(post) as server, Worker(server.url) as worker:
        heard = await worker.answer(new_call("yes", task_id="t1"))
    assert heard.last.state == "completed"


async def test_an_answer_to_a_withdrawn_question_is_not_given_to_the_next():
    asking = result(task("INPUT_REQUIRED"))
    async with stub(methods(GetTask=asking)) as server, Worker(server.url) as worker:
        call = new_call(task_id="t1", question="an earlier one")
        heard = await worker.answer(call.model_copy(update={"parts": as_parts("yes")}))
    assert heard.last.state == "input-required"
    assert {r.sent["method"] for r in server.requests if r.sent} == {"GetTask"}


@pytest.mark.parametrize(
    ("streamed", "stored", "witnessed", "kept"),
    [
        ("a b", "a b c", True, "a b c"),
        ("a b c", "a b", True, "a b c"),
        ("a b c", "a c", True, "a b c"),
        ("a b", "a b b", True, "a b"),
        ("a b", "a b b", False, "a b b"),
        ("a a", "a a a", True, "a a a"),
        ("a b c", "a b b c c", True, "a b c"),
        ("a b c", "a b c b c", True, "a b c"),
        ("a b c", "a b b c c d d", False, "a b c d"),
        ("a a b b", "a b", True, "a b"),
        ("a b", "abc", True, "abc"),
        ("a b", "x y", True, "x y"),
    ],
)
def test_a_stream_and_a_read_back_are_reconciled(streamed, stored, witnessed, kept):
    def parts(words):
        return [Part(text=word) for word in words.split()]

    assert reconcile(parts(streamed), parts(stored), witnessed) == parts(kept)


@pytest.mark.parametrize(
    ("said", "usage"),
    [
        ({"countermand": {"usage": {"usd": "0.12", "tokens": 340.0}}}, ("0.12", 340)),
        ({"usage": {"cost_usd": 0.1, "total_tokens": 7}}, ("0.1", 7)),
        ({"usage": {"cost_usd": float("nan"), "total_tokens": 7}}, (None, 7)),
        ({"usage": {"cost_usd": "1e-999999999", "total_tokens": -1}}, ("0", None)),
        ({"usage": {"cost_usd": "\ud800", "total_tokens": True}}, None),
        ({"countermand": "text", "usage": []}, None),
    ],
)
def test_usage_is_read_where_it_makes_sense(said, usage):
    expected = usage and Spend(usd=usage[0] and Decimal(usage[0]), tokens=usage[1])
    assert metadata.usage(said) == expected


async def test_a_balancers_cookie_goes_back_with_later_requests():
    def sticky(request):
        return JSONResponse(card("/"), headers={"Set-Cookie": "server=b; Path=/"})

    async with stub(get=sticky) as server, Worker(server.url) as worker:
        await worker.start()
    assert [request.cookies for request in server.requests] == [{}, {"server": "b"}]
