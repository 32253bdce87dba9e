"""The config that A2A agents and adapters share, and the entry of an adapter's agent."""

from typing import Any, Literal

from pydantic import ConfigDict, Field

from countermand.agents.user_credentials import CredentialSettings
from countermand.model.durations import Seconds
from countermand.model.limits import SOURCE_BYTES


class RemoteSettings(CredentialSettings):
    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    lost_send: Literal["look-up", "resend"] = "look-up"
    look_up_for: Seconds = 10
    """How long to look for the task of a send whose reply was lost."""
    patience: Seconds = 300
    """How long the agent may give no usable answer about a task before the child fails."""
    max_bytes: int = Field(default=SOURCE_BYTES, gt=0, le=SOURCE_BYTES)
    """The most that one reply, one event, or the output of one task may take."""


class AdapterSettings(RemoteSettings):
    """Only a worker has the adapter, so only a worker can check `options`."""

    kind: str
    options: dict[str, Any] = Field(default_factory=dict, repr=False)
    patience: Seconds = 60
    timeout: Seconds = Field(default=30, gt=0)
    """For one call of the adapter's."""

    def check(self) -> None:
        pass
