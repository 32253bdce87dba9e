"""Chooses a model that is not scripted, and checks that it answers before a demo starts."""

import argparse
import os
import sys
from typing import NoReturn

import httpx

from activities.supervisor import http_client
from workflows.supervisor import TOOLS

_OPENAI = "https://api.openai.com/v1"


def chosen() -> dict[str, str] | None:
    """The worker's variables. A key or an address in the environment is not a choice."""
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", help="use this model at OPENAI_BASE_URL")
    parser.add_argument("--real", action="store_true", help="use OPENAI_MODEL, by default OpenAI's")
    options = parser.parse_args()
    url, name = os.environ.get("OPENAI_BASE_URL"), options.model
    key = os.environ.get("OPENAI_API_KEY", "").strip()
    if name is None and not options.real:
        if url:
            print("The model is scripted. To use one at OPENAI_BASE_URL, add MODEL=NAME.")
        return None
    if not url and not (options.real and key):
        _fail(f"set OPENAI_BASE_URL, for example to http://127.0.0.1:8080/v1 or {_OPENAI}")
    if not (key.isascii() and key.isprintable()):
        _fail("OPENAI_API_KEY has a character that no header can hold")
    return {
        "OPENAI_BASE_URL": _checked(url or _OPENAI),
        "OPENAI_MODEL": name or os.environ.get("OPENAI_MODEL", "gpt-4o-mini"),
        "OPENAI_API_KEY": key or "none",
    }


async def check(variables: dict[str, str]) -> None:
    """Begin a reply as the demo will, and hang up."""
    url, name, key = (variables[f"OPENAI_{each}"] for each in ("BASE_URL", "MODEL", "API_KEY"))
    print(f"The model is {name} at {url}.", flush=True)
    request = {"model": name, "messages": [{"role": "user", "content": "Hi"}], "stream": True}
    try:
        async with http_client().stream(
            *("POST", f"{url}/chat/completions"),
            json=request | {"tools": TOOLS},
            headers={"authorization": f"Bearer {key}"},
        ) as reply:
            if reply.is_success and "event-stream" in reply.headers.get("content-type", ""):
                return
            said = _without(key, await anext(reply.aiter_text(2000), ""))
    except httpx.HTTPError as error:
        why = _without(key, str(error)) or type(error).__name__
        _fail(f"{url} does not answer ({why}); start its server, or correct OPENAI_BASE_URL")
    advice = "check MODEL, and that OPENAI_BASE_URL is the API's own, which mostly ends in /v1"
    if reply.status_code in (401, 403):
        advice = "set OPENAI_API_KEY to a key for that server"
    _fail(f"{url} gave {reply.status_code} and no stream ({said[:300]!r}); {advice}")


def _without(key: str, text: str) -> str:
    return text if key == "none" else text.replace(key, "[key]")


def _checked(url: str) -> str:
    try:
        parts = httpx.URL(url)
    except httpx.InvalidURL:
        parts = httpx.URL()
    if parts.scheme not in ("http", "https") or not parts.host or (parts.port or 0) > 65535:
        _fail("OPENAI_BASE_URL is not a URL such as http://127.0.0.1:8080/v1")
    if parts.userinfo or parts.query or parts.fragment:
        _fail("OPENAI_BASE_URL takes no user, query or fragment; put a key in OPENAI_API_KEY")
    return url.rstrip("/")


def _fail(message: str) -> NoReturn:
    sys.exit(f"error: {message}")
