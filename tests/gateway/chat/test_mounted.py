"""The routes in a user's own app, behind that app's authentication."""

import json
import subprocess
import sys

import pytest
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.routing import Mount

from countermand import UsageError
from countermand.chat import ChatApp
from countermand.testing.loopback import Loopback
from tests.gateway.chat import delegations
from tests.gateway.chat.pages import Page, refusal
from tests.support.fleet import shown


async def sign_in(request, call_next):
    request.state.user = request.headers.get("x-user")
    return await call_next(request)


async def user_of(request):
    if request.state.user == "banned":
        raise HTTPException(403, "not you")
    return request.state.user != "stale" and request.state.user


async def test_an_app_decides_who_may_chat_and_a_drop_gets_through_its_middleware(
    site, fleet, book
):
    await fleet.serve(delegations)
    client = await fleet.client()
    chat = ChatApp(delegations.loop, principal=user_of, client=client, reattach_within=0)
    middleware = [Middleware(BaseHTTPMiddleware, dispatch=sign_in)]
    async with Loopback(Starlette(routes=[Mount("/api/v1", chat)], middleware=middleware)) as app:
        nobody = Page(site.http, url := f"{app.url}/api/v1", "ai-sdk", "loop")
        ann, banned = (nobody.at(url, **{"x-user": name}) for name in ("ann", "banned"))
        body = ann.body("a b")
        assert refusal(await nobody.post(body))[0] == 401
        assert refusal(await nobody.at(url, **{"x-user": "stale"}).post(body))[0] == 401
        assert (await banned.post(body)).text == "not you"
        assert refusal(await ann.post(content=json.dumps(body)))[0] == 415
        assert not book.begun

        book.hold("+b")
        async with ann.sending(body) as stream:
            await book.reached("+b")
        assert (await shown(client.run(stream.run), lambda now: now.reason)).reason.by == "ann"
        book.release()
        assert (await ann.outcome())["clean"] and book.log == ["+a", "+b", "-b", "-a"]


def test_a_wrong_argument_is_named():
    with pytest.raises(UsageError, match="on_disconnect"):
        ChatApp(delegations.loop, principal=user_of, on_disconnect="stop")
    with pytest.raises(UsageError, match="principal is a function"):
        ChatApp(delegations.loop, principal="ann")
    with pytest.raises(UsageError, match="@delegation"):
        ChatApp("loop", principal=user_of)


@pytest.mark.heavy
def test_to_mount_needs_nothing_of_the_gateways_extra():
    absent = "import sys; sys.modules.update(dict.fromkeys(['a2a', 'jwt', 'uvicorn', 'mcp']))"
    subprocess.run([sys.executable, "-c", f"{absent}; import countermand.chat"], check=True)
