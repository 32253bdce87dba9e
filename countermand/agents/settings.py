"""What the config entries of agents share: limits, URLs, headers and the names of secrets."""

import os
import re
from typing import Annotated, Any, Literal
from urllib.parse import parse_qs

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, SecretBytes, SecretStr

from countermand.agents.secrets import variables
from countermand.agents.secrets.credentials import CredentialSettings
from countermand.agents.secrets.scrubber import Scrubber
from countermand.model.errors import ConfigError
from countermand.model.inputs.durations import Seconds
from countermand.model.inputs.urls import http_url
from countermand.model.limits import SOURCE_BYTES

NAMES_A_VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")

_SECRET_NAME = re.compile("key|token|secret|password|^sig|^code$", re.IGNORECASE)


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


def checked_url(text: str) -> str:
    if (url := http_url(text)) is None:
        raise ValueError("must be an http or https URL, such as http://127.0.0.1:9001")
    has_secret = any(_SECRET_NAME.search(name) for name in parse_qs(url.query))
    if "@" in url.netloc or url.fragment or has_secret:
        raise ValueError(
            "must have no user, password, key or fragment; "
            "give secrets with token_env, api_key_env, headers or auth"
        )
    return text


def _variable(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
        raise ValueError("must be the name of an environment variable, not the secret itself")
    return name


def _header_value(text: str) -> str:
    if not (text.isascii() and text.isprintable()):
        raise ValueError("a header's value must be one line of ASCII; look for a pasted character")
    return text


Url = Annotated[str, AfterValidator(checked_url)]
Variable = Annotated[str, AfterValidator(_variable)]
HeaderName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$")]
HeaderValue = Annotated[str, Field(coerce_numbers_to_str=True), AfterValidator(_header_value)]


def headers_from(headers: dict[str, str], token_env: str | None) -> dict[str, str]:
    """With the values of the variables that they name, and the bearer token."""
    filled = {
        name: NAMES_A_VARIABLE.sub(lambda found: secret("headers", found[1]), value)
        for name, value in headers.items()
    }
    if token_env:
        filled["Authorization"] = "Bearer " + secret("token_env", token_env)
    return filled


def add_headers(scrub: Scrubber, headers: dict[str, str], *tokens: str | None) -> None:
    """Have it mask the secrets among `headers`, and the variables called `tokens`."""
    scrub.add(os.environ.get(name, "") for name in tokens if name)
    for header, value in headers.items():
        if not (named := NAMES_A_VARIABLE.findall(value)):
            scrub.add_variables({header: value}, written=True)
        for name in named:
            scrub.add_variables(dict.fromkeys((header, name), os.environ.get(name)))


def secret(key: str, variable: str) -> str:
    value = os.environ.get(variable, "").strip()
    if not value:
        raise ConfigError(f"{key}: the variable {variable} is not set; export it or remove {key}")
    if not (value.isascii() and value.isprintable()):
        raise ConfigError(f"{key}: {variable} cannot go in a header; make it one line of ASCII")
    return value
