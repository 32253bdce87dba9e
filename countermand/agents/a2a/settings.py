"""The config entry of one A2A agent."""

import re
from pathlib import Path
from typing import Literal, Self

from pydantic import Field, model_validator

from countermand.agents.secrets import variables
from countermand.agents.secrets.scrubber import Scrubber
from countermand.agents.settings import (
    NAMES_A_VARIABLE,
    HeaderName,
    HeaderValue,
    RemoteSettings,
    Url,
    Variable,
    add_headers,
    headers_from,
    secret,
)
from countermand.model.errors import ConfigError

DialectName = Literal["jsonrpc-1.0", "jsonrpc-0.3", "http+json", "http+json-0.3", "agno"]


_AGENTCORE = re.compile(r"//bedrock-agentcore\.|/runtimes/.+/invocations|[?&]qualifier=")
_AGENTCORE_SESSION = "X-Amzn-Bedrock-AgentCore-Runtime-Session-Id"


class A2ASettings(RemoteSettings):
    """Where an agent is and how to call it. It holds the names of secrets, never their values."""

    a2a: Url
    """The agent's base URL, or the URL of its card."""
    dialect: DialectName | None = None
    """Overrides the card's choice, and makes the card optional."""
    endpoint: Url | None = None
    """Overrides the URL that the card names."""
    stream: bool = True
    """False sends and polls, for an agent behind a proxy that holds streams back."""
    headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict)
    """For every request. `${NAME}` in a value stands for a variable, which is a secret."""
    session_header: HeaderName | None = None
    """Gets the same value in all requests about a task, for a host that routes by it."""
    lost_task: Literal["unconfirmed", "ended"] = "unconfirmed"
    """`ended` is for an agent whose work cannot outlive its record of the task."""

    token_env: Variable | None = None
    api_key_env: Variable | None = None
    api_key_header: HeaderName = "X-API-Key"
    auth: str | None = Field(default=None, pattern=r"^[\w.]+:\w+$")
    """`module:name` of an `httpx.Auth`, or of a function that returns one."""
    ca_file: Path | None = None
    cert_file: Path | None = None
    key_file: Path | None = None
    trust_origins: list[Url] = Field(default_factory=list)
    """Other origins that may be sent the credentials, if a card or a redirect names them."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.key_file and not self.cert_file:
            raise ValueError("key_file needs cert_file")
        if self.token_env and self.auth:
            raise ValueError("give token_env or auth, not both")
        if self.session_header is None and _AGENTCORE.search(self.endpoint or self.a2a):
            self.session_header = _AGENTCORE_SESSION
        return self

    def check(self) -> None:
        """Raise ConfigError unless every variable, file and module that is named can be used."""
        self.secret_headers()
        for key in ("ca_file", "cert_file", "key_file"):
            if (path := getattr(self, key)) and not path.is_file():
                raise ConfigError(f"{key}: there is no file {path}; create it or correct the path")
        if self.auth or self.ca_file or self.cert_file:
            # Only these settings need httpx, which is slow to import.
            from countermand.agents.a2a import credentials

            credentials.auth(self.auth)
            credentials.tls(*self.tls_files)

    @property
    def tls_files(self) -> tuple[Path | None, Path | None, Path | None]:
        return self.ca_file, self.cert_file, self.key_file

    @property
    def public_headers(self) -> dict[str, str]:
        return {
            name: value
            for name, value in self.headers.items()
            if not NAMES_A_VARIABLE.search(value)
        }

    @property
    def has_credentials(self) -> bool:
        named = self.token_env or self.api_key_env or self.auth or self.cert_file
        written = any(variables.secrets_in(*header) for header in self.headers.items())
        return bool(named or written or self.credentials) or self.headers != self.public_headers

    def scrubber(self, *others: Scrubber) -> Scrubber:
        scrub = Scrubber((), self.user.scrubber, *others)
        add_headers(scrub, self.headers, self.token_env, self.api_key_env)
        return scrub

    def secret_headers(self) -> dict[str, str]:
        """From the environment."""
        named = {name: self.headers[name] for name in self.headers.keys() - self.public_headers}
        headers = headers_from(named, self.token_env)
        if self.api_key_env:
            headers[self.api_key_header] = secret("api_key_env", self.api_key_env)
        return headers
