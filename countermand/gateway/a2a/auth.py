"""Who a caller is: by a static key, by a JWT, or nobody."""

import asyncio
import hashlib
import os
from typing import Any

import jwt
from starlette.datastructures import Headers

from countermand.gateway.a2a.context import Caller, HttpError
from countermand.model.errors import clip
from countermand.model.text import plain
from countermand.settings.config import Config
from countermand.settings.gateway import principal

_SHARED = ["HS256", "HS384", "HS512"]
_PUBLIC = [f"{family}{bits}" for family in ("RS", "PS", "ES") for bits in (256, 384, 512)]
_SECRET_BYTES = 32
_LEEWAY = 30
_UNKNOWN = "the bearer token is not valid here; check it"


class Authenticator:
    """Making one reads the secrets, and raises ConfigError if any is missing."""

    def __init__(self, config: Config) -> None:
        self._settings = settings = config.gateway
        # Found by digest, so that the time of a look-up says nothing of any key.
        self._keys: dict[bytes, Caller] = {}
        for index, key in enumerate(settings.keys):
            at = ("gateway", "keys", index, "token_env")
            token = _secret(config, at, key.token_env)
            if not (token.isascii() and token.isprintable()):
                raise config.error(at, f"{key.token_env} must be one line of ASCII")
            if _digest(token) in self._keys:
                raise config.error(at, "another key has the same token; give each its own")
            self._keys[_digest(token)] = Caller(key.principal, frozenset(key.scopes))
        self._secret = self._jwks = None
        if settings.jwt and settings.jwt.secret_env:
            where = ("gateway", "jwt", "secret_env")
            self._secret = _secret(config, where, settings.jwt.secret_env)
            if len(self._secret.encode()) < _SECRET_BYTES:
                raise config.error(where, f"the secret must have at least {_SECRET_BYTES} bytes")
        elif settings.jwt and settings.jwt.jwks_url:
            self._jwks = jwt.PyJWKClient(settings.jwt.jwks_url, timeout=5)

    async def identify(self, headers: Headers) -> Caller:
        if not self._settings.has_auth:
            name = headers.get("x-user-id", "").encode("latin-1").decode(errors="replace")
            alias = clip(plain(name.strip()), 200) or None
            return Caller(None, frozenset({"agents:read", "agents:run"}), alias)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise HttpError(401, "there is no token; send the header Authorization: Bearer TOKEN")
        if caller := self._keys.get(_digest(token)):
            return caller
        try:
            claims = await self._claims(token)
            return Caller(principal(claims["sub"]), _scopes(claims))
        except jwt.PyJWKClientConnectionError:
            raise HttpError(503, "the keys that sign tokens cannot be fetched; try again") from None
        except jwt.ExpiredSignatureError:
            raise HttpError(401, "the bearer token has expired; get a new one") from None
        except jwt.MissingRequiredClaimError as error:
            raise HttpError(401, f"the bearer token needs the claim {error.claim}") from None
        except (jwt.PyJWTError, ValueError, TypeError):
            raise HttpError(401, _UNKNOWN) from None

    async def _claims(self, token: str) -> dict[str, Any]:
        if (settings := self._settings.jwt) is None:
            raise HttpError(401, _UNKNOWN)
        key: Any = self._secret
        if self._jwks is not None:
            key = (await asyncio.to_thread(self._jwks.get_signing_key_from_jwt, token)).key
        return jwt.decode(
            token,
            key,
            algorithms=_SHARED if self._jwks is None else [*_PUBLIC, "EdDSA"],
            audience=settings.audience,
            issuer=settings.issuer,
            leeway=_LEEWAY,
            options={"require": ["exp", "sub"]},
        )


def _scopes(claims: dict[str, Any]) -> frozenset[str]:
    """Issuers differ in the name of this claim, and in whether it is a list."""
    scopes = claims.get("scope") or claims.get("scp") or claims.get("scopes")
    if isinstance(scopes, str):
        return frozenset(scopes.split())
    return frozenset(map(str, scopes) if isinstance(scopes, list) else ())


def _secret(config: Config, at: tuple[str | int, ...], variable: str) -> str:
    if not (value := os.environ.get(variable, "").strip()):
        raise config.error(at, f"the variable {variable} is not set; export it")
    return value


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
