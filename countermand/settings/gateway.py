"""The config of the gateway. It holds the names of secrets, never their values."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, field_validator, model_validator

from countermand.agents.settings import Variable
from countermand.model import limits
from countermand.model.inputs.durations import Seconds
from countermand.model.inputs.urls import http_url
from countermand.model.messages import WhenBusy

Scope = Literal["agents:read", "agents:run", "agents:admin"]


def _url(text: str) -> str:
    url = http_url(text)
    if url is None or "*" in text or "@" in url.netloc:
        raise ValueError("must be an http or https URL with no user, password or wildcard")
    return text


def _base(text: str) -> str:
    if "?" in text or "#" in text:
        raise ValueError("must have no query or fragment")
    return text.rstrip("/")


def principal(name: str) -> str:
    if not (name.strip() and len(name) <= 200 and name.isprintable()):
        raise ValueError("must be 1 to 200 printable characters")
    return name


def _in_a_scope(text: str) -> str:
    if odd := next((each for each in text if not "!" <= each <= "~"), None):
        raise ValueError(f"no scope can have the character {odd!a}, so no token would match")
    return text


Url = Annotated[str, AfterValidator(_url)]
BaseUrl = Annotated[Url, AfterValidator(_base)]


class _Section(BaseModel):
    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True)


class Key(_Section):
    principal: Annotated[str, AfterValidator(principal)]
    token_env: Variable
    scopes: list[Scope] = Field(default=["agents:run", "agents:read"], min_length=1)


class JwtSettings(_Section):
    secret_env: Variable | None = None
    jwks_url: Url | None = None
    issuer: str | None = None
    audience: str | list[str] | None = None
    scope_prefix: Annotated[str, AfterValidator(_in_a_scope)] = ""
    """What the issuer puts before each of our scopes, as Cognito does its resource server's id."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        if (self.secret_env is None) == (self.jwks_url is None):
            raise ValueError("give either secret_env or jwks_url")
        if self.jwks_url and not self.audience:
            raise ValueError("jwks_url needs audience, or tokens meant for others would be taken")
        return self


class GatewaySettings(_Section):
    url: BaseUrl | None = None
    """Where callers reach the gateway, for its cards. By default, where each request was sent."""
    origins: list[BaseUrl] = Field(default_factory=list)
    """The web pages that may call it, beside those of this machine and of `url`."""
    keys: list[Key] = Field(default_factory=list)
    jwt: JwtSettings | None = None
    fanout: bool = False
    """Whether callers may send any message to any configured agent."""
    webhooks: list[BaseUrl] = Field(default_factory=list)
    """A webhook must be at or below one of these."""
    max_body_bytes: int = Field(default=limits.MIB, ge=1024, le=64 * limits.MIB)
    max_streams: int = Field(default=500, ge=1)
    """Streams and blocking sends that are open at once."""
    mcp_wait: Seconds = 30
    """How long an MCP call waits for its run. Many hosts give up on a call after a minute."""
    mcp_calls_per_minute: int = Field(default=1200, ge=1)
    """For each principal at each gateway. A cancel and a form's answer are always taken."""
    on_disconnect: Literal["cancel", "continue"] = "cancel"
    """What becomes of a chat's run when its last stream is dropped."""
    reattach_within: Seconds = 3
    """How long a page has to attach again before that cancel."""
    when_busy: WhenBusy = "queue"
    """For a chat's message that comes while a run of its conversation is open."""

    @property
    def has_auth(self) -> bool:
        return bool(self.keys or self.jwt)

    @field_validator("keys", "origins", "webhooks", mode="before")
    @classmethod
    def _none_left(cls, entries: object) -> object:
        return [] if entries is None else entries  # All have been commented out.
