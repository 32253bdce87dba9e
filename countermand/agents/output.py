"""Keeps a task's output once and in order, from a stream and read-backs that may disagree.

Chunks have no sequence numbers in A2A, so the two are compared part by part. Servers store a
chunk twice when a cancel overlaps it, drop artifacts from a later read, and repeat events.
"""

from collections import Counter
from collections.abc import Iterable

from countermand.agents.errors import AgentError
from countermand.agents.remote import Piece, Update
from countermand.model.transcript import Chunk, Transcript, joined, starts_with
from countermand.model.values import Part

# What a part or an artifact is counted as, beyond its content, so that empty ones are bounded too.
_OVERHEAD = 100


class Output:
    """Each method gives the chunks that are news."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._transcript = Transcript()
        self._parts: dict[str, list[Part]] = {}
        self._count = 0

    def streamed(self, piece: Piece) -> list[Chunk]:
        """Take an artifact event."""
        if not piece.append:
            return self._put(piece, piece.parts)
        self._parts.setdefault(piece.id, []).extend(piece.parts)
        self._count += len(piece.parts)
        at = self._transcript.end(piece.id)
        return self._apply(
            Chunk(id=piece.id, name=piece.name, at=at, parts=piece.parts, complete=piece.last)
        )

    def read(self, task: Update, witnessed: bool = False) -> list[Chunk]:
        """Take a stored task. `witnessed` says that the stream should have missed nothing."""
        news = []
        for piece in task.pieces:
            known = self._parts.get(piece.id)
            if known and piece.extends_only and not starts_with(piece.parts, known):
                continue
            parts = reconcile(known or [], piece.parts, witnessed)
            if parts is not known:
                news += self._put(piece, parts)
        return news

    def reply(self, parts: list[Part]) -> list[Chunk]:
        """Take the agent's last message as the output, if it has made no artifact."""
        return self._put(Piece("reply", "reply", parts), parts) if parts and not self._parts else []

    def lags(self, task: Update) -> bool:
        """Whether the stored task has parts that have not come here."""
        return any(len(piece.parts) > len(self._parts.get(piece.id, ())) for piece in task.pieces)

    def _put(self, piece: Piece, parts: list[Part]) -> list[Chunk]:
        self._count += len(parts) - len(self._parts.get(piece.id, ()))
        self._parts[piece.id] = list(parts)
        whole = joined(parts)
        return self._apply(
            Chunk(id=piece.id, name=piece.name, parts=whole, complete=piece.last, replace=True)
        )

    def _apply(self, chunk: Chunk) -> list[Chunk]:
        news = self._transcript.apply(chunk)
        if self._transcript.weight + _OVERHEAD * (self._count + len(self._parts)) > self._limit:
            raise AgentError("broken reply", f"its output is larger than {self._limit:,} bytes")
        return [news] if news else []


def reconcile(known: list[Part], stored: list[Part], witnessed: bool) -> list[Part]:
    """One artifact, from the parts that have come so far and those that the agent has stored."""
    if starts_with(known, stored):
        return known
    ours, theirs = _keys(known), _keys(stored)
    if starts_with(stored, known):
        # A doubled last chunk looks like one that the stream missed, unless it missed none.
        extra, times = theirs[len(ours) :], Counter(ours)
        doubled = witnessed and extra and all(times[key] == 1 for key in extra)
        return known if doubled else stored
    if (end := _repeats(ours, theirs)) is not None:
        # The store doubles chunks, so it will have doubled those that came after ours too.
        fresh = [n for n in range(end, len(stored)) if theirs[n] != theirs[n - 1]]
        recent = set(ours) if witnessed else set()
        return known + [stored[n] for n in fresh if theirs[n] not in recent]
    if _repeats(theirs, ours) is not None:
        return stored
    remaining = iter(ours)
    dropped = all(key in remaining for key in theirs)
    return known if dropped else stored


def _keys(parts: Iterable[Part]) -> list[str]:
    return [part.text if part.text is not None else part.model_dump_json() for part in parts]


def _repeats(short: list[str], long: list[str]) -> int | None:
    """Where `short` ends in `long`, if `long` has all of it with only repeats in between."""
    matched, seen = 0, set()
    for index, key in enumerate(long):
        if key == short[matched]:
            matched += 1
            seen.add(key)
            if matched == len(short):
                return index + 1
        elif key not in seen:
            return None
    return None
