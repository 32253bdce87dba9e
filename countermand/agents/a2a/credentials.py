"""Turns an agent's settings into what httpx needs, and keeps secrets out of what comes back."""

import functools
import re
import ssl
from collections.abc import Collection
from pathlib import Path

import httpx

from countermand.agents.named_code import import_named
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


def secrets_in(request: httpx.Request, public: Collection[str]) -> list[str]:
    """The credentials that a request carried, whichever kind of auth put them there."""
    headers = request.headers.items()
    values = (
        value for name, value in headers if name not in _PUBLIC_HEADERS and name not in public
    )
    return [value.split()[-1] for value in values if value.strip()]


def scrub(text: str, secrets: list[str]) -> str:
    """`text` less the secrets. It may be JSON, in which some servers escape punctuation."""
    for secret in secrets:
        text = _spellings(secret).sub("[secret]", text)
    return text


@functools.lru_cache(maxsize=64)
def _spellings(secret: str) -> re.Pattern[str]:
    def spelt(char: str) -> str:
        return char if char.isalnum() else rf"(?:\\?{re.escape(char)}|\\u(?i:{ord(char):04x}))"

    return re.compile("".join(map(spelt, secret)))
