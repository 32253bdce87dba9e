"""An issuer's published keys, kept so that tokens can be checked while it cannot be reached.

They are fetched again after 5 minutes, and when a token names a new one, but at most once in 10 s.
If that fails the old ones serve for 24 hours, and only a token with an unknown key gets a 503.
"""

import asyncio
import logging
import math
import time
from typing import Any

import jwt

from countermand.gateway.callers import HttpError
from countermand.model.errors import describe

FRESH = 300.0
"""Seconds after which the keys are fetched again, so that a withdrawn one stops working."""
KEPT = 86400.0
"""Seconds for which they are relied on while they cannot be."""
PAUSE = 10.0
"""Seconds between fetches, however many tokens name a key that is not known."""

logger = logging.getLogger(__name__)


class SigningKeys:
    def __init__(self, url: str) -> None:
        self._issuer = jwt.PyJWKClient(url, cache_jwk_set=False, timeout=5)
        self._keys: dict[str | None, Any] = {}
        self._fetched = self._tried = -math.inf
        self._fetching: asyncio.Task[None] | None = None

    async def find(self, token: str) -> Any:
        """The key that the token names. Raises PyJWTError if the issuer has no such key."""
        id = jwt.get_unverified_header(token).get("kid")
        if not self._has(id, FRESH):
            if self._fetching is None and time.monotonic() - self._tried >= PAUSE:
                self._fetching = asyncio.create_task(self._fetch())
            # In an outage each fetch may take its whole time-out, which a known key need not await.
            if self._fetching and not (self._in_outage and self._has(id, KEPT)):
                await asyncio.shield(self._fetching)
        if self._has(id, KEPT):
            return self._keys[id]
        if self._in_outage:
            raise HttpError(503, "the keys that sign tokens cannot be fetched; try again")
        raise jwt.InvalidTokenError

    @property
    def _in_outage(self) -> bool:
        return self._tried > self._fetched

    def _has(self, id: str | None, age: float) -> bool:
        return id in self._keys and time.monotonic() - self._fetched < age

    async def _fetch(self) -> None:
        try:
            found = await asyncio.to_thread(self._issuer.get_signing_keys)
        except Exception as error:  # A proxy's error page is as much an outage as no reply.
            self._tried = time.monotonic()
            logger.warning(f"cannot fetch gateway.jwt.jwks_url: {describe(error)}")
        else:
            self._keys = {each.key_id: each.key for each in found}
            self._fetched = self._tried = time.monotonic()
        finally:
            self._fetching = None
