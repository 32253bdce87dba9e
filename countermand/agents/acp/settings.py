"""The config entry of one ACP agent."""

import os
from typing import Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from countermand.agents.secrets.credentials import CredentialSettings
from countermand.agents.secrets.scrubber import Scrubber
from countermand.agents.settings import add_headers
from countermand.model.errors import ConfigError
from countermand.model.inputs.durations import Seconds
from countermand.model.inputs.urls import http_url

# Without these an ordinary command finds neither its interpreter nor its own settings.
_BASICS = ("PATH", "HOME")

_Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class MCPServer(BaseModel):
    """A server that the agent is to use: a `command` that it starts, or a `url` that it calls."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    command: _Text | None = None
    args: list[_Text] = Field(default_factory=list)
    env: dict[_Name, _Text] = Field(default_factory=dict)
    pass_env: list[_Name] = Field(default_factory=list)

    url: str | None = None
    headers: dict[str, str] = Field(default_factory=dict)
    headers_env: dict[str, _Name] = Field(default_factory=dict)
    """For each secret header, the worker's variable that holds its value."""
    token_env: _Name | None = None
    """The worker's variable that holds a bearer token."""

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> Self:
        if bool(self.command) == bool(self.url):
            raise ValueError("give an MCP server either a command or a url")
        if self.url and (self.args or self.env or self.pass_env):
            raise ValueError("args, env and pass_env go with a command, not with a url")
        if self.command and (self.headers or self.headers_env or self.token_env):
            raise ValueError("headers, headers_env and token_env go with a url, not with a command")
        if self.url and http_url(self.url) is None:
            raise ValueError("url must be an http or https URL, such as http://127.0.0.1:9001/mcp")
        return self

    @property
    def secret_variables(self) -> list[str]:
        return [*self.pass_env, *self.headers_env.values(), *filter(None, [self.token_env])]


class ACPSettings(CredentialSettings):
    """How to run an agent, and what it may have and do."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True)

    acp: list[_Text]
    """The command and its arguments. No shell reads them."""
    permissions: Literal["allow", "deny", "ask"] = "ask"
    env: dict[_Name, _Text | None] = Field(default_factory=dict)
    """Variables to set. Null withholds `PATH` or `HOME`."""
    pass_env: list[_Name] = Field(default_factory=list)
    """Variables to copy from the worker."""
    auth_method: _Text | None = None
    """How to authenticate. By default, with an API key, and only if the agent asks."""
    mcp_servers: dict[str, MCPServer] = Field(default_factory=dict)
    version: Literal[1, 2] | None = None
    """The protocol version. By default it is negotiated."""
    lost_send: Literal["report", "resend"] = "report"
    """Whether a prompt that was lost with its worker is sent again, once its processes are gone."""
    start_timeout: Annotated[Seconds, Field(gt=0)] = 60
    """How long the agent may take to open a session."""
    cancel_timeout: Seconds = 10
    """How long the agent may take to confirm a cancel. A shorter grace shortens it."""
    late_output: Seconds = 0.5
    """How long to wait for more of the agent's message after the end of its turn."""

    @field_validator("acp", mode="before")
    @classmethod
    def _is_a_command(cls, command: object) -> object:
        if not isinstance(command, list | tuple) or not command or command[0] == "":
            raise ValueError("write the command as a list, such as [gemini, --acp]")
        return command

    def check(self) -> None:
        """Raise ConfigError if this worker lacks a variable that the agent is to get."""
        for setting, names in self._secret_variables().items():
            for name in names:
                if name not in os.environ:
                    raise ConfigError(
                        f"{setting} names {name}, which is not set; set it in the worker's "
                        "environment or take it off the list"
                    )

    def scrubber(self) -> Scrubber:
        scrub, servers = Scrubber((), self.user.scrubber), self.mcp_servers.values()
        givers: list[ACPSettings | MCPServer] = [self, *servers]
        for each in givers:
            scrub.add_variables({name: os.environ.get(name) for name in each.pass_env})
            scrub.add_variables(each.env, written=True)
        for server in servers:
            add_headers(scrub, server.headers, server.token_env, *server.headers_env.values())
        return scrub

    def _secret_variables(self) -> dict[str, list[str]]:
        servers = self.mcp_servers.items()
        theirs = {f"mcp_servers.{name}": server.secret_variables for name, server in servers}
        return {"pass_env": self.pass_env, **theirs}

    def environment(self) -> dict[str, str]:
        """All the variables that the agent gets."""
        self.check()
        chosen = {name: os.environ.get(name) for name in (*_BASICS, *self.pass_env)} | self.env
        return {name: value for name, value in chosen.items() if value is not None}
