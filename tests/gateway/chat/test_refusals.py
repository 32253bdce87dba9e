"""A request that is malformed, or is not the caller's to make, says why and starts nothing."""

import json

import pytest
from temporalio.client import Client

from countermand import connect
from countermand.gateway.app import Gateway, serving
from countermand.ops.local_server import free_port
from tests.gateway.chat import delegations
from tests.gateway.chat.pages import Page, refusal


@pytest.fixture
def starts(monkeypatch):
    """The ids of the workflows that the gateways have asked Temporal to start."""
    asked, start = [], Client.start_workflow

    async def noting(self, *arguments, **options):
        asked.append(options["id"])
        return await start(self, *arguments, **options)

    monkeypatch.setattr(Client, "start_workflow", noting)
    return asked


async def test_a_malformed_request_is_told_the_cause(chats, protocol, starts):
    chats.config["max_body_bytes"] = 4096
    page = await chats.page("total", worker=False)
    id, content = ("threadId", "content") if protocol == "ag-ui" else ("id", "parts")
    file = {"type": "file", "url": "data:,", "mediaType": "image/png"}
    image = {"type": "image", "source": {"type": "url", "value": "data:,"}}
    with_a_file = page.message("") | {content: [image if protocol == "ag-ui" else file]}
    bodies = {
        "is not JSON": [b"", b"{", b"\xff", b'{"a": NaN}', b'"\\ud800"', b"[" * 4000],
        "a JSON object": [[]],
        f"{id}: ": [
            {},
            *(page.body("[1]") | {id: each} for each in (7, "", "..", "\n", "x" * 1001)),
        ],
        "messages": [page.body(), page.body() | {"messages": "hi"}, page.body({"role": "user"})],
        "role user": [page.body(page.message("[1]", "assistant"))],
        "has no text": [page.body(" ")],
        "only text": [page.body(with_a_file)],
        "JSON of its input": [page.body("one and two")],
        "not the id of a question": [page.answering({"made-up": True})],
    }
    for cause, each in ((key, body) for key, some in bodies.items() for body in some):
        raw = each if isinstance(each, bytes) else json.dumps(each)
        status, why = refusal(await page.post(content=raw))
        assert status == 400 and cause in why, (each, why)

    others = [
        (413, "max_body_bytes", page.post(page.body("1" * 5000))),
        (404, "total", Page(page.http, chats.url, protocol, "other").post(page.body("[1]"))),
        (405, "POST", page.get("stop")),
        (400, "keep", page.stop(keep="all")),
        (400, "kep", page.stop(kep=True)),
        (400, "wait", page.get("outcome", wait="soon")),
        (404, "no run", page.get("stream", run="\n")),
    ]
    for wanted, cause, request in others:
        status, why = refusal(await request)
        assert status == wanted and cause in why
    assert not starts
    async with page.sending("[1]") as stream:
        assert stream.run in starts


@pytest.mark.parametrize("protocol", ["ag-ui"])
async def test_a_caller_reaches_only_its_own_conversations(chats, book, monkeypatch):
    scopes = {"ann": "run read", "root": "admin", "reader": "read"}
    chats.config["keys"] = [
        {
            "principal": name,
            "token_env": name.upper(),
            "scopes": [f"agents:{s}" for s in has.split()],
        }
        for name, has in scopes.items()
    ]
    for name in scopes:
        monkeypatch.setenv(name.upper(), name)
    ann = await chats.page(Authorization="Bearer ann")
    root, reader, nobody = (
        ann.at(chats.url, Authorization=f"Bearer {name}") for name in ("root", "reader", "nobody")
    )
    asked = await ann.send(body := ann.body("a?"))
    yes = ann.answering({asked.questions[0]: True})

    assert [(await each.post(yes)).status_code for each in (root, reader, nobody)] == [
        404,
        403,
        401,
    ]
    for route in ("stream", "outcome"):
        assert (await root.get(route)).status_code == 204
        assert (await root.get(route, run=asked.run)).status_code == 404
    assert (await root.stop(run=asked.run)).json()["run"] is None
    assert (await root.send(body)).run != asked.run
    elsewhere = await chats.page(Authorization="Bearer ann")
    assert (await elsewhere.post(yes | {"threadId": elsewhere.id})).status_code == 404
    assert not book.begun and (await ann.outcome(wait=0))["state"] == "input-required"


@pytest.mark.parametrize("protocol", ["ai-sdk"])
async def test_only_a_listed_origin_is_let_in_and_streams_are_limited(chats, starts):
    chats.config |= {"origins": ["https://shop.example.com"], "max_streams": 1}
    page = await chats.page(worker=False, Origin="https://shop.example.com")
    asking = page.headers | {"Access-Control-Request-Headers": "authorization"}
    allowed = (await page.http.options(page.url, headers=asking)).headers
    assert allowed["access-control-allow-headers"] == "authorization"
    stranger = await page.at(chats.url, Origin="https://else.example.com").post(page.body("a"))
    assert stranger.status_code == 403 and "access-control-allow-origin" not in stranger.headers
    assert not starts
    async with page.sending("a") as stream:
        refused = await page.post(page.body("b"))
        assert refused.status_code == 429 and (await page.stop()).json()["run"] == stream.run
    for headers in (allowed, stream.response.headers, refused.headers):
        assert headers["access-control-allow-origin"] == "https://shop.example.com"


@pytest.mark.parametrize("protocol", ["ai-sdk"])
async def test_with_temporal_down_a_page_is_told_to_try_again_and_no_address(site, protocol):
    address = f"127.0.0.1:{free_port()}"
    client = await connect(target_host=address, lazy=True, config={})
    async with serving(Gateway(client, delegations.ALL), "127.0.0.1", 0) as url:
        page = Page(site.http, url, protocol, "loop")
        for response in (
            await page.post(page.body("a")),
            await page.get("stream"),
            await page.stop(),
        ):
            assert response.status_code == 503 and address not in response.text
