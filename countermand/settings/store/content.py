"""What every kind of store does: it keeps values under their hashes, for Temporal's SDK."""

import asyncio
import copy
import hashlib
import re
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol, Self, TypeVar

from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import (
    StorageDriver,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
)
from temporalio.service import ServiceClient

from countermand.model import limits
from countermand.model.errors import Lost, Unavailable, describe
from countermand.settings.store.recent import Recent

T = TypeVar("T")
R = TypeVar("R")

Area = Literal["", "set-aside", "namespaces"]
"""Values are in the first. A clean-up moves them to the second before it removes them."""
DIGEST = re.compile("[0-9a-f]{64}")
_AT_ONCE = 4


@dataclass(frozen=True)
class Stored:
    name: str
    size: int
    written: float

    @property
    def digest(self) -> str | None:
        """Of the value that this is, or is a piece of. None for a stranger's file."""
        found = re.fullmatch(rf"({DIGEST.pattern})(/\d+)?", self.name)
        return found[1] if found else None


@dataclass(frozen=True)
class Namespace:
    """The namespace whose payloads a store takes."""

    name: str
    service: ServiceClient

    async def client(self) -> Client:
        """One with no codec, store or interceptor."""
        return Client(self.service, namespace=self.name)


class Source(Protocol):
    """A Namespace, or something that connects to one when it is first asked."""

    async def client(self) -> Client: ...


class ContentStore(StorageDriver):
    """Keeps each value under its SHA-256, so a write can be repeated and a read checked."""

    def __init__(self) -> None:
        self.recent = Recent()
        self._missing_since: dict[str, float] = {}
        self._namespace: Source | None = None

    @property
    def namespace(self) -> Source:
        if self._namespace is None:
            raise Unavailable("this data converter belongs to no Temporal client")
        return self._namespace

    def used_from(self, namespace: Source) -> Self:
        if namespace == self._namespace:
            return self
        store = copy.copy(self)
        store._namespace = namespace
        return store

    async def put(self, name: str, content: bytes, area: Area = "") -> None:
        raise NotImplementedError

    async def get(self, name: str, area: Area = "") -> bytes:
        raise NotImplementedError

    async def contents(self, area: Area) -> list[Stored]:
        raise NotImplementedError

    async def move(self, name: str, source: Area, target: Area) -> None:
        """It is in one area or the other throughout, and counts as written now."""
        raise NotImplementedError

    async def delete(self, name: str, area: Area) -> None:
        raise NotImplementedError

    def is_missing(self, error: Exception) -> bool:
        return isinstance(error, FileNotFoundError)

    def advice(self, error: Exception) -> str:
        """What to add to the message of a read that failed so."""
        return ""

    async def store(
        self, context: StorageDriverStoreContext, payloads: Sequence[Payload]
    ) -> list[StorageDriverClaim]:
        digests = [await self.write(p.SerializeToString(deterministic=True)) for p in payloads]
        return [StorageDriverClaim(self.claim({"sha256": digest})) for digest in digests]

    async def retrieve(
        self, context: StorageDriverRetrieveContext, claims: Sequence[StorageDriverClaim]
    ) -> list[Payload]:
        digests = [claim.claim_data.get("sha256", "") for claim in claims]
        return [Payload.FromString(await self.read(digest)) for digest in digests]

    def claim(self, data: dict[str, str]) -> dict[str, str]:
        return data

    async def write(self, content: bytes) -> str:
        """Gives the digest by which to `read` it."""
        digest = hashlib.sha256(content).hexdigest()
        try:
            await self.keep(digest, content)
        except Exception as error:
            raise Unavailable(f"cannot write to {self}: {describe(error)}") from None
        return digest

    async def keep(self, digest: str, content: bytes) -> None:
        await self.put(digest, content)

    async def find(self, digest: str) -> bytes:
        return await self._from_any_area(digest)

    async def discard(self, digest: str) -> None:
        """Remove at once a small value that has only ever had one holder."""
        for area in ("", "set-aside", ""):
            await self.delete(digest, area)

    async def _from_any_area(self, name: str) -> bytes:
        """Wherever it is. A clean-up may put it back between the first look and the second."""
        for area in ("", "set-aside"):
            try:
                return await self.get(name, area)
            except Exception as error:
                if not self.is_missing(error):
                    raise
        return await self.get(name)

    async def read(self, digest: str) -> bytes:
        if not DIGEST.fullmatch(digest):
            raise Unavailable(f"a reference into {self} is malformed")
        try:
            content = await self.find(digest)
        except Exception as error:
            raise self._unreadable(digest, error) from None
        if digest in self._missing_since:
            self._missing_since.clear()  # The store is back.
        if hashlib.sha256(content).hexdigest() != digest:
            raise Lost(f"{digest} in {self} is damaged; restore it from a backup")
        return content

    def _unreadable(self, digest: str, error: Exception) -> Unavailable:
        message = f"cannot read from {self}: {describe(error)}{self.advice(error)}"
        if not self.is_missing(error):
            return Unavailable(message)
        lost, now = Lost(message), time.monotonic()
        lost.may_return = now - self._missing_since.setdefault(digest, now) < limits.STORE_WAIT
        return lost


async def for_each(items: Sequence[T], call: Callable[[T], Awaitable[R]]) -> list[R]:
    pending, results = enumerate(items), dict[int, R]()

    async def work() -> None:
        for number, item in pending:
            results[number] = await call(item)

    tasks = [asyncio.create_task(work()) for _ in items[:_AT_ONCE]]
    try:
        await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
    return [results[number] for number in range(len(items))]
