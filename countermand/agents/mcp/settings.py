"""The config entry of one MCP server."""

import os
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from countermand.agents.mcp import variables
from countermand.agents.secrets.credentials import CredentialSettings
from countermand.agents.secrets.scrubber import Scrubber
from countermand.agents.settings import (
    AdapterSettings,
    HeaderName,
    HeaderValue,
    Variable,
    add_headers,
    checked_url,
    headers_from,
    secret,
)
from countermand.model.errors import ConfigError
from countermand.model.inputs.durations import Seconds
from countermand.model.inputs.urls import http_url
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
    env_file: Path | None = None
    cwd: Path | None = None
    token_env: Variable | None = None
    headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict)
    read_only: list[str] = Field(default_factory=list)
    """Tools that change nothing, and so need no evidence that they have stopped."""
    undo_after_error: list[str] = Field(default_factory=list)
    """Tools whose undo is safe however far the call got: after an error, a cancel or a loss."""
    unchanged_after_error: list[str] = Field(default_factory=list)
    """Tools that have changed nothing when they give an error."""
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
    ping_every: Seconds = 60
    """How often an old-era session over HTTP is pinged, lest it expire unused. 0 is never."""
    max_bytes: int = Field(default=SOURCE_BYTES, gt=0, le=SOURCE_BYTES)

    @field_validator("mcp", mode="before")
    @classmethod
    def _is_a_command_or_a_url(cls, given: object) -> object:
        if isinstance(given, str) and variables.has_any(given) and " " not in given:
            return given
        if isinstance(given, str) and "://" in given:
            try:
                return checked_url(given)
            except ValueError as error:
                advice = ", or write ${env:NAME} in the secret's place" * bool(http_url(given))
                raise ValueError(f"{error}{advice}") from None
        if not isinstance(given, list | tuple) or not given or given[0] == "":
            raise ValueError("give a URL, or a command as a list, such as [uvx, mcp-server-git]")
        return given

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if isinstance(self.mcp, str) and (self.env or self.pass_env or self.env_file or self.cwd):
            raise ValueError("env, pass_env, env_file and cwd go with a command, not with a URL")
        if isinstance(self.mcp, list) and (self.headers or self.token_env):
            raise ValueError("headers and token_env go with a URL, not with a command")
        return self

    @property
    def is_a_command(self) -> bool:
        return isinstance(self.mcp, list)

    def command(self) -> list[str]:
        is_a_script = any(word in ("-c", "-lc", "-ec") for word in self.mcp)
        return [variables.filled("mcp", word, is_a_script) for word in self.mcp]

    def url(self) -> str:
        if http_url(url := variables.filled("mcp", str(self.mcp))) is None:
            raise ConfigError("mcp: with its variables filled in, this is not an http or https URL")
        return url

    def folder(self) -> str:
        if not os.path.isdir(folder := self.cwd or os.curdir):
            raise ConfigError(f"cwd: there is no folder {folder}")
        return str(folder)

    def check(self) -> None:
        """Raise ConfigError unless this worker has the SDK, and every variable that is named."""
        self.check_extra()
        for name in self.pass_env:
            if name not in os.environ:
                raise ConfigError(f"pass_env: {name} is not set; export it or take it off the list")
        needs = (self.command, self.folder, self.environment) if self.is_a_command else (self.url,)
        for need in (*needs, self.all_headers):
            need()

    def check_extra(self) -> None:
        if find_spec("mcp_types") is None:
            raise ConfigError("mcp: this needs version 2 of the SDK; install countermand[mcp]")

    def scrubber(self) -> Scrubber:
        scrub = Scrubber((), self.user.scrubber)
        scrub.add_variables({name: os.environ.get(name) for name in self.pass_env})
        with suppress(ConfigError):
            scrub.add_variables(self._from_file())
        words = self.mcp if isinstance(self.mcp, list) else [self.mcp]
        for key, text in [*self.env.items(), *self.headers.items(), *(("", w) for w in words)]:
            if not (named := variables.names_in(text)) and key:
                scrub.add_variables({key: text}, written=True)
            for name in named:
                scrub.add_variables(dict.fromkeys((key, name), os.environ.get(name)))
        add_headers(scrub, {}, self.token_env)
        return scrub

    def all_headers(self) -> dict[str, str]:
        for text in self.headers.values():
            for name in filter(os.environ.get, variables.names_in(text)):
                secret("headers", name)
        filled = {
            key: variables.filled("headers", text).strip() for key, text in self.headers.items()
        }
        return filled | headers_from({}, self.token_env)

    def environment(self) -> dict[str, str]:
        """All the variables that the command gets."""
        copied = ("PATH", "HOME", *self.pass_env)
        own = {name: variables.filled("env", text) for name, text in self.env.items()}
        inherited = {name: os.environ[name] for name in copied if name in os.environ}
        return inherited | self._from_file() | own

    def _from_file(self) -> dict[str, str]:
        return variables.from_file(self.env_file) if self.env_file else {}

    def for_adapter(self) -> AdapterSettings:
        return AdapterSettings(
            kind="mcp", timeout=self.start_timeout + 10, look_up_for=1, max_bytes=self.max_bytes
        )
