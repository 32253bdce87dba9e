"""Who a caller is: by a static key, by a JWT, or nobody."""

import hashlib
import os
from typing import Any

import jwt
from starlette.datastructures import Headers

from countermand.gateway.callers import Caller, HttpError
from countermand.gateway.signing_keys import SigningKeys
from countermand.model.errors import clip
from countermand.model.text import plain
from countermand.settings.config import Config
from countermand.settings.gateway import JwtSettings, principal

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
            self._jwks = SigningKeys(settings.jwt.jwks_url)

    async def identify(self, headers: Headers) -> Caller:
        if not self._settings.has_auth:
            name = headers.get("x-user-id", "").encode("latin-1").decode(errors="replace")
            alias = clip(plain(name.strip()), 200) or None
            return Caller(alias=alias)
        scheme, _, token = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not (token := token.strip()):
            raise HttpError(401, "there is no token; send the header Authorization: Bearer TOKEN")
        if caller := self._keys.get(_digest(token)):
            return caller
        if (settings := self._settings.jwt) is None:
            raise HttpError(401, _UNKNOWN)
        try:
            claims = await self._claims(token, settings)
            return Caller(principal(claims["sub"]), _scopes(claims, settings.scope_prefix))
        except jwt.ExpiredSignatureError:
            raise HttpError(401, "the bearer token has expired; get a new one") from None
        except jwt.MissingRequiredClaimError as error:
            raise HttpError(401, f"the bearer token needs the claim {error.claim}") from None
        except (jwt.PyJWTError, ValueError, TypeError):
            raise HttpError(401, _UNKNOWN) from None

    async def _claims(self, token: str, settings: JwtSettings) -> dict[str, Any]:
        key: Any = self._secret if self._jwks is None else await self._jwks.find(token)
        claims = jwt.decode(
            token,
            key,
            algorithms=_SHARED if self._jwks is None else [*_PUBLIC, "EdDSA"],
            issuer=settings.issuer,
            leeway=_LEEWAY,
            options={"require": ["exp", "sub"], "verify_aud": False},
        )
        _check_audience(claims, settings.audience)
        # Entra ID signs the tokens of all its tenants with the same keys.
        if self._jwks is not None and "tid" in claims and settings.issuer is None:
            raise HttpError(401, "the bearer token may be any tenant's; set gateway.jwt.issuer")
        return claims


def _check_audience(claims: dict[str, Any], ours: str | list[str] | None) -> None:
    """Cognito's access tokens have no `aud`, and name their app in `client_id`."""
    if ours is None and not claims.get("aud"):
        return
    if not (named := claims.get("aud") or claims.get("client_id")):
        raise jwt.MissingRequiredClaimError("aud")
    if not any(each in _listed(ours) for each in _listed(named)):
        raise HttpError(401, "the bearer token is meant for another audience")


def _scopes(claims: dict[str, Any], prefix: str) -> frozenset[str]:
    """Issuers differ in the name of this claim, and in whether it is a list."""
    scopes = claims.get("scope") or claims.get("scp") or claims.get("scopes")
    granted = scopes.split() if isinstance(scopes, str) else _listed(scopes)
    granted += _listed(claims.get("roles"))
    return frozenset(each.removeprefix(prefix) for each in granted if each.startswith(prefix))


def _listed(claim: object) -> list[str]:
    values = claim if isinstance(claim, list) else [claim]
    return [each for each in values if isinstance(each, str)]


def _secret(config: Config, at: tuple[str | int, ...], variable: str) -> str:
    if not (value := os.environ.get(variable, "").strip()):
        raise config.error(at, f"the variable {variable} is not set; export it")
    return value


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode()).digest()
