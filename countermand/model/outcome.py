"""The Outcome: what a run did, stopped, undid and left, as its callers read it."""

from collections.abc import Iterator
from operator import not_
from typing import Any

from pydantic import Field

from countermand.model import entry_status, names, sessions
from countermand.model.conversation import messages
from countermand.model.conversation.record import is_record
from countermand.model.entry import (
    ActionEntry,
    Askable,
    Entry,
    RunEntry,
    StepEntry,
    TaskEntry,
    WorkflowEntry,
    only,
)
from countermand.model.entry_status import EffectState, State, Stop
from countermand.model.ledger import Ledger
from countermand.model.messages import ORPHANED
from countermand.model.transcript import Chunk
from countermand.model.values import Artifact, Budget, Decision, Open, Reason, Record, Reply, Spend

FORMAT = 1
SETTLED = ("completed", "canceled", "failed")


def _optional() -> Any:
    return Field(default=None, exclude_if=lambda value: value is None)


class Step(Record):
    name: str
    effect: Open[EffectState]
    detail: str | None = _optional()
    error_at: str | None = _optional()
    reused: bool = Field(default=False, exclude_if=not_)
    """It did not run: its result is that of the run which this one resumes."""


class Child(Record):
    name: str
    kind: str
    """`a2a`, `acp`, `mcp`, `branch`, `delegation`, `workflow` or an adapter's; at first `agent`."""
    task_id: str | None
    state: Open[State]
    stop: Open[Stop] | None
    """That of its own code, for a branch or a delegation. `clean` covers all below it."""
    detail: str | None
    clean: bool | None
    steps: list[Step]
    children: list["Child"]
    effect: Open[EffectState] | None = _optional()
    """What became of an agent's work, if it was given an undo."""
    reason: Reason | None = _optional()
    spend: Spend | None = _optional()
    error_at: str | None = _optional()
    reused: bool = Field(default=False, exclude_if=not_)


class Timing(Record):
    """From the moment that the run saw the cancel or the failure."""

    stop_ms: int | None = None
    settle_ms: int | None = None
    missed: list[str] | None = _optional()
    """The parts of the latency objective that it missed: `stop`, `settle`."""


class Cost(Spend):
    """What the whole tree spent. It is a lower bound while `unreported` names anyone."""

    unreported: list[str] = Field(default_factory=list)
    estimated: list[str] | None = _optional()
    """The steps whose part of the figures is an estimate."""
    budget: Budget | None = None
    overshoot: Spend | None = None


class Question(Record):
    """Something that waits for a person. `name` is the path to give an answer to."""

    name: str
    text: str
    choices: list[str] = Field(default_factory=list)
    tool: str | None = _optional()
    arguments: Any = _optional()
    """For an approval of a call: its tool's name, and its arguments as JSON."""
    answer_schema: dict[str, Any] | None = _optional()
    """The JSON schema that changed arguments, or a typed answer, must fit."""
    earlier: int = Field(default=0, exclude=True, repr=False)
    """How many were answered under this name. An agent may ask again in the same words."""


class Outcome(Record):
    """What a run did, stopped, undid and left."""

    format: int = FORMAT
    id: str
    delegation: str
    state: Open[State]
    clean: bool | None = None
    """None until it has settled. False while anything in the tree is unclean."""
    reason: Reason | None = None
    result: Any = None
    """If the store has lost it, reading the Outcome raises `Unavailable`."""
    error: str | None = None
    error_at: str | None = _optional()
    """The file and line, if the delegation's own code raised the error."""
    late_cancel: Reason | None = None
    """The reason of a cancel that came after a commit, or as the run completed."""
    artifacts: list[Artifact] = Field(default_factory=list)
    """Of the whole tree. `countermand artifacts` fetches the parts that are in the store."""
    steps: list[Step] = Field(default_factory=list)
    children: list[Child] = Field(default_factory=list)
    timing: Timing = Field(default_factory=Timing)
    spend: Cost = Field(default_factory=Cost)
    committed: bool = False
    questions: list[Question] = Field(default_factory=list)
    warnings: list[str] | None = _optional()
    """What keeps the run from going on, its budget from holding, or this from being whole."""
    stranded: list[str] | None = _optional()
    """The ids of the runs in the tree whose workflow task fails."""
    labels: dict[str, str] | None = _optional()
    decisions: list[Decision] | None = _optional()
    """Who has kept, undone or resumed what."""
    resumed_from: str | None = _optional()
    resumed_by: str | None = _optional()

    @property
    def settled(self) -> bool:
        return self.state in SETTLED


def state_of(ledger: Ledger) -> State:
    root = ledger.root
    if root.settled_at is not None:
        assert root.verdict is not None
        return root.verdict
    if root.reason is not None:
        return "canceling"
    return "input-required" if is_asking(ledger) else "working"


def is_asking(ledger: Ledger) -> bool:
    return any(map(entry_status.is_asking, ledger.every(Askable))) or any(
        entry.asking and entry.live and entry.reason is None for entry in ledger.every(RunEntry)
    )


def unclean(ledger: Ledger, top: Entry) -> list[Entry]:
    """What keeps `top` from being clean. Nothing below detached or resolved work does."""
    return list(_unclean(ledger, top))


def is_clean(ledger: Ledger, top: Entry) -> bool:
    return next(_unclean(ledger, top), None) is None


def _unclean(ledger: Ledger, top: Entry) -> Iterator[Entry]:
    pending = [top]
    while pending:
        entry = pending.pop()
        if entry_status.is_unclean(entry):
            yield entry
        if not entry.detached and entry.resolved is None:
            pending += reversed(ledger.children(entry))


def outcome_of(ledger: Ledger) -> Outcome:
    root = ledger.root
    steps, children = _scope(ledger, root)
    settled = root.settled_at is not None
    tasks = only(TaskEntry, ledger.entries.values())
    unbudgeted = filter(None, (budget_warning(ledger, task) for task in tasks))
    return Outcome(
        id=root.owner,
        delegation=root.target,
        state=state_of(ledger),
        clean=not unclean(ledger, root) if settled else None,
        reason=None if root.verdict == "completed" else root.reason,
        result=root.result,
        error=root.error,
        error_at=root.error_at,
        late_cancel=root.late_cancel,
        artifacts=[
            artifact
            for entry in sorted(ledger.entries.values(), key=lambda each: each.order)
            if not entry.claimed
            for artifact in _artifacts(ledger, entry)
        ],
        steps=steps,
        children=children,
        timing=_timing(root),
        spend=_cost(ledger),
        committed=root.committed is not None,
        questions=[question_of(ledger, entry) for entry in open_questions(ledger)],
        warnings=[*root.warnings, *unbudgeted] or None,
        stranded=root.stranded or None,
        labels=root.labels or None,
        decisions=root.decisions or None,
        resumed_from=root.resumed_from,
        resumed_by=root.resumed_by,
    )


def open_questions(ledger: Ledger) -> list[Askable]:
    return [
        entry
        for entry in ledger.entries.values()
        if entry_status.is_asking(entry) and ledger.top(entry).reason is None
    ]


def question_of(ledger: Ledger, entry: Askable) -> Question:
    return Question(
        name=ledger.path(entry),
        text=entry.question or "",
        choices=entry.choices,
        tool=entry.tool,
        arguments=entry.arguments,
        answer_schema=entry.answer_schema,
        earlier=len(entry.answer_keys),
    )


def reply_of(ledger: Ledger, entry: TaskEntry) -> Reply:
    """All that is known of an agent's work."""
    answers = _artifacts(ledger, entry, with_reasoning=False)
    data = [part.data for each in answers for part in each.parts if part.data is not None]
    return Reply(
        name=entry.name,
        text="\n".join(text for artifact in answers if (text := artifact.text)),
        data=data[-1] if data else None,
        artifacts=_artifacts(ledger, entry),
        task_id=entry.task_id,
        context_id=entry.context_id,
        complete=entry.phase == "completed",
    )


def undo_values(ledger: Ledger, entry: ActionEntry) -> dict[str, Any]:
    """The `input` and `result` that an entry's undo gets, as JSON."""
    result = entry.result
    if isinstance(entry, TaskEntry) and result is None:
        result = reply_of(ledger, entry).model_dump(mode="json")
    return {"input": entry.input, "result": result}


def undo_argument(ledger: Ledger, entry: ActionEntry) -> dict[str, Any]:
    """An `Undo`, as JSON."""
    assert entry.reason is not None
    reason = entry.reason.model_dump(mode="json")
    whose = ledger.root.identity.plain() if ledger.root.identity else {}
    where = entry.model_dump(include={"host", "cwd"}, exclude_none=True)
    if held := sessions.for_undo(ledger, entry):
        where["sessions"] = {slot: session.plain() for slot, session in held.items()}
    return {
        **undo_values(ledger, entry),
        "step_key": entry.step_key,
        "reason": reason,
        **whose,
        **where,
    }


def source_of(ledger: Ledger, entry: Entry, chunk: Chunk) -> str:
    """An irreversible step's record, or its undo's file, belongs to the scope that ran the step."""
    path = ledger.path(entry)
    is_the_scopes = entry.kind == "step" and not chunk.id.startswith(names.EMITTED)
    return path.rpartition("/")[0] if is_the_scopes else path


def kind_of(entry: Entry) -> str:
    if isinstance(entry, StepEntry) and entry.raw == "workflow":
        return "workflow"
    return entry.protocol or entry.kind if isinstance(entry, TaskEntry) else entry.kind


def _artifacts(ledger: Ledger, entry: Entry, with_reasoning: bool = True) -> list[Artifact]:
    # A step's output says for itself whether it is complete, for a retry may not have replaced it.
    finished = entry.phase == "completed" and entry.kind != "step"
    written = [c for c in ledger.transcript(entry).chunks() if c.parts or entry.kind != "step"]
    chunks = [chunk for chunk in written if not (entry.is_scope and is_record(chunk))]
    said = messages.artifact_of(ledger, entry) if len(chunks) < len(written) else None
    answers = [chunk for chunk in chunks if not chunk.id.startswith(names.REASONING)]
    is_answered = finished or any(chunk.id != names.STREAMED for chunk in answers)
    return [
        chunk.artifact(source_of(ledger, entry, chunk), finished)
        for chunk in (chunks if with_reasoning else answers)
        if not (is_answered and chunk.id == names.STREAMED)
    ] + ([said] if said else [])


def _scope(ledger: Ledger, scope: Entry) -> tuple[list[Step], list[Child]]:
    steps, children = [], []
    for entry in ledger.members(scope):
        if entry_status.is_step(entry):
            steps.append(
                Step(
                    name=entry.name,
                    effect=entry_status.effect(entry),
                    detail=entry_status.detail(entry),
                    error_at=entry.error_at,
                    reused=entry.reused,
                )
            )
        elif entry.kind != "question":
            child = _child(ledger, entry)
            if child.steps or child.children or not (entry.is_inherited and entry.is_scope):
                children.append(child)
    return steps, children


def _child(ledger: Ledger, entry: Entry) -> Child:
    steps, children = _scope(ledger, entry)
    under_way = not entry.decided or ledger.is_unwinding(entry)
    open_yet = under_way and ledger.root.settled_at is None
    spent = ledger.spent(entry)
    stop, cause = entry_status.stop(entry), entry.cause if isinstance(entry, RunEntry) else None
    return Child(
        name=entry.name,
        kind=kind_of(entry),
        task_id=_id_of(entry),
        state=entry_status.state(entry),
        stop=stop,
        detail=entry_status.detail(entry),
        clean=None if open_yet else not unclean(ledger, entry),
        steps=steps,
        children=children,
        effect=_effect_of(entry),
        reason=cause or (entry.reason if stop or entry.live else None),
        spend=spent if spent != Spend() else None,
        error_at=entry.error_at,
        reused=entry.reused,
    )


def _id_of(child: Entry) -> str | None:
    if isinstance(child, TaskEntry):
        return child.task_id
    return child.run_id if isinstance(child, WorkflowEntry) else None


def _effect_of(child: Entry) -> EffectState | None:
    """Of one that declares nothing, nothing is known but that it ran."""
    if child.resolved is not None:
        return "resolved"
    if isinstance(child, ActionEntry) and (child.undo or child.declared):
        return entry_status.effect(child)
    return None


def _cost(ledger: Ledger) -> Cost:
    spent, budget = ledger.spent(ledger.root), ledger.root.budget
    started = [
        entry
        for entry in ledger.entries.values()
        if entry.phase not in ("queued", "unsent") and entry is not ledger.root
    ]
    guessed = [
        e
        for e in only(StepEntry, started)
        if any(attempt.estimated for attempt in e.attempts.values())
    ]
    return Cost(
        usd=spent.usd,
        tokens=spent.tokens,
        unreported=[ledger.path(entry) for entry in started if _is_unreported(entry)],
        estimated=[ledger.path(entry) for entry in guessed] or None,
        budget=budget,
        overshoot=budget and budget.overshoot(ledger.spent(ledger.root, least=True)),
    )


def _is_unreported(entry: Entry) -> bool:
    """Whether it may have spent more than the ledger knows."""
    if isinstance(entry, ActionEntry) and None in entry.undo_spend.values():
        return True
    if isinstance(entry, RunEntry):
        return entry.settled_at is None
    if not isinstance(entry, StepEntry):
        return entry.kind == "agent" and entry.spend is None
    all_final = sum(each.final for each in entry.attempts.values()) == max(
        entry.attempts, default=0
    )
    return not all_final or (entry.interrupt and entry.phase != "completed" and entry.spend is None)


def _timing(root: RunEntry) -> Timing:
    if root.verdict == "failed" and root.reason and root.reason.code == ORPHANED:
        return Timing()  # It was cut off, and never wound down.
    return Timing(
        stop_ms=_since(root.canceled_at, root.stopped_at),
        settle_ms=_since(root.canceled_at, root.settled_at),
    )


def _since(start: float | None, end: float | None) -> int | None:
    return None if start is None or end is None else round((end - start) * 1000)


_UNDER_WAY = ("working", "canceling", "input-required")


def walk(scope: Outcome | Child, above: str = "") -> Iterator[tuple[str, Step | Child]]:
    """Every step and child with its path, parents first."""
    for step in scope.steps:
        yield above + step.name, step
    for child in scope.children:
        yield above + child.name, child
        yield from walk(child, f"{above}{child.name}/")


def waiting_on(outcome: Outcome) -> list[str]:
    """The innermost work that is under way, each with what it is doing."""
    found = []
    for path, item in walk(outcome):
        if item.effect in ("running", "undoing") and (isinstance(item, Step) or item.stop):
            found.append(f"{path} ({item.effect})")
        elif isinstance(item, Child) and item.state in _UNDER_WAY and item.stop is None:
            if item.kind not in ("branch", "delegation") and item.task_id is not None:
                found.append(f"{path} ({item.state})")
            elif item.kind not in ("branch", "delegation"):
                found.append(f"{path} (no task yet)")
    return found


def faults(outcome: Outcome) -> list[tuple[str, str]]:
    """The path of each thing that is unclean in itself, and the word for what is wrong."""
    found = []
    for path, item in walk(outcome):
        if isinstance(item, Child) and item.clean:
            continue
        if isinstance(item, Child) and item.stop == "unconfirmed":
            found.append((path, "unconfirmed"))
        elif item.effect is not None and item.effect in entry_status.UNCLEAN_EFFECTS:
            found.append((path, item.effect))
        elif isinstance(item, Child) and item.kind not in ("branch", "delegation") and item.detail:
            found.append((path, "unclean"))
    return found


def budget_warning(ledger: Ledger, entry: TaskEntry) -> str | None:
    """Where a budget cannot do its job. Nothing obliges an ACP agent to report spend as it works.

    Claude gives its cost as its turn ends, and Codex gives only tokens, and only then.
    """
    budget = ledger.root.budget
    if budget is None or entry.protocol != "acp" or entry.phase in ("queued", "unsent"):
        return None
    reported = entry.spend.plain() if entry.spend else {}
    missing = " or ".join(unit for unit in budget.plain() if unit not in reported)
    name = ledger.path(entry)
    if missing and entry.live:
        return (
            f"the budget may not stop {name}: an ACP agent may report its spend only when its "
            "turn ends; a timeout or a deadline does limit it"
        )
    if missing:
        return f"the budget did not cover {name}: it reported no spend in {missing}"
    if entry.phase == "completed" and entry.spend and budget.overshoot(entry.spend):
        return f"the budget did not stop {name}: its turn had ended when its spend was known"
    return None
