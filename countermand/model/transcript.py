"""Assembles artifacts from chunks, so that each piece of output is kept once and in order.

A chunk says where in its artifact it belongs. A character of text takes one position, and so does
any other part. Applying a chunk twice, or applying a later read of the same output, therefore adds
nothing twice, whoever sends it.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import groupby

from pydantic import Field

from countermand.model.values import Artifact, Part, Record


class Chunk(Record):
    """`parts` belong at position `at` of the artifact `id`.

    What was there stays if it agrees with the chunk, even when it is longer: a read that has
    dropped output loses nothing. With `replace`, it goes regardless.
    """

    id: str
    name: str | None = None
    at: int = 0
    parts: list[Part] = Field(default_factory=list)
    complete: bool = False
    replace: bool = False

    @property
    def end(self) -> int:
        return self.at + length(self.parts)

    def artifact(self, source: str, finished: bool) -> Artifact:
        """For a chunk that has a whole artifact, which is complete if its source has `finished`."""
        name, complete = self.name or self.id, finished or self.complete
        return Artifact(source=source, name=name, complete=complete, parts=self.parts)


def _is_prose(part: Part) -> bool:
    return part.text is not None and part.filename is None


def length(parts: Iterable[Part]) -> int:
    """How many positions `parts` take."""
    return sum(len(part.text or "") if _is_prose(part) else 1 for part in parts)


def joined(parts: Iterable[Part]) -> list[Part]:
    """`parts` with each run of text made one part."""
    result: list[Part] = []
    for prose, group in groupby(parts, _is_prose):
        run = list(group)
        if not prose:
            result += run
        elif text := "".join(part.text or "" for part in run):
            result.append(Part(text=text, media_type=run[0].media_type))
    return result


def split(parts: Sequence[Part], at: int) -> tuple[list[Part], list[Part]]:
    """The parts before position `at`, and those from it on."""
    for index, part in enumerate(parts):
        size = length([part])
        if at == 0:
            return list(parts[:index]), list(parts[index:])
        if at < size:
            text = part.text or ""
            head, tail = (part.model_copy(update={"text": t}) for t in (text[:at], text[at:]))
            return [*parts[:index], head], [tail, *parts[index + 1 :]]
        at -= size
    return list(parts), []


def starts_with(parts: Sequence[Part], prefix: Sequence[Part]) -> bool:
    """Whether `parts` begin with `prefix`, however the text of either is cut up."""

    def content(some: Iterable[Part]) -> list[object]:
        return [part.text if _is_prose(part) else part for part in joined(some)]

    return content(split(parts, length(prefix))[0]) == content(prefix)


def coalesce(chunks: Iterable[Chunk]) -> list[Chunk]:
    """Fewer chunks with the same effect: those that continue one another become one."""
    result: list[Chunk] = []
    latest: dict[str, tuple[Chunk, int]] = {}
    for chunk in chunks:
        last, end = latest.get(chunk.id, (None, 0))
        if last is not None and not chunk.replace and chunk.at == end:
            last.parts += chunk.parts
            last.name = chunk.name or last.name
            last.complete = chunk.complete or (last.complete and not chunk.parts)
        else:
            last = chunk.model_copy(update={"parts": list(chunk.parts)})
            result.append(last)
        latest[chunk.id] = last, chunk.end
    for chunk in result:
        chunk.parts = joined(chunk.parts)
    return result


@dataclass
class _Draft:
    name: str
    parts: list[Part] = field(default_factory=list)
    length: int = 0
    complete: bool = False


class Transcript:
    """The artifacts of one source, in the order in which they first appeared."""

    def __init__(self, chunks: Iterable[Chunk] = ()) -> None:
        self._drafts: dict[str, _Draft] = {}
        self.weight = 0
        self.has_gap = False
        """A chunk came for a position past the end, so one before it was lost."""
        for chunk in chunks:
            self.apply(chunk)

    def __len__(self) -> int:
        return len(self._drafts)

    def end(self, id: str) -> int:
        """The position at which the next chunk of an artifact belongs."""
        return self._drafts[id].length if id in self._drafts else 0

    def apply(self, chunk: Chunk) -> Chunk | None:
        """Take in a chunk. Gives the part of it that was news, or None if none was."""
        known = chunk.id in self._drafts
        draft = self._drafts.setdefault(chunk.id, _Draft(chunk.name or chunk.id))
        draft.name = chunk.name or draft.name
        self.has_gap |= chunk.at > draft.length
        at, parts, replace = min(chunk.at, draft.length), chunk.parts, False
        if at < draft.length:
            head, tail = split(draft.parts, at)
            if starts_with(parts, tail):
                at, parts = draft.length, split(parts, length(tail))[1]
            elif not chunk.replace and starts_with(tail, parts):
                at, parts = draft.length, []
            else:
                self.weight -= sum(part.weight() for part in tail)
                draft.parts, draft.length, replace = head, at, True
        changed = replace or length(parts) > 0
        if known and not changed and (draft.complete or not chunk.complete):
            return None
        draft.parts += parts
        draft.length += length(parts)
        draft.complete = chunk.complete
        self.weight += sum(part.weight() for part in parts)
        return Chunk(
            id=chunk.id,
            name=draft.name,
            at=at,
            parts=parts,
            complete=draft.complete,
            replace=replace,
        )

    def chunks(self) -> list[Chunk]:
        """Each artifact as one chunk."""
        return [
            Chunk(id=id, name=draft.name, parts=joined(draft.parts), complete=draft.complete)
            for id, draft in self._drafts.items()
        ]

    def artifacts(self, source: str, finished: bool) -> list[Artifact]:
        return [chunk.artifact(source, finished) for chunk in self.chunks()]
