"""Each user's own credentials, from the function that an agent's `credentials` setting names."""

import asyncio
import copy
import functools
import inspect
import os
import pkgutil
import re
import sys
from collections.abc import Callable, Mapping
from typing import Any, Self

from pydantic import BaseModel, Field, PrivateAttr

from countermand.agents.secrets.scrubber import Scrubber
from countermand.model.errors import ConfigError, CountermandError
from countermand.model.values import Identity

_SECONDS = 10
_REMEMBERED = 32
_NAME = re.compile(r"[A-Za-z0-9_-]+")


class NoCredentials(CountermandError):
    """The provider gave none. Its own error is named but not quoted, for that may hold a secret."""


class UserCredentials:
    """Those of one identity, at one agent. With no provider, there are none."""

    def __init__(self, provider: str | None, identity: Identity, agent: str) -> None:
        self._provider = provider
        self._identity = identity
        self._agent = agent
        self.scrubber = Scrubber(latest=_REMEMBERED)
        """Knows those that were given of late, which an agent may echo."""
        self._loop = asyncio.get_running_loop() if provider else None

    async def get(self) -> dict[str, str]:
        """By header or by variable. From any thread, it asks the provider on the worker's loop."""
        if self._loop is None:
            return {}
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._ask(), self._loop))

    async def _ask(self) -> dict[str, str]:
        assert self._provider is not None
        provider, identity = _load(self._provider), self._identity
        arguments = (identity.principal, dict(identity.labels), self._agent)
        try:
            async with asyncio.timeout(_SECONDS):
                if inspect.iscoroutinefunction(provider):
                    given = await provider(*arguments)
                else:
                    given = await asyncio.to_thread(provider, *arguments)
        except Exception as error:
            raise self._refusal(f"raised {type(error).__name__}") from None
        if not (isinstance(given, Mapping) and given and all(map(_is_sendable, given.items()))):
            raise self._refusal("did not give a dict of names, each with one line of ASCII")
        self.scrubber.add_variables(given)
        return {name: value.strip() for name, value in given.items()}

    def _refusal(self, what: str) -> NoCredentials:
        who = repr(self._identity.principal) if self._identity.principal else "no principal"
        return NoCredentials(f"credentials: {self._provider} {what}, for {who}")


class CredentialSettings(BaseModel):
    """The part of its config entry that every kind of agent has."""

    credentials: str | None = Field(default=None, pattern=r"^[\w.]+:\w+$")
    """`module:name` of a function of the principal, the labels and the agent's name."""

    _user: UserCredentials = PrivateAttr(default=UserCredentials(None, Identity(), ""))

    @property
    def user(self) -> UserCredentials:
        return self._user

    def acting_for(self, identity: Identity, agent: str) -> Self:
        """A copy whose `user` is this identity. It needs a running loop."""
        bound = copy.copy(self)
        bound._user = UserCredentials(self.credentials, identity, agent)
        return bound

    def check_credentials(self) -> None:
        if self.credentials is not None:
            _load(self.credentials)


@functools.cache
def _load(target: str) -> Callable[..., Any]:
    provider: Callable[..., Any] = import_named("credentials", target)
    try:
        inspect.signature(provider).bind(None, {}, "")
    except (TypeError, ValueError):
        raise ConfigError(
            f"credentials: {target} must be a function of (principal, labels, agent)"
        ) from None
    return provider


def _is_sendable(pair: tuple[object, object]) -> bool:
    name, value = pair
    is_line = isinstance(value, str) and value.isascii() and value.strip().isprintable()
    return isinstance(name, str) and bool(_NAME.fullmatch(name) and is_line and str(value).strip())


def import_named(setting: str, target: str) -> Any:
    """`target` is `module:name`. An error is named but not quoted, for it may hold a secret."""
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        return pkgutil.resolve_name(target)
    except Exception as error:
        raise ConfigError(
            f"{setting}: loading {target} raised {type(error).__name__}; "
            "check that it can be imported from the worker's folder"
        ) from None
