"""Agents as they are deployed: where they put the answer, and the hosts in front of them."""

import asyncio
import uuid

import httpx
import pytest
from botocore.auth import SigV4Auth
from botocore.awsrequest import AWSRequest
from botocore.credentials import Credentials
from starlette.responses import Response, StreamingResponse

from countermand import Part, Saga, delegation
from countermand.agents.a2a import card as cards
from countermand.agents.a2a.probe import probe
from countermand.agents.runtime import following
from countermand.agents.runtime.answer import in_messages
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.output import Output
from countermand.agents.runtime.remote import Piece, Remote, Update
from countermand.testing import Behaviour, Deployment
from tests.agents.a2a.driver import Worker, pair
from tests.agents.a2a.stubs import card, greeting, stub
from tests.support.fleet import eventually, shown, stops

pytestmark = pytest.mark.heavy

PIECES = ["The ", "answer ", "is 42"]
OUTPUTS = ["artifact", "status", "history", "messages"]


@delegation
async def asking(saga: Saga) -> str:
    return (await saga.delegate("agent", "go")).text


@pytest.mark.parametrize("output", OUTPUTS)
@pytest.mark.parametrize("restart", [False, True])
async def test_the_reply_is_the_same_wherever_the_answer_is(fleet, agent, output, restart):
    agent.behaviour = Behaviour(chunks=PIECES, output=output, reasoning="Hmm.", then="wait")
    async with fleet.serving(asking):
        run = await fleet.start(asking)
        await shown(run, lambda outcome: any("42" in each.text for each in outcome.artifacts))
        if not restart:
            agent.release()
            await run.outcome()
    agent.release()
    await fleet.serve(asking)
    outcome = await run.outcome()
    assert (outcome.result, outcome.clean) == ("The answer is 42", True)
    assert sorted(each.text for each in outcome.artifacts) == ["Hmm.", "The answer is 42"]


@pytest.mark.parametrize("output", OUTPUTS)
async def test_what_was_streamed_is_kept_on_a_cancel(fleet, agent, output):
    agent.behaviour = Behaviour(chunks=PIECES, output=output, then="wait", read="dropped")
    run = await fleet.start(asking)
    await agent.wait_for("chunk", 3)
    await run.cancel()
    outcome = await run.outcome()
    assert [(each.text, each.complete) for each in outcome.artifacts] == [("".join(PIECES), False)]


@pytest.mark.parametrize("pace", [0, 0.05])
async def test_a_reply_of_several_messages_and_no_task_is_all_of_them(pace):
    plan = Behaviour(chunks=PIECES, output="messages", then="message", pace=pace)
    async with pair(plan) as (_, worker):
        heard = await worker.start()
    assert (heard.last.state, heard.last.chunks[-1].parts) == (
        "completed",
        [Part(text="The answer is 42")],
    )


async def test_a_reply_of_messages_that_breaks_off_is_no_success():
    async def broken():
        yield f"data: {httpx.Response(200, json=greeting('The ')).text}\n\n"
        await asyncio.sleep(0.05)
        server.drop(server.requests[-1].scope)
        await asyncio.Event().wait()

    def post(request):
        is_send = request.sent["method"] == "SendStreamingMessage"
        return StreamingResponse(broken()) if is_send else {"error": {"code": -32004}}

    streaming = card("/", capabilities={"streaming": True})
    async with stub(post, lambda _: streaming) as server, Worker(server.url) as worker:
        assert "broke off" in (await worker.start()).last.fault


@pytest.mark.parametrize(
    ("status", "history", "answer"),
    [
        ("It is 42.", ["Looking it up..."], "It is 42."),
        ("Task completed successfully", ["Let me check.", {"tool": 1}, "It is 42."], "It is 42."),
        ("Done.", ["Looking it up...", "It is 42."], "It is 42."),
        ("Done.", [], "Done."),
        (None, ["答", "案", "是"], "答案是"),
        (None, ["The", "The answer", "The answer is 42"], "The answer is 42"),
    ],
)
def test_the_rule_for_a_task_with_no_artifact(status, history, answer):
    def parts(value):
        return [Part(text=value) if isinstance(value, str) else Part(data=value)] if value else []

    assert in_messages(parts(status), [*map(parts, history)]) == parts(answer)


async def test_the_default_context_is_a_uuid_and_one_of_version_0_1_0_is_still_found():
    waits = Behaviour(then="wait")
    async with pair(waits, deployment=Deployment(uuid_contexts=True)) as (agent, worker):
        heard = await worker.begin()
        assert heard.latest("context_id") == str(uuid.UUID(agent.task().context_id))
        agent.task().context_id = heard.call.key
        assert (await worker.stop(heard.call)).last.state == "canceled"


async def test_a_task_behind_a_424_is_looked_up():
    async with pair(Behaviour(reply="http-424")) as (agent, worker):
        heard = await worker.start()
    assert (heard.last.state, heard.text) == ("completed", agent.task().output)


async def test_a_host_that_routes_by_session_gets_the_cancel_to_the_right_instance():
    header = "X-Amzn-Bedrock-AgentCore-Runtime-Session-Id"
    host = Deployment(session_header=header, query={"qualifier": "DEFAULT"})
    async with pair(Behaviour(then="wait"), deployment=host, keeps_context=False) as (agent, _):
        url = f"{agent.url}?qualifier=DEFAULT"
        async with Worker(url) as first, Worker(url) as second:
            heard = await first.begin()
            assert (await second.stop(heard.next_call())).last.state == "canceled"
        assert not agent.working and not agent.entries("denied")


@pytest.mark.parametrize(("status", "retry_after"), [(429, False), (429, True), (503, True)])
async def test_a_busy_agent_is_left_alone_and_then_sent_the_task(fleet, agent, status, retry_after):
    await (await fleet.start(asking)).outcome()
    agent.deployment.throttle(1.5, status, retry_after=retry_after)
    outcome = await (await fleet.start(asking)).outcome()
    assert (outcome.state, outcome.clean, len(agent.tasks)) == ("completed", True, 2)
    assert 1 <= len(agent.entries("throttled")) <= (1 if retry_after else 3)


@pytest.mark.parametrize("retry_after", [True, False])
async def test_a_cancel_waits_only_for_as_long_as_the_agent_asked(retry_after):
    async with pair(Behaviour(then="wait")) as (agent, worker):
        calls = [(await worker.begin(name)).next_call() for name in "abc"]
        agent.deployment.throttle(1, retry_after=retry_after)
        with pytest.raises(AgentError, match="rate limited"):
            await worker.adapter.client.get(calls[0])
        if not retry_after:
            agent.deployment.throttle(0)
            worker.adapter.client.backoff._until += 600
        for call in calls:
            worker.stop(call)
        await agent.wait_for("canceled", 3)
    assert len(agent.entries("throttled")) == 1


async def test_an_agent_that_stays_busy_is_given_up_after_its_patience(fleet, agent):
    fleet.config["agents"]["agent"]["patience"] = 0
    agent.deployment.throttle(600, retry_after=False)
    outcome = await (await fleet.start(asking)).outcome()
    assert (outcome.clean, stops(outcome)) == (True, {"agent": "not-started"})
    assert "rate limited" in outcome.error


async def test_a_card_at_v1_card_and_the_old_spelling_of_http_json_work():
    parts = [Part(text="a"), Part(data={"content": 1}), Part(url="http://f", filename="f")]
    options = {"dialect": "http+json-0.3", "deployment": Deployment(card_path="/v1/card")}
    async with pair(Behaviour(chunks=parts, then="wait"), **options) as (agent, worker):
        heard = await worker.start(parts).until(lambda heard: len(heard.parts) == 3)
        assert heard.parts == agent.task().messages[0].parts == parts
        assert (await worker.stop(heard.next_call())).last.state == "canceled"


async def test_a_stream_of_json_lines_is_read_as_it_comes():
    async with pair(Behaviour(stream="json-lines", then="wait"), listing=False) as (agent, worker):
        await worker.start().until(lambda heard: heard.text == "chunk 1\nchunk 2\nchunk 3\n")
        assert not agent.entries("get")


async def test_after_a_buffered_stream_tasks_are_sent_and_polled():
    held = Behaviour(stream="buffered", chunks=1, pace=1.2)
    async with pair(held, dialect="jsonrpc-0.3") as (agent, worker):
        assert (await worker.start()).last.state == "completed"
        agent.behaviour = Behaviour(stream="buffered", then="wait")
        heard = await worker.begin("second")
        assert (await worker.stop(heard.next_call())).last.state == "canceled"


@pytest.mark.parametrize("read", ["no-store", "stale"])
@pytest.mark.parametrize("then", ["complete", "wait"])
async def test_what_the_stream_showed_stands_where_the_store_does_not(read, then, monkeypatch):
    monkeypatch.setattr(Remote, "lag_seconds", 0.2)
    monkeypatch.setattr(following, "_NO_STORE_SECONDS", 0.1)
    async with pair(Behaviour(read=read, then=then)) as (agent, worker):
        heard = await worker.begin()
        if then == "wait":
            worker.stop(heard.next_call())
        await heard
    assert (heard.last.state, heard.last.unclean) == (agent.task().state, None)
    assert heard.text == agent.task().output


async def test_a_stream_whose_end_the_store_contradicts_is_not_clean(monkeypatch):
    monkeypatch.setattr(following, "_STALE_SECONDS", 0.2)
    async with pair(Behaviour(stream="lies", then="wait")) as (agent, worker):
        assert "still stored as working" in (await worker.start()).last.unclean
        assert agent.working


@pytest.mark.parametrize("chunks", [1, 3])
async def test_an_end_that_the_store_has_contradicted_is_not_believed_once_it_forgets(
    monkeypatch, chunks
):
    monkeypatch.setattr(Remote, "lag_seconds", 1.5)
    behaviour = Behaviour(stream="lies", chunks=chunks, pace=0.02, then="wait")
    async with pair(behaviour) as (agent, worker):
        heard = await worker.start().until(lambda heard: f"chunk {chunks}" in heard.text)
        await eventually(lambda: agent.log[-1].kind == "get")
        task = agent.by_id.pop(agent.task().id)
        last = (await heard).last
        assert task.working and last.state is None and "cannot be read back" in last.fault
        task.abandon()


async def test_a_card_that_names_another_address_is_named_as_the_cause():
    async with pair(deployment=Deployment(card_names="http://127.0.0.1:1")) as (agent, worker):
        assert f"served at {agent.url}, set endpoint" in (await worker.start()).last.detail
        async with Worker(agent.url, endpoint=agent.url) as mended:
            assert (await mended.start()).last.state == "completed"
    with pytest.raises(AgentError, match=r"names localhost, but it is served from agent\.example"):
        cards._resolve("http://localhost:9999", "https://agent.example")


@pytest.mark.parametrize("restart", [False, True])
async def test_a_task_goes_on_by_itself_after_a_sign_in(fleet, agent, restart):
    agent.behaviour = Behaviour(chunks=0, then="ask-auth")
    async with fleet.serving(asking):
        run = await fleet.start(asking)
        await shown(run, lambda outcome: outcome.state == "input-required")
        if not restart:
            agent.release()
            await run.outcome()
    agent.release()
    await fleet.serve(asking)
    assert (await run.outcome()).result == "signed in" and len(agent.entries("send")) == 1


async def test_fixed_headers_are_sent_and_only_their_secrets_are_masked(monkeypatch):
    extension, secret = "https://example.com/extension/v1", "a-secret-of-some-length"
    monkeypatch.setenv("TENANT_KEY", secret)
    host = Deployment(headers={"A2A-Extensions": extension, "X-Key": f"Key {secret}"})
    settings = {"headers": {"A2A-Extensions": extension, "X-Key": "Key ${TENANT_KEY}"}}
    echo = Behaviour(chunks=[f"{extension} {secret}"])
    async with pair(echo, settings, deployment=host) as (_, worker):
        assert (await worker.start()).text == f"{extension} [secret]"


def signature(method, url, body, stamp=None):
    request = AWSRequest(method, url, data=body)
    signer = SigV4Auth(Credentials("id", "secret"), "bedrock-agentcore", "eu-west-1")
    signer.add_auth(request)
    if stamp is None:
        return dict(request.headers)
    request.context["timestamp"] = stamp
    request.headers.replace_header("X-Amz-Date", stamp)
    del request.headers["Authorization"]
    return signer.signature(
        signer.string_to_sign(request, signer.canonical_request(request)), request
    )


class Signed(httpx.Auth):
    requires_request_body = True

    def auth_flow(self, request):
        request.headers.update(signature(request.method, str(request.url), request.content))
        yield request


async def test_a_signature_covers_the_request_as_it_arrives():
    def checked(answer):
        async def serve(request):
            url = f"{server.url}{request.scope['raw_path'].decode()}?{request.url.query}"
            given = (request.method, url, await request.body(), request.headers["x-amz-date"])
            is_right = request.headers["authorization"].endswith(signature(*given))
            return answer if is_right else Response(status_code=403)

        return serve

    path = "/runtimes/arn%3Aaws%2Fx/invocations"
    async with (
        stub(checked(greeting()), checked(card(path))) as server,
        Worker(
            f"{server.url}{path}?qualifier=A", auth="tests.agents.a2a.test_deployed:Signed"
        ) as w,
    ):
        assert (await w.start()).text == "hello"


@pytest.mark.parametrize(
    ("stream", "host", "config"),
    [
        ("whole", Deployment(), {}),
        ("buffered", Deployment(), {"stream": False}),
        ("whole", Deployment(session_header="X-Session-Id"), {"session_header": "x-session-id"}),
    ],
)
async def test_the_probe_gives_the_settings_that_mend_an_agent(stream, host, config):
    plan, options = Behaviour(stream=stream, then="wait"), {"deployment": host, "listing": False}
    async with pair(plan, **options) as (agent, worker):
        assert (await probe(worker.adapter, "go", 0.5, 0.5, asyncio.Event())).config == config
        async with Worker(agent.url, **config) as mended:
            assert (await probe(mended.adapter, "go", 9, 9, asyncio.Event())).stop == "confirmed"


def test_a_cancel_keeps_the_text_without_an_empty_artifact_or_the_servers_notices():
    output, said = Output(1_000_000), [[Part(text="one ")], [Part(text="two ")]]
    assert output.streamed(Piece("a", "reply", [Part(text="")], last=True)) == []
    history = [*said, [Part(text="Task cancelled by client request")]]
    [kept] = output.last_words(Update("task", state="canceled", history=history))
    assert (kept.parts, kept.complete) == ([Part(text="one two ")], False)
