"""URLs, headers and the names of secrets, in the config of an agent that is reached by HTTP."""

import os
import re
from typing import Annotated
from urllib.parse import parse_qs

from pydantic import AfterValidator, Field

from countermand.agents.secrets.scrubber import Scrubber
from countermand.model.errors import ConfigError
from countermand.model.urls import http_url

NAMES_A_VARIABLE = re.compile(r"\$\{([A-Za-z_][A-Za-z0-9_]*)\}")

_SECRET_NAME = re.compile("key|token|secret|password|^sig|^code$", re.IGNORECASE)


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
