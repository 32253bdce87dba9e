"""A run's events as A2A's status and artifact updates, in plain JSON."""

import contextlib
import uuid
from collections.abc import AsyncGenerator, Iterator
from datetime import UTC, datetime
from time import monotonic

from countermand.agents.a2a.wire import Json
from countermand.client import a2a_task
from countermand.client.a2a_task import ArtifactIds, TaskView
from countermand.client.client import Client
from countermand.model.outcome import SETTLED
from countermand.model.transcript import Chunk, Transcript
from countermand.model.values import Artifact, Part
from countermand.model.views.events import Event

_SPEND_SECONDS = 2.0
"""Events do not carry spend, so a busy run is read this often, or less if reading it is slow."""


class Stream:
    """What follows the Task `view`, which the caller has been sent.

    The run's events are read from its start. A chunk knows its place in its artifact, so what the
    view had already is not told twice. A status is only ever told from a fresh read.
    """

    def __init__(self, client: Client, view: TaskView, since: float = 0) -> None:
        self._client = client
        self._view = view
        self._since = since
        """Progress from before this time is old news."""
        self._ids: dict[tuple[str, str], str] = {}
        self._numbering = ArtifactIds()
        self._sent = {id: Transcript([_whole(id, each)]) for id, each in view.artifacts.items()}
        self._read_due = monotonic() + _SPEND_SECONDS

    async def updates(self, through_questions: bool) -> AsyncGenerator[Json, None]:
        """Ends with the status that settles the task or, unless `through_questions`, asks."""

        def is_over() -> bool:
            return self._view.outcome.settled or (self._view.resting and not through_questions)

        if is_over():
            yield self._status()
            return
        async with contextlib.aclosing(self._client.run(self._view.outcome.id).events()) as events:
            async for event in events:
                for update in self._tell(event):
                    yield update
                if self._calls_for_a_read(event):
                    for update in await self._read(last=event.type == "outcome"):
                        yield update
                    if is_over():
                        return

    def _tell(self, event: Event) -> Iterator[Json]:
        if event.chunk is not None:
            key, name = (event.source, event.chunk.id), event.chunk.name or event.chunk.id
            if key not in self._ids:
                self._ids[key] = self._numbering.next(event.source, name)
            chunk = event.chunk.model_copy(update={"id": self._ids[key], "name": name})
            yield from self._artifact(event.source, chunk)
        elif event.type == "progress" and event.time >= self._since and not self._view.resting:
            update = self._status()
            text = f"{event.source}: {event.text}" if event.source else event.text
            update["status"] |= {
                "message": self._view.message(uuid.uuid4().hex, "agent", [Part(text=text)]),
                "timestamp": datetime.fromtimestamp(event.time, UTC).isoformat(),
            }
            yield update

    def _calls_for_a_read(self, event: Event) -> bool:
        if event.type == "state":
            return event.state not in (*SETTLED, self._view.outcome.state)
        if event.type == "status" and any(
            question.name == event.source for question in self._view.outcome.questions
        ):
            return True
        return event.type in ("question", "outcome") or monotonic() > self._read_due

    async def _read(self, last: bool) -> list[Json]:
        before, began = self._view, monotonic()
        view = await a2a_task.read(self._client, before.outcome.id, with_artifacts=last)
        self._read_due = monotonic() + max(_SPEND_SECONDS, 10 * (monotonic() - began))
        if view.resting and view.stamp != before.stamp and not last:
            view = await a2a_task.read(self._client, before.outcome.id)
        if view.outcome.settled and not last:
            return []  # The events that lead up to the end are still to be told.
        self._view = view
        updates = [
            update
            for id, artifact in view.artifacts.items()
            for update in self._artifact(artifact.source, _whole(id, artifact))
        ]
        return [*updates, self._status()] if _gist(view) != _gist(before) else updates

    def _artifact(self, source: str, chunk: Chunk) -> Iterator[Json]:
        known = chunk.id in self._sent
        sent = self._sent.setdefault(chunk.id, Transcript())
        if (news := sent.apply(chunk)) is None:
            return
        parts, append = news.parts, known and not news.replace
        if not append or not parts:
            whole = sent.chunks()[0].parts
            # An update needs a part. Text can be closed by an empty one; all else is sent again.
            append = append and bool(whole) and whole[-1].text is not None
            parts = [] if append else whole
        artifact = Artifact(
            source=source, name=news.name or news.id, complete=news.complete, parts=parts
        )
        yield self._update(
            artifact=a2a_task.artifact_json(news.id, artifact),
            append=append,
            lastChunk=news.complete,
        )

    def _status(self) -> Json:
        return self._update(status=self._view.status(), metadata=self._view.metadata())

    def _update(self, **fields: object) -> Json:
        return {"taskId": self._view.outcome.id, "contextId": self._view.context_id, **fields}


def _gist(view: TaskView) -> object:
    return view.stamp, view.outcome.spend.usd, view.outcome.spend.tokens


def _whole(id: str, artifact: Artifact) -> Chunk:
    return Chunk(
        id=id, name=artifact.name, parts=artifact.parts, complete=artifact.complete, replace=True
    )
