"""Sends a request and reads JSON back, as one body or as events, in bounded memory."""

import functools
import json
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from email.utils import parsedate_to_datetime
from typing import Any

import httpx

from countermand.agents.a2a import credentials, framing
from countermand.agents.a2a.errors import refusal
from countermand.agents.a2a.settings import A2ASettings
from countermand.agents.a2a.transport import FRESH, WRITTEN, Connections
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.remote import Backoff
from countermand.agents.secrets.credentials import NoCredentials
from countermand.agents.secrets.scrubber import Scrubber
from countermand.model.errors import ConfigError

_REDIRECTS = 5
_SIGNATURES_KEPT = 32
_ERROR_BYTES = 64 * 1024


@dataclass
class Request:
    method: str
    url: str
    body: Any = None
    headers: Mapping[str, str] = field(default_factory=dict)
    streams: bool = False
    repeatable: bool = True
    """False for a send, which must reach the agent at most once."""


class _Limited(httpx.AsyncByteStream):
    """A body that breaks off once `limit` bytes have come since `count` was last reset."""

    def __init__(self, stream: httpx.AsyncByteStream, limit: int) -> None:
        self._stream = stream
        self._limit = limit
        self.count = 0

    async def __aiter__(self) -> AsyncIterator[bytes]:
        async for block in self._stream:
            self.count += len(block)
            if self.count > self._limit:
                raise AgentError("broken reply", f"it is longer than {self._limit:,} bytes")
            yield block

    async def aclose(self) -> None:
        await self._stream.aclose()


class Http:
    """The HTTP client of one agent. Its only error is AgentError, whose text holds no secret."""

    def __init__(self, settings: A2ASettings, backoff: Backoff) -> None:
        self._settings = settings
        self._backoff = backoff
        self._signed = Scrubber(latest=_SIGNATURES_KEPT)
        self.scrubber = settings.scrubber(self._signed)
        self.session_header: str | None = None
        """The name of a header in the agent's replies that looks like a session's id."""
        self._trusted = _trusted_origins(settings)
        self._client: httpx.AsyncClient | None = None
        self._has_cookies = False

    async def aclose(self) -> None:
        if self._client:
            client, self._client = self._client, None
            await client.aclose()

    def vet(self, url: httpx.URL | str, named_by: str) -> None:
        """Refuse a URL that the config did not name, if credentials would go with it."""
        origin = credentials.origin(url)
        if self._trusted is not None and origin not in self._trusted:
            raise AgentError(
                "misconfigured",
                f"{named_by} names {origin}, which is not sent this agent's credentials; "
                "add it to trust_origins, or set endpoint",
            )

    async def fetch(self, request: Request) -> Any:
        """The one JSON document that answers a request."""
        async with aclosing(self.documents(request)) as documents:
            async for document in documents:
                return document
        raise AgentError("broken reply", "it is empty")

    async def documents(self, request: Request) -> AsyncGenerator[Any, None]:
        """Each event of a stream, or else the body. Agents answer with either, asked or not."""
        response = await self._open(request)
        assert isinstance(response.stream, httpx.AsyncByteStream)
        limit = self._settings.max_bytes if response.is_success else _ERROR_BYTES
        body = response.stream = _Limited(response.stream, limit)
        try:
            if not response.is_success:
                raise await _failure(response)
            if _is_compressed(response):
                raise AgentError("broken reply", "it is compressed, which was not asked for")
            is_events = "text/event-stream" in response.headers.get("content-type", "")
            async with aclosing(framing.texts(aiter(body), request.streams)) as texts:
                async for text in texts:
                    body.count = 0
                    if text.strip() not in ("", "[DONE]"):
                        what = "an event" if is_events else "the body"
                        document = _parse(text, what, self.scrubber)
                        self._backoff.served()
                        yield document
        except httpx.HTTPError as error:
            raise AgentError("no answer", f"the reply broke off: {type(error).__name__}") from None
        except AgentError as error:
            if error.kind == "rate limited" or response.status_code == 503:
                self._backoff.refused(error.retry_in)
            retry_in = self._backoff.remaining() if error.kind == "rate limited" else error.retry_in
            detail = self.scrubber.diagnostic(error.detail)
            raise type(error)(error.kind, detail, retry_in, error.in_doubt) from None
        finally:
            await response.aclose()

    async def _open(self, request: Request) -> httpx.Response:
        url = request.url
        for _ in range(_REDIRECTS):
            response = await self._send(request, url, fresh=not request.repeatable)
            if not response.has_redirect_location:
                return response
            await response.aclose()
            if request.method != "GET" and response.status_code not in (307, 308):
                raise AgentError(
                    "broken reply" if response.status_code == 303 else "misconfigured",
                    f"HTTP {response.status_code} redirects a POST; set endpoint to the final URL",
                    in_doubt=response.status_code != 301,  # The others may follow an action.
                )
            try:
                url = str(_parsed(url).join(response.headers["location"]))
            except (httpx.InvalidURL, ValueError):
                raise AgentError("misconfigured", "it redirects to no valid URL") from None
            self.vet(url, "a redirect")
        raise AgentError("misconfigured", f"more than {_REDIRECTS} redirects")

    async def _send(self, request: Request, url: str, fresh: bool) -> httpx.Response:
        client = self._client or self._connect()
        written: list[bool] = []
        headers = {"Accept": "application/json", **request.headers}
        if request.streams:
            headers["Accept"] = "text/event-stream, application/json"
        try:
            headers |= await self._settings.user.get()
        except NoCredentials as error:
            raise AgentError("not authorized", str(error), retry_in=0) from None
        content = None
        if request.body is not None:
            headers["Content-Type"] = "application/json"
            content = json.dumps(request.body, separators=(",", ":"))
        try:
            built = httpx.Request(
                request.method,
                _parsed(url),
                content=content,
                headers=_merged(self._headers, headers),
                cookies=client.cookies if self._has_cookies else None,
                extensions={FRESH: fresh, WRITTEN: written},
            )
            if client.auth is not None:
                before = credentials.fields_of(built)
                response = await client.send(built, stream=True)
                self._signed.add_variables(credentials.added_to(response.request, before))
            else:
                # Without an auth flow, all that the client would add is time.
                response = await self._transport.handle_async_request(built)
                response.request = built
            if not request.repeatable:
                named = (name for name in response.headers if name.endswith("session-id"))
                self.session_header = next(named, None)
            if "set-cookie" in response.headers:
                # A balancer's cookie sends the cancel to the server that has the task.
                client.cookies.extract_cookies(response)
                self._has_cookies = True
            return response
        except httpx.TransportError as error:
            if not written:
                cause = f"{credentials.origin(url)}: {error}{self._advice_on(url)}"
                raise AgentError("no connection", cause, retry_in=0) from None
            if fresh:
                raise AgentError("no answer", f"the connection broke: {error}") from None
        except Exception as error:
            # From the user's own Auth, whose errors may quote a secret.
            cause = f"{'auth' if self._settings.auth else 'the request'} raised "
            cause += type(error).__name__
            if written:
                raise AgentError("no answer", cause) from None
            raise AgentError("not authorized", cause, retry_in=0) from None
        # The server may have closed the idle connection.
        return await self._send(request, url, fresh=True)

    def _advice_on(self, url: str) -> str:
        given = credentials.origin(self._settings.endpoint or self._settings.a2a)
        if credentials.origin(url) == given:
            return ""
        return f"; its card names that address, so if it is served at {given}, set endpoint"

    def _connect(self) -> httpx.AsyncClient:
        try:
            # A compressed body could expand beyond any limit on what is read.
            self._headers = {"Accept-Encoding": "identity", "User-Agent": "countermand"}
            self._headers |= self._settings.public_headers | self._settings.secret_headers()
            auth = credentials.auth(self._settings.auth)
            self._transport = Connections(credentials.tls(*self._settings.tls_files))
            self._client = httpx.AsyncClient(transport=self._transport, auth=auth, timeout=None)
        except ConfigError as error:
            raise AgentError("misconfigured", str(error)) from None
        return self._client


_parsed = functools.lru_cache(maxsize=64)(httpx.URL)


def _merged(fixed: dict[str, str], more: dict[str, str]) -> dict[str, str]:
    """A header in `more` replaces one of the same name, in whatever case."""
    return {name.lower(): value for name, value in (*fixed.items(), *more.items())}


def _trusted_origins(settings: A2ASettings) -> set[str] | None:
    """Where requests may go. None means anywhere, since they carry no credentials."""
    if not settings.has_credentials:
        return None
    return {
        credentials.origin(url)
        for url in (settings.a2a, settings.endpoint, *settings.trust_origins)
        if url
    }


def _is_compressed(response: httpx.Response) -> bool:
    return bool(response.headers.get("content-encoding", "identity").lower() != "identity")


def _parse(text: str, what: str, scrub: Scrubber) -> Any:
    try:
        document = scrub.value(json.loads(text, strict=False), is_message=True)
    except (ValueError, RecursionError):
        found = "HTML, not JSON" if text.lstrip().startswith("<") else "truncated or not JSON"
        raise AgentError("broken reply", f"{what} is {found}") from None
    if refused := refusal(200, document):
        raise refused
    return document


async def _failure(response: httpx.Response) -> AgentError:
    body = None
    if not _is_compressed(response):
        with suppress(ValueError, RecursionError, AgentError, httpx.HTTPError):
            body = json.loads(await response.aread())
    refused = refusal(response.status_code, body) or AgentError("broken reply", "no status")
    retry_in = _retry_after(response.headers.get("retry-after", ""))
    # A proxy that has lost its upstream gives a bare 503. With a time, it is turning work away.
    if refused.kind == "rate limited" or (response.status_code == 503 and retry_in is not None):
        return AgentError("rate limited", refused.detail, retry_in)
    return refused


def _retry_after(header: str) -> float | None:
    try:
        delay = float(header)
    except ValueError:
        try:
            delay = parsedate_to_datetime(header).timestamp() - time.time()
        except ValueError:
            return None
    return min(delay, 86400) if delay > 0 else 0
