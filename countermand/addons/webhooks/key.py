"""The key that encrypts a webhook's URL and credentials, so that Temporal may hold them."""

import base64
import contextlib
import hashlib
import os
import secrets
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

from temporalio.converter import DataConverter

from countermand.model.errors import ConfigError, Unavailable
from countermand.settings.config import Config
from countermand.settings.store import stores_of
from countermand.settings.store.users import SharedStore

if TYPE_CHECKING:
    from cryptography.fernet import MultiFernet

VARIABLE = "COUNTERMAND_WEBHOOK_KEY"
_SHORTEST = 32
_HOW = "a secret that every gateway and worker has, as from `openssl rand -hex 32`"


class WebhookKey:
    """The variable may list several, with commas. The first encrypts, and any decrypts."""

    def __init__(self, config: Config) -> None:
        self._config = config
        given = (each.strip() for each in os.environ.get(VARIABLE, "").split(","))
        self._keys = [key for key in (*given, config._webhook_key) if key]

    def __bool__(self) -> bool:
        return bool(self._keys)

    def check(self, converter: DataConverter) -> None:
        """Raise unless a webhook's secrets have a safe place."""
        if any(len(key) < _SHORTEST for key in self._keys):
            raise ConfigError(f"{VARIABLE} needs {_SHORTEST} characters or more; set it to {_HOW}")
        # A storage of the user's own may leave any payload in history.
        stores = stores_of(converter)
        if not (self._keys or (stores and isinstance(stores[-1], SharedStore))):
            raise self._config.error(
                ("gateway", "webhooks"),
                "with no `store`, a webhook's URL and credentials are kept in Temporal, and must "
                f"be encrypted; set {VARIABLE} to {_HOW}",
            )

    def encrypt(self, text: str) -> str:
        return self._cipher().encrypt(text.encode()).decode()

    def decrypt(self, text: str) -> str:
        from cryptography.fernet import InvalidToken

        with contextlib.suppress(InvalidToken):
            if self._keys:
                return self._cipher().decrypt(text).decode()
        raise Unavailable(f"{VARIABLE} lacks the key with which the webhook was encrypted")

    def _cipher(self) -> "MultiFernet":
        from cryptography.fernet import Fernet, MultiFernet

        hashes = (hashlib.sha256(os.fsencode(key)).digest() for key in self._keys)
        return MultiFernet([Fernet(base64.urlsafe_b64encode(each)) for each in hashes])


def keep_in(path: Path, config: Config) -> None:
    """For a gateway and a worker in one process: use the key in this file, made if need be."""
    if config.gateway.webhooks and not config.store.is_set and not path.exists():
        with tempfile.NamedTemporaryFile("w", dir=path.parent, delete=False) as draft:
            draft.write(secrets.token_hex(32))
        os.replace(draft.name, path)
    if path.exists():
        config._webhook_key = path.read_text().strip()
