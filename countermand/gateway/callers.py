"""Who is asking, what they may do, and what they may be told of an error."""

import logging
from dataclasses import dataclass

from countermand.client.rpc import is_outage
from countermand.model.errors import describe
from countermand.settings.gateway import Scope

logger = logging.getLogger(__name__)

UNEXPECTED = "the gateway failed; its log has the cause"


class HttpError(Exception):
    """An error that needs an HTTP status of its own, which the SDKs' errors cannot have."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status

    @property
    def headers(self) -> dict[str, str]:
        if self.status == 401:
            return {"WWW-Authenticate": "Bearer"}
        return {"Retry-After": "1"} if self.status in (429, 503) else {}


def masked(error: Exception, after_outage: str = "") -> HttpError:
    """What a caller is told in place of this error, whose text may hold an address or a secret."""
    if isinstance(error, HttpError):
        return error
    if is_outage(error):
        logger.warning("a request failed: %s", describe(error))
        return HttpError(503, f"Temporal or the store cannot be reached{after_outage}")
    logger.error("a request failed", exc_info=error)
    return HttpError(500, UNEXPECTED)


@dataclass(frozen=True)
class Caller:
    """With no `principal` it is anonymous, and `alias` is who it says that it is."""

    principal: str | None = None
    scopes: frozenset[str] = frozenset({"agents:read", "agents:run"})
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

    def by(self, claimed: str | None = None) -> str:
        """For the audit trail. Nothing that an authenticated caller claims can change it."""
        return self.principal or self.alias or claimed or "anonymous"
