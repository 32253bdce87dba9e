"""Turns an agent's settings into what httpx needs, and back into what is secret."""

import functools
import ssl
from collections.abc import Collection
from pathlib import Path

import httpx

from countermand.agents.secrets.credentials import import_named
from countermand.model.errors import ConfigError

_PUBLIC_HEADERS = frozenset(
    {"a2a-version", "accept", "accept-encoding", "connection", "content-length", "content-type"}
    | {"cookie", "host", "traceparent", "tracestate", "user-agent"}
)


def auth(target: str | None) -> httpx.Auth | None:
    """The user's own `httpx.Auth`. Its errors are named but not quoted: they may hold secrets."""
    if target is None:
        return None
    found = import_named("auth", target)
    try:
        made = found if isinstance(found, httpx.Auth) or not callable(found) else found()
    except Exception as error:
        raise ConfigError(f"auth: calling {target} raised {type(error).__name__}") from None
    if not isinstance(made, httpx.Auth):
        raise ConfigError(f"auth: {target} must be an httpx.Auth, or a function giving one")
    return made


@functools.cache
def _default_tls() -> ssl.SSLContext:
    return httpx.create_ssl_context()


def tls(ca_file: Path | None, cert_file: Path | None, key_file: Path | None) -> ssl.SSLContext:
    """One context for all of an agent's connections, because making one takes tens of ms."""
    if not (ca_file or cert_file):
        return _default_tls()
    try:
        context = (
            ssl.create_default_context(cafile=ca_file) if ca_file else httpx.create_ssl_context()
        )
    except OSError:
        raise ConfigError(f"ca_file: {ca_file} must be a readable PEM file") from None
    if cert_file:
        try:
            # With no password given, OpenSSL would prompt for one on the terminal.
            context.load_cert_chain(cert_file, key_file, password="")
        except OSError:
            raise ConfigError(
                f"cert_file: {cert_file} must be a PEM certificate, "
                "with its unencrypted key in the same file or in key_file"
            ) from None
    return context


def origin(url: httpx.URL | str) -> str:
    url = httpx.URL(url)
    return f"{url.scheme}://{url.netloc.decode()}"


def added_to(request: httpx.Request, before: Collection[tuple[str, str]]) -> dict[str, str]:
    """What the user's own `httpx.Auth` put in a request: headers, cookies or parameters."""
    added = {name: value for name, value in fields_of(request) if (name, value) not in before}
    # A signature may follow other words, and an agent may repeat it without them.
    return {name: value.split()[-1] for name, value in added.items() if value.strip()}


def fields_of(request: httpx.Request) -> list[tuple[str, str]]:
    headers = [pair for pair in request.headers.items() if pair[0] not in _PUBLIC_HEADERS]
    cookies = (each.strip().partition("=") for each in request.headers.get("cookie", "").split(";"))
    return [*headers, *request.url.params.items(), *((name, value) for name, _, value in cookies)]
