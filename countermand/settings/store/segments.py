"""Stores a value that mostly repeats earlier ones, such as a conversation, for what is new in it.

The value is cut into long segments. One that keeps coming back is compressed and stored under its
hash, once. Any other is cut into short segments, which are treated the same way. What is left is
new, and goes into the reference, with the list of the stored segments. So the end of a conversation
is in history for a turn or two, then in a short segment, and then in a long one, which keeps the
list short.

What a process remembers only decides what it stores. A reference says all that a reader needs.
"""

import asyncio
import base64
import hashlib
import json
import threading
import time
import zlib
from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Self, TypeVar

from temporalio.api.common.v1 import Payload
from temporalio.converter import (
    StorageDriver,
    StorageDriverClaim,
    StorageDriverRetrieveContext,
    StorageDriverStoreContext,
)

from countermand.model import limits
from countermand.model.errors import Unavailable
from countermand.settings.store import cuts
from countermand.settings.store.content import ContentStore, for_each

T = TypeVar("T")

SUFFIX = ".segments"
"""After the name of the store that has them, in a reference."""
TRUSTED_SECONDS = 15 * 60
"""A segment is written again if it is used this long after its last write. A clean-up may have set
it aside meanwhile, but the one that removes it begins an hour later at the least, and by then finds
the new reference."""
_RECIPE = "recipe"
_SIGHTINGS = 3
"""A segment is stored when it is in this many values. Each one stored is a write, or an Action."""
_MOST_NEW = 80 * 1024
"""In base64, this still makes a reference that is smaller than a large value."""
_REMEMBERED = 50_000


@dataclass
class Recipe:
    parts: list[str | bytes]
    """In order: the digest of a stored segment, or the bytes themselves. The first is the payload
    without its data, whose length would otherwise make the first segment of each value new."""

    @classmethod
    def of(cls, claim: Mapping[str, str]) -> Self:
        head, _, rest = zlib.decompress(base64.b64decode(claim[_RECIPE])).partition(b"\n")
        parts, start = list[str | bytes](), 0
        for each in json.loads(head):
            parts.append(each if isinstance(each, str) else rest[start : (start := start + each)])
        return cls(parts)

    def claim(self) -> dict[str, str]:
        head = json.dumps([each if isinstance(each, str) else len(each) for each in self.parts])
        rest = b"".join(each for each in self.parts if isinstance(each, bytes))
        return {_RECIPE: base64.b64encode(zlib.compress(head.encode() + b"\n" + rest)).decode()}

    @property
    def digests(self) -> list[str]:
        return list(dict.fromkeys(each for each in self.parts if isinstance(each, str)))

    def payload(self, segments: Mapping[str, bytes]) -> Payload:
        empty, *data = (segments[each] if isinstance(each, str) else each for each in self.parts)
        payload = Payload.FromString(empty)
        payload.data = b"".join(data)
        return payload


@dataclass
class _Known:
    """What this process remembers of a segment."""

    sightings: int = 0
    digest: str = ""
    written: float = 0

    @property
    def is_due(self) -> bool:
        return self.sightings >= _SIGHTINGS


_Segment = tuple[bytes, _Known]


class Segmented(StorageDriver):
    def __init__(self, store: ContentStore) -> None:
        self.holder = store
        self._known: OrderedDict[bytes, _Known] = OrderedDict()
        self._lock = threading.Lock()

    def name(self) -> str:
        return self.holder.name() + SUFFIX

    async def store(
        self, context: StorageDriverStoreContext, payloads: Sequence[Payload]
    ) -> list[StorageDriverClaim]:
        return [StorageDriverClaim(self.holder.claim(await self._keep(each))) for each in payloads]

    async def retrieve(
        self, context: StorageDriverRetrieveContext, claims: Sequence[StorageDriverClaim]
    ) -> list[Payload]:
        return [await self._fetch(each.claim_data) for each in claims]

    async def _keep(self, payload: Payload) -> dict[str, str]:
        segments = await _computed(self._divide, payload.data)
        # Taken once, for another value may make a segment due while this one is being written.
        is_due = [known.is_due for _, known in segments]
        due = {id(each[1]): each for each, yes in zip(segments, is_due, strict=True) if yes}
        await for_each(list(due.values()), lambda each: self._write(*each))
        parts = [k.digest if yes else new for (new, k), yes in zip(segments, is_due, strict=True)]
        empty = Payload(metadata=payload.metadata).SerializeToString(deterministic=True)
        return Recipe([empty, *parts]).claim()

    def _divide(self, content: bytes) -> list[_Segment]:
        longs = self._sighted(cuts.LONG.cut(content))
        divided = [
            [(long, known)] if known.is_due else self._sighted(cuts.SHORT.cut(long))
            for long, known in longs
        ]
        new = sum(len(each) for some in divided for each, known in some if not known.is_due)
        if new > _MOST_NEW:
            for _, known in longs[:-1]:
                known.sightings += _SIGHTINGS
            return [*longs[:-1], *divided[-1]]
        return [each for some in divided for each in some]

    def _sighted(self, segments: list[bytes]) -> list[_Segment]:
        keys = [hashlib.sha256(each).digest() for each in segments]
        with self._lock:
            for key in dict.fromkeys(keys):
                self._known.setdefault(key, _Known()).sightings += 1
                self._known.move_to_end(key)
            found = [(each, self._known[key]) for each, key in zip(segments, keys, strict=True)]
            while len(self._known) > _REMEMBERED:
                self._known.popitem(last=False)
        return found

    async def _write(self, segment: bytes, known: _Known) -> None:
        # By the wall's clock, which goes on while a machine sleeps.
        if not 0 <= (now := time.time()) - known.written < TRUSTED_SECONDS:
            known.digest = await self.holder.write(zlib.compress(segment))
            known.written = now
        self.holder.recent.add(known.digest + SUFFIX, segment)

    async def _fetch(self, claim: Mapping[str, str]) -> Payload:
        try:
            recipe = Recipe.of(claim)
        except Exception:
            raise Unavailable(f"a reference into {self.holder} is malformed") from None
        segments = await for_each(digests := recipe.digests, self._read)
        return recipe.payload(dict(zip(digests, segments, strict=True)))

    async def _read(self, digest: str) -> bytes:
        if (segment := self.holder.recent.get(digest + SUFFIX)) is None:
            segment = zlib.decompress(await self.holder.read(digest))
            self.holder.recent.add(digest + SUFFIX, segment)
        return segment


async def _computed(function: Callable[[bytes], T], content: bytes) -> T:
    if len(content) < limits.INLINE_BYTES:
        return function(content)
    return await asyncio.to_thread(function, content)
