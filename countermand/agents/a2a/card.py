"""Finds an agent's card, and chooses from it a dialect and the URL to call."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import httpx

from countermand.agents.a2a.agno_dialect import ROUTE, Agno
from countermand.agents.a2a.dialects import Dialect, HttpJson, JsonRpc, JsonRpc03
from countermand.agents.a2a.http import Http, Request
from countermand.agents.a2a.settings import A2ASettings, DialectName
from countermand.agents.a2a.wire import Json
from countermand.agents.errors import AgentError

# In order of preference: 1.0 can look up a lost send.
_DIALECTS: dict[DialectName, type[Dialect]] = {
    kind.name: kind for kind in (JsonRpc, HttpJson, JsonRpc03, Agno)
}
_CARD = "/.well-known/agent-card.json"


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
    wanted = [settings.dialect] if settings.dialect else list(_DIALECTS)
    chosen = next((offer for name in wanted for offer in offers if offer.dialect == name), None)
    if chosen is None:
        if not settings.dialect:
            raise AgentError(
                "misconfigured",
                "its card offers neither JSON-RPC nor HTTP+JSON 1.0; set dialect if it speaks one",
            )
        chosen = _Offer(settings.dialect, offers[0].url if offers else settings.a2a)
    url = settings.endpoint or _resolve(chosen.url, settings.a2a)
    http.vet(url, "its card")
    capabilities = card.get("capabilities")
    streams = capabilities.get("streaming") is True if isinstance(capabilities, dict) else not card
    return _DIALECTS[chosen.dialect](url, chosen.tenant), streams


async def _fetch(http: Http, url: str) -> Json:
    base = url.rstrip("/")
    places = [base + _CARD, base + "/.well-known/agent.json"]
    if base.endswith(".json"):
        places = [base]
    elif httpx.URL(base).path != "/":
        places.append(str(httpx.URL(base).join(_CARD)))
    for index, place in enumerate(places):
        try:
            card = await http.fetch(Request("GET", place, headers={"A2A-Version": "1.0"}))
        except AgentError as error:
            if error.kind in ("not found", "unsupported", "rejected"):
                continue
            raise AgentError(error.kind, f"its card: {error.detail}", error.retry_in) from None
        if not isinstance(card, dict):
            raise AgentError("broken reply", f"the card at {place} is not a JSON object")
        # The host's own card may be that of another agent than the one at this path.
        path = httpx.URL(base).path
        if index < 2 or any(offer.url.rstrip("/").endswith(path) for offer in _offers(card)):
            return card
    raise AgentError(
        "misconfigured", f"no agent card at {places[0]}; correct the URL or set dialect"
    )


def _offers(card: Json) -> Iterator[_Offer]:
    def entries(name: str) -> list[Json]:
        value = card.get(name)
        return [each for each in value if isinstance(each, dict)] if isinstance(value, list) else []

    interfaces = entries("supportedInterfaces") or [
        {"url": card.get("url"), "transport": card.get("preferredTransport")},
        *entries("additionalInterfaces"),
    ]
    assumed = card.get("protocolVersion") or ("1.0" if entries("supportedInterfaces") else "0.3")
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
    return "http+json" if binding == "HTTP+JSON" and not old else None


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
    return str(url)
