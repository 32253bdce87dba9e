"""Keeps a task's output once and in order, from a stream and read-backs that may disagree.

Chunks have no sequence numbers in A2A, so the two are compared part by part. Servers store a
chunk twice when a cancel overlaps it, drop artifacts from a later read, and repeat events.
"""

from collections import Counter
from collections.abc import Iterable

from countermand.agents.runtime.answer import (
    Speech,
    before_the_cancel,
    in_messages,
    is_blank,
    text_of,
)
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.remote import Piece, Update
from countermand.model import names
from countermand.model.transcript import Chunk, Transcript, joined, length, starts_with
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
        self._messages: list[list[Part]] = []
        self.speech = Speech()
        self._is_live = False

    def streamed(self, piece: Piece) -> list[Chunk]:
        """Take an artifact event."""
        if not piece.append:
            return [] if piece.last and self._is_empty(piece) else self._put(piece, piece.parts)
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
            if self._is_empty(piece):
                continue
            known = self._parts.get(piece.id)
            if known and piece.extends_only and not starts_with(piece.parts, known):
                continue
            parts = reconcile(known or [], piece.parts, witnessed)
            if parts is not known:
                news += self._put(piece, parts)
        return news

    def spoken(self, message: list[Part]) -> list[Chunk]:
        """Take a message that was streamed while the task worked."""
        self._messages.append(message)
        self._count += 1
        continues, at = self.speech.add(message), self._transcript.end(names.STREAMED)
        if not self.speech.in_pieces or self._has_artifact:
            return []
        if not (continues and self._is_live):
            self._is_live = True
            return self._speech_so_far(self.speech)
        return self._apply(Chunk(id=names.STREAMED, at=at, parts=[Part(text=text_of(message))]))

    def last_words(self, task: Update) -> list[Chunk]:
        """The output of a task that has come to rest, if it has made no artifact."""
        if self._has_artifact or task.state == "input-required":
            return []
        history = before_the_cancel(task.history) if task.state == "canceled" else task.history
        heard, stored = self.speech, Speech(each for each in history if each != task.said)
        if task.state not in (None, "completed"):
            return self._speech_so_far(max(heard, stored, key=lambda each: len(each.text)))
        status = [] if task.kind == "message" else task.said
        is_whole = stored.texts and not (heard.in_pieces and heard.text.startswith(stored.text))
        parts = in_messages(status, task.history if is_whole else self._messages or task.history)
        if task.kind == "message":
            others = [part for each in self._messages for part in each if not text_of([part])]
            parts = [Part(text=heard.text), *others] if len(self._messages) > 1 else task.said
        return self._put(Piece("reply", "reply", parts), parts) if parts else []

    def _is_empty(self, piece: Piece) -> bool:
        """LangGraph ends a cancelled stream with such an artifact, which would hide the text."""
        return piece.id not in self._parts and is_blank(piece.parts)

    @property
    def _has_artifact(self) -> bool:
        return any(not id.startswith(names.REASONING) for id in self._parts)

    def _speech_so_far(self, speech: Speech) -> list[Chunk]:
        chunk = Chunk(id=names.STREAMED, name="streamed", parts=[Part(text=speech.text)])
        return self._apply(chunk) if speech.texts else []

    def is_ahead_of(self, task: Update) -> bool:
        """Whether the stream has brought output that the stored task lacks."""
        stored = sum(length(piece.parts) for piece in task.pieces)
        if not self._has_artifact:
            return len(self.speech.text) > len(Speech([*task.history, task.said]).text)
        return sum(map(length, self._parts.values())) > stored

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
