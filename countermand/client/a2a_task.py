"""A run as an A2A Task, in plain JSON. The gateway serves it, and workers post it to webhooks."""

import contextlib
import hashlib
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

from pydantic.alias_generators import to_camel
from temporalio.client import WorkflowExecution

from countermand.agents.a2a.metadata import KEY
from countermand.agents.a2a.wire import Json, part_0_3, part_1_0, present
from countermand.client import cancels
from countermand.client.client import Client
from countermand.client.history import artifacts, executions
from countermand.client.rpc import translated
from countermand.model import names
from countermand.model.entry_status import UNCLEAN_EFFECTS
from countermand.model.errors import clip
from countermand.model.outcome import Child, Outcome
from countermand.model.values import Artifact, Part, Record, as_parts

RESULT = "result"


class Origin(Record):
    """The message that started a run. This is the memo `countermand.a2a`."""

    context_id: str | None = None
    message_id: str | None = None
    digest: str | None = None
    """Of its parts: in `tasks/send` nothing else tells a repeat from an answer."""
    term: str | None = None
    """If the caller chose the id, which then says nothing of the context: what to search for."""
    input: list[Any] | None = None
    """The run's arguments if they are small, for they outlast its first history here."""


class ArtifactIds:
    """Gives a run's artifacts the same ids in a stream as in a read, by their names and order."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()

    def next(self, source: str, name: str) -> str:
        path = f"{source}/{name}"
        self._counts[path] += 1
        return path if self._counts[path] == 1 else f"{self._counts[path]}:/{path}"


@dataclass
class TaskView:
    outcome: Outcome
    origin: Origin
    time: datetime
    """When it started, saw a cancel, or closed."""
    canceling: bool
    artifacts: dict[str, Artifact]

    @property
    def context_id(self) -> str:
        return self.origin.context_id or self.outcome.id

    @property
    def state(self) -> str:
        """A2A has no canceling state, and to say `canceled` early would say that it had stopped."""
        if self.outcome.settled:
            return self.outcome.state
        return "input-required" if self.outcome.questions and not self.canceling else "working"

    @property
    def resting(self) -> bool:
        return self.state != "working"

    @property
    def stamp(self) -> str:
        """Differs whenever the status does."""
        asked = [question.name for question in self.outcome.questions]
        said = repr((self.outcome.id, self.state, self.words(), asked))
        return hashlib.sha256(said.encode()).hexdigest()[:32]

    def words(self) -> str | None:
        """The status message."""
        outcome = self.outcome
        if self.state == "input-required":
            several = len(outcome.questions) > 1
            return "\n".join(
                (f"{each.name}: " if several else "")
                + each.text
                + (f" ({' / '.join(each.choices)})" if each.choices else "")
                for each in outcome.questions
            )
        lines = [outcome.error] if outcome.error else []
        if not lines and (self.canceling or outcome.state == "canceled"):
            line = "canceling" if self.canceling else "canceled"
            if reason := outcome.reason:
                line += f" ({reason.code})" + (f": {reason.note}" if reason.note else "")
            lines.append(line)
        if outcome.clean is False:
            lines.append(f"not clean: {self._left_behind()}")
        return "\n".join(lines) or None

    def metadata(self) -> Json:
        outcome = self.outcome
        ours = camel(outcome.model_dump(mode="json", exclude={"artifacts", "result"}))
        if outcome.labels:
            ours["labels"] = outcome.labels  # Their keys are the caller's, and not ours to spell.
        ours["canceling"] = self.canceling
        ours["usage"] = present(usd=ours["spend"]["usd"], tokens=ours["spend"]["tokens"])
        if self.canceling:
            ours |= {"state": "canceling", "questions": []}
        if outcome.clean is False:
            ours["detail"] = self._left_behind()
        return {KEY: ours}

    def status(self, old: bool = False) -> Json:
        words = self.words()
        return present(
            state=self.state if old else "TASK_STATE_" + self.state.upper().replace("-", "_"),
            timestamp=self.time.isoformat(timespec="milliseconds").replace("+00:00", "Z"),
            message=words and self.message(self.stamp, "agent", [Part(text=words)], old),
        )

    def message(self, id: str, role: str, parts: list[Part], old: bool = False) -> Json:
        return present(
            kind="message" if old else None,
            messageId=id,
            taskId=self.outcome.id,
            contextId=self.context_id,
            role=role if old else f"ROLE_{role.upper()}",
            parts=[*map(part_0_3 if old else part_1_0, parts)],
        )

    def task(self, old: bool = False) -> Json:
        """As A2A 1.0 spells it, or if `old`, as 0.3 does."""
        return present(
            kind="task" if old else None,
            id=self.outcome.id,
            contextId=self.context_id,
            status=self.status(old),
            artifacts=[artifact_json(id, each, old) for id, each in self.artifacts.items()],
            metadata=self.metadata(),
        )

    def _left_behind(self) -> str:
        return clip("; ".join(_faults(self.outcome, "")) or self.outcome.error or "see its steps")


def artifact_json(id: str, artifact: Artifact, old: bool = False) -> Json:
    return {
        "artifactId": id,
        "name": artifact.name,
        "parts": [*map(part_0_3 if old else part_1_0, artifact.parts or [Part(text="")])],
        "metadata": {KEY: {"source": artifact.source, "complete": artifact.complete}},
    }


async def read(client: Client, id: str, with_artifacts: bool = True) -> TaskView:
    """The task as it stands."""
    outcome = await client.run(id).show()
    with translated(client.temporal, id):
        run = await client.temporal.get_workflow_handle(id).describe()
    # A cancel that no worker has seen yet shows only in the description.
    requested = await cancels.standing(run) == "already-canceling"
    canceling = not outcome.settled and (requested or outcome.state == "canceling")
    since = (await cancels.status_of(run)).canceled_at
    started = await executions.first_start(run)
    time = datetime.fromtimestamp(since, UTC) if since and canceling else started
    time = (outcome.settled and run.close_time) or time
    found, ids = {}, ArtifactIds()
    for each in outcome.artifacts if with_artifacts else ():
        found[ids.next(each.source, each.name)] = await artifacts.resolve(client.temporal, each)
    if with_artifacts and outcome.result is not None:
        parts = as_parts(outcome.result)
        found[RESULT] = Artifact(source="", name=RESULT, complete=True, parts=parts)
    origin = Origin.model_validate(await run.memo_value(names.A2A_ORIGIN, {}))
    if resumes := await run.memo_value(names.RESUMES, None):
        outcome.resumed_from = resumes["run"]  # Its ledger says so only once a worker has begun it.
    return TaskView(outcome, origin, time, canceling, found)


async def at_rest(client: Client, id: str, told: str = "") -> TaskView:
    """Wait until the task has settled or asks something, with a stamp other than `told`."""
    view = await read(client, id, with_artifacts=False)
    async with contextlib.aclosing(client.run(id).events()) as events:
        while not (view.outcome.settled or (view.resting and view.stamp != told)):
            if (await anext(events)).type in ("question", "outcome"):
                view = await read(client, id, with_artifacts=False)
    return view


async def owner(run: WorkflowExecution) -> str | None:
    """The principal that started a run."""
    options = await run.memo_value(names.OPTIONS, {})
    return options.get("principal") if isinstance(options, dict) else None


def camel(value: Any) -> Any:
    """A2A spells every field in camelCase."""
    if isinstance(value, dict):
        return {to_camel(key): camel(inner) for key, inner in value.items()}
    return [*map(camel, value)] if isinstance(value, list) else value


def _faults(scope: Outcome | Child, path: str) -> list[str]:
    found = [
        f"{path}{step.name}: {step.effect}" + (f" ({step.detail})" if step.detail else "")
        for step in scope.steps
        if step.effect in UNCLEAN_EFFECTS
    ]
    for child in scope.children:
        if child.clean is False:
            below = _faults(child, f"{path}{child.name}/")
            what = child.effect if child.effect in UNCLEAN_EFFECTS else child.stop or child.state
            detail = f" ({child.detail})" if child.detail else ""
            found += below or [f"{path}{child.name}: {what}{detail}"]
    return found
