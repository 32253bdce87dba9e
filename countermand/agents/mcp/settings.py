"""The config entry of one MCP server."""

import os
from importlib.util import find_spec
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from countermand.agents.http_settings import (
    HeaderName,
    HeaderValue,
    Variable,
    add_headers,
    checked_url,
    headers_from,
)
from countermand.agents.secrets.scrubber import Scrubber
from countermand.agents.settings import AdapterSettings
from countermand.agents.user_credentials import CredentialSettings
from countermand.model.durations import Seconds
from countermand.model.errors import ConfigError
from countermand.model.limits import SOURCE_BYTES

_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class MCPSettings(CredentialSettings):
    """Where a server is. It holds the names of secrets, never their values."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True)

    mcp: list[_Text] | str
    """A command with its arguments, for stdio, or a URL, for streamable HTTP."""
    env: dict[Variable, _Text] = Field(default_factory=dict)
    pass_env: list[Variable] = Field(default_factory=list)
    """Variables to copy from the worker."""
    token_env: Variable | None = None
    headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict)
    read_only: list[str] = Field(default_factory=list)
    """Tools that change nothing, and so need no evidence that they have stopped."""
    undo_after_error: list[str] = Field(default_factory=list)
    """Tools whose undo is safe even after the server has answered the call with an error."""
    stateless: bool = False
    """The server keeps nothing in its process or its session, so runs can share those."""
    spares: int = Field(default=1, ge=0, le=100)
    """How many processes are started ahead of the runs that will have them."""
    keep_session: Seconds = 600
    """How long a session is kept for an undo that its run has left to the follow-up."""
    trust_cancelled: bool = False
    """An old-era task that reads `cancelled` has stopped."""
    version: Literal["2025-11-25", "2026-07-28"] | None = None
    """The protocol's era. By default, the newest that the server has."""
    start_timeout: Annotated[Seconds, Field(gt=0)] = 60
    cancel_timeout: Seconds = 5
    """How long the server may take to show that a call has stopped."""
    patience: Seconds = 60
    """How long the server may give no answer about a task."""
    max_bytes: int = Field(default=SOURCE_BYTES, gt=0, le=SOURCE_BYTES)

    @field_validator("mcp", mode="before")
    @classmethod
    def _is_a_command_or_a_url(cls, given: object) -> object:
        if isinstance(given, str) and "://" in given:
            return checked_url(given)
        if not isinstance(given, list | tuple) or not given or given[0] == "":
            raise ValueError("give a URL, or a command as a list, such as [uvx, mcp-server-git]")
        return given

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if isinstance(self.mcp, str) and (self.env or self.pass_env):
            raise ValueError("env and pass_env go with a command, not with a URL")
        if isinstance(self.mcp, list) and (self.headers or self.token_env):
            raise ValueError("headers and token_env go with a URL, not with a command")
        return self

    @property
    def is_a_command(self) -> bool:
        return isinstance(self.mcp, list)

    def command(self) -> list[str]:
        return list(self.mcp)

    def url(self) -> str:
        return str(self.mcp)

    def folder(self) -> str:
        return os.curdir

    def check(self) -> None:
        """Raise ConfigError unless this worker has the SDK, and every variable that is named."""
        self.check_extra()
        for name in self.pass_env:
            if name not in os.environ:
                raise ConfigError(f"pass_env: {name} is not set; export it or take it off the list")
        self.all_headers()

    def check_extra(self) -> None:
        if find_spec("mcp_types") is None:
            raise ConfigError("mcp: this needs version 2 of the SDK; install countermand[mcp]")

    def scrubber(self) -> Scrubber:
        scrub = Scrubber((), self.user.scrubber)
        scrub.add_variables({name: os.environ.get(name) for name in self.pass_env})
        scrub.add_variables(self.env, written=True)
        add_headers(scrub, self.headers, self.token_env)
        return scrub

    def all_headers(self) -> dict[str, str]:
        return headers_from(self.headers, self.token_env)

    def environment(self) -> dict[str, str]:
        """All the variables that the command gets."""
        copied = ("PATH", "HOME", *self.pass_env)
        return {name: os.environ[name] for name in copied if name in os.environ} | self.env

    def for_adapter(self) -> AdapterSettings:
        return AdapterSettings(
            kind="mcp", timeout=self.start_timeout + 10, look_up_for=1, max_bytes=self.max_bytes
        )
