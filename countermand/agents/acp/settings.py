"""The config entry of one ACP agent."""

import os
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from countermand.model.durations import Seconds
from countermand.model.errors import ConfigError

# Without these an ordinary command finds neither its interpreter nor its own settings.
_BASICS = ("PATH", "HOME")

_Name = Annotated[str, Field(pattern=r"^[A-Za-z_][A-Za-z0-9_]*$")]
_Text = Annotated[str, Field(pattern=r"^[^\x00]*$")]


class ACPSettings(BaseModel):
    """How to run an agent, and what it may have and do."""

    model_config = ConfigDict(extra="forbid", coerce_numbers_to_str=True, hide_input_in_errors=True)

    acp: list[_Text]
    """The command and its arguments. No shell reads them."""
    permissions: Literal["allow", "deny", "ask"] = "ask"
    env: dict[_Name, _Text | None] = Field(default_factory=dict)
    """Variables to set. Null withholds `PATH` or `HOME`."""
    pass_env: list[_Name] = Field(default_factory=list)
    """Variables to copy from the worker. Their values are treated as secrets."""
    version: Literal[1, 2] | None = None
    """The protocol version. By default it is negotiated."""
    lost_send: Literal["report", "resend"] = "report"
    """Whether a prompt that was lost with its worker is sent again, once its processes are gone."""
    start_timeout: Annotated[Seconds, Field(gt=0)] = 60
    """How long the agent may take to open a session."""
    cancel_timeout: Seconds = 10
    """How long the agent may take to confirm a cancel. A shorter grace shortens it."""

    @field_validator("acp", mode="before")
    @classmethod
    def _is_a_command(cls, command: object) -> object:
        if not isinstance(command, list | tuple) or not command or command[0] == "":
            raise ValueError("write the command as a list, such as [gemini, --acp]")
        return command

    def check(self) -> None:
        """Raise ConfigError if this worker lacks a variable that the agent is to get."""
        for name in self.pass_env:
            if name not in os.environ:
                raise ConfigError(
                    f"pass_env names {name}, which is not set; set it in the worker's "
                    "environment or take it off the list"
                )

    def environment(self) -> dict[str, str]:
        """All the variables that the agent gets."""
        self.check()
        chosen = {name: os.environ.get(name) for name in (*_BASICS, *self.pass_env)} | self.env
        return {name: value for name, value in chosen.items() if value is not None}
