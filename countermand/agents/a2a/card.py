"""Finds an agent's card, and chooses from it a dialect and the URL to call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from countermand.agents.a2a.agno_dialect import ROUTE, Agno
from countermand.agents.a2a.dialects import Dialect, HttpJson, HttpJson03, JsonRpc, JsonRpc03
from countermand.agents.a2a.http import Http, Request
from countermand.agents.a2a.settings import A2ASettings, DialectName
from countermand.agents.a2a.wire import Json
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.json_values import items
from countermand.model.inputs.urls import below

_DIALECTS: dict[DialectName, type[Dialect]] = {
    kind.name: kind for kind in (JsonRpc, HttpJson, JsonRpc03, HttpJson03, Agno)
}
_CARDS = (".well-known/agent-card.json", ".well-known/agent.json", "v1/card")
_LOOPBACK = ("localhost", "127.0.0.1", "::1")


@dataclass
class _Offer:
    dialect: DialectName
    url: str
    tenant: str | None = None


async def discover(http: Http, settings: A2ASettings) -> tuple[Dialect, bool]:
    """The dialect to speak, and whether to try streaming."""
    if settings.dialect and settings.endpoint:
        return _DIALECTS[settings.dialect](settings.endpoint), True
    try:
        card = await _fetch(http, settings.a2a)
    except AgentError as error:
        if not settings.dialect or error.kind in ("no connection", "no answer", "rate limited"):
            raise
        card = {}
    offers = list(_offers(card))
    # A card lists its interfaces in its order of preference.
    chosen = next((offer for offer in offers if settings.dialect in (None, offer.dialect)), None)
    if chosen is None:
        if not settings.dialect:
            raise AgentError(
                "misconfigured",
                "its card offers neither JSON-RPC nor HTTP+JSON; set dialect if it speaks one",
            )
        chosen = _Offer(settings.dialect, offers[0].url if offers else settings.a2a)
    url = settings.endpoint or _resolve(chosen.url, settings.a2a)
    http.vet(url, "its card")
    capabilities = card.get("capabilities")
    streams = capabilities.get("streaming") is True if isinstance(capabilities, dict) else not card
    return _DIALECTS[chosen.dialect](url, chosen.tenant), streams


async def _fetch(http: Http, url: str) -> Json:
    path = httpx.URL(url).path.rstrip("/")
    places = [below(url, each) for each in _CARDS]
    if path.endswith((".json", "/v1/card")):
        places = [url]
    elif path:
        places.append(str(httpx.URL(url).join(f"/{_CARDS[0]}")))
    denied = None
    for index, place in enumerate(places):
        try:
            card = await http.fetch(Request("GET", place, headers={"A2A-Version": "1.0"}))
        except AgentError as error:
            if error.kind in ("not found", "unsupported", "rejected"):
                continue
            if error.kind == "not authorized":  # Some hosts say so of any path that they lack.
                denied = denied or error
                continue
            raise AgentError(error.kind, f"its card: {error.detail}", error.retry_in) from None
        if not isinstance(card, dict):
            raise AgentError("broken reply", f"the card at {place} is not a JSON object")
        # The host's own card may be that of another agent than the one at this path.
        if index < len(_CARDS) or any(o.url.rstrip("/").endswith(path) for o in _offers(card)):
            return card
    if denied:
        raise AgentError(denied.kind, f"its card: {denied.detail}", denied.retry_in)
    raise AgentError(
        "misconfigured", f"no agent card at {places[0]}; correct the URL or set dialect"
    )


def _offers(card: Json) -> Iterator[_Offer]:
    supported = items(card.get("supportedInterfaces"))
    interfaces = supported or [
        {"url": card.get("url"), "transport": card.get("preferredTransport")},
        *items(card.get("additionalInterfaces")),
    ]
    assumed = card.get("protocolVersion") or ("1.0" if supported else "0.3")
    for interface in interfaces:
        url, tenant = interface.get("url"), interface.get("tenant")
        binding = interface.get("protocolBinding") or interface.get("transport") or "JSONRPC"
        name = _name(str(binding).upper(), interface.get("protocolVersion") or assumed)
        if name and isinstance(url, str):
            name = "agno" if ROUTE.search(url) else name
            yield _Offer(name, url, tenant if tenant and isinstance(tenant, str) else None)


def _name(binding: str, version: Any) -> DialectName | None:
    old = str(version).startswith("0")
    if binding == "JSONRPC":
        return "jsonrpc-0.3" if old else "jsonrpc-1.0"
    if binding in ("HTTP+JSON", "HTTP_JSON", "REST"):
        return "http+json-0.3" if old else "http+json"
    return None


def _resolve(named: str, configured: str) -> str:
    base = httpx.URL(configured)
    try:
        url = base.join(named)
    except (httpx.InvalidURL, ValueError):
        raise AgentError("broken reply", "its card names an invalid URL; set endpoint") from None
    if url.scheme not in ("http", "https"):
        raise AgentError("broken reply", "its card names a URL that is not HTTP; set endpoint")
    if url.host in ("0.0.0.0", "::"):
        # The address that the server listens on, not one that can be called.
        url = url.copy_with(scheme=base.scheme, netloc=base.netloc)
    if url.host in _LOOPBACK and base.host not in _LOOPBACK:
        raise AgentError(
            "misconfigured",
            f"its card names {url.host}, but it is served from {base.host}; set endpoint",
        )
    # A query such as `?qualifier=` says which deployment is meant, and a card leaves it out.
    keeps_query = base.query and not url.query and url.netloc == base.netloc
    return str(url.copy_with(query=base.query) if keeps_query else url)
