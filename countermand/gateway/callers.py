"""Who is asking, what they may do, and which delegations they are offered."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from countermand.builtin.fanout.delegation import fanout
from countermand.saga.delegation import Delegation
from countermand.settings.gateway import GatewaySettings, Scope


class HttpError(Exception):
    """An error that needs an HTTP status of its own, which the SDK's errors cannot have."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


@dataclass(frozen=True)
class Caller:
    """With no `principal` it is anonymous, and `alias` is who it says that it is."""

    principal: str | None
    scopes: frozenset[str]
    alias: str | None = None

    @property
    def is_admin(self) -> bool:
        return "agents:admin" in self.scopes

    def has(self, scope: Scope) -> bool:
        return scope in self.scopes or self.is_admin

    def need(self, scope: Scope) -> None:
        if not self.has(scope):
            raise HttpError(403, f"this needs the scope {scope}; use a token that has it")

    def may_see(self, owner: str | None) -> bool:
        return self.is_admin or owner == self.principal


def offered(
    delegations: Iterable[Delegation[Any, Any]], settings: GatewaySettings
) -> dict[str, Delegation[Any, Any]]:
    # Importing `fanout` into a module, to use it as a child, does not expose it.
    own = {each.name: each for each in delegations if each is not fanout}
    return ({fanout.name: fanout} if settings.fanout else {}) | own
