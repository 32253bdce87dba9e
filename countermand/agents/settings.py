"""The config that A2A agents and adapters share, and the entry of an adapter's agent."""

import os
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, SecretBytes, SecretStr

from countermand.agents.secrets import variables
from countermand.agents.secrets.scrubber import Scrubber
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


def add_settings(scrub: Scrubber, name: str, value: object) -> None:
    """Have it mask the secrets in an adapter's own settings, at any depth."""
    if isinstance(value, BaseModel | dict):
        for key, inner in dict(value).items():
            add_settings(scrub, str(key), inner)
    elif isinstance(value, list | tuple | set):
        for inner in value:
            add_settings(scrub, name, inner)
    elif isinstance(value, SecretStr):
        scrub.add([value.get_secret_value()])
    elif isinstance(value, SecretBytes):
        scrub.add([value.get_secret_value().decode(errors="replace")])
    elif isinstance(value, str) and name.endswith("_env"):
        scrub.add_variables(dict.fromkeys((name[:-4], value), os.environ.get(value)))
    elif value is not None:
        scrub.add(variables.secrets_in(name, str(value)))
