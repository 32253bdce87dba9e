"""What callers, parents and children send to a run, and what our activities take."""

import json
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, ValidationError, model_validator

from countermand.model.calls import Call, OnStepCancel
from countermand.model.entry import RunEntry, TaskEntry
from countermand.model.entry_status import State
from countermand.model.errors import clip
from countermand.model.inputs.durations import Seconds
from countermand.model.inputs.labels import Labels
from countermand.model.ledger import Snapshot
from countermand.model.lineage import Lineage
from countermand.model.states import Phase
from countermand.model.values import Budget, Decision, Identity, Keep, Open, Reason, Record, Spend

CLIENT_REQUESTED = "client-requested"
BUDGET_EXCEEDED = "budget-exceeded"
DEADLINE_EXCEEDED = "deadline-exceeded"
SUPERSEDED = "superseded"
DEPENDENCY_FAILED = "dependency-failed"
DECLINED = "declined"
ORPHANED = "orphaned"
LIMIT_EXCEEDED = "limit-exceeded"

WhenBusy = Literal["queue", "reject", "keep", "undo"]

GRACE = 30.0
TEXT_LIMITS = {"code": 100, "by": 200, "note": 2000, "door": 100, "child": 2000, "selector": 500}


def _as_budget(value: object) -> object:
    return value if value is None or isinstance(value, dict | Budget) else {"usd": value}


class Options(Record):
    """How a run is started. This is the memo `countermand`."""

    model_config = ConfigDict(extra="forbid")

    deadline: Seconds | None = None
    grace: Seconds | None = None
    budget: Annotated[Budget | None, BeforeValidator(_as_budget)] = None
    supersede: Annotated[str, Field(min_length=1, max_length=1000)] | None = None
    principal: Annotated[str, Field(min_length=1, max_length=200)] | None = None
    labels: Labels = Field(default_factory=dict)
    conversation: Annotated[str, Field(min_length=1, max_length=1000)] | None = None
    when_busy: WhenBusy | None = None

    @model_validator(mode="after")
    def _one_key(self) -> Self:
        if self.conversation is None and self.when_busy is not None:
            raise ValueError("when_busy needs a conversation")
        if self.conversation is not None and self.supersede is not None:
            raise ValueError('give a conversation with when_busy="undo", or supersede, not both')
        return self

    def over(self, defaults: "Options") -> "Options":
        return defaults.model_copy(update={k: v for k, v in self if v not in (None, {})})


class Objective(Record):
    """How soon after a cancel all children should have stopped, and the run have settled."""

    model_config = ConfigDict(extra="forbid")

    stop: Seconds | None = None
    settle: Seconds | None = None


class Execution(Record):
    """One run, as Temporal identifies it."""

    run: str
    execution: str


class Followed(Execution):
    """What a follow-up takes over from: a run, or an earlier follow-up of it that has finished."""

    follow_up: str | None = None
    """The id of that one. `execution` is then its own."""


class Resumes(Execution):
    """The memo of a run that resumes another. `execution` is that one's first."""

    key: str | None = None
    """For a child delegation: `run` is its parent, which has inherited the entry with this key."""


class Link(Record):
    """What a child delegation needs to know of its parent."""

    key: str
    depth: int
    grace: float
    deadline: float | None = None
    gated: bool = False
    """Do nothing until the parent says so: it cannot cancel a child that is still starting."""
    contender: bool = False
    metered: bool = False
    """An ancestor has a budget."""
    adopt: bool = False
    lineage: Lineage | None = None
    agents_called: list[str] = Field(default_factory=list)
    """Those that may hold the work of other runs of the tree in a session."""


class Status(Record):
    """What a receipt or a listing needs, readable with no worker."""

    state: Open[State] = "working"
    committed: bool = False
    reason: str | None = None
    clean: bool | None = None
    canceled_at: float | None = None
    slow: bool | None = None


Standing = Literal["accepted", "already-canceling", "too-late"]


class Receipt(Record):
    """The answer to a cancel. `accepted` means recorded: a completion can still win the race."""

    answer: Standing
    """`accepted`, `already-canceling` or `too-late`."""


class CancelRequest(Record):
    """The argument of the signal `cancel`, and the reason of a cancel that a parent sends."""

    code: str = CLIENT_REQUESTED
    by: str | None = None
    note: str | None = None
    child: str | None = None
    door: str | None = None
    stop_by: float | None = Field(default=None, allow_inf_nan=False)
    selector: str | None = None
    """For the audit: that of the bulk cancel which this is part of."""
    keep: Keep = False
    """Paths are from the run, or from the `child`."""
    in_feed: bool = False
    """The sender, or an ancestor, writes it to the feed."""
    told: list[str] = Field(default_factory=list)
    """From a parent under 0.1.0: the keys of tasks whose agents its root was telling."""

    @property
    def reason(self) -> Reason:
        return Reason(code=self.code, by=self.by, note=self.note)

    @classmethod
    def from_cause(cls, text: str) -> Self:
        """From the reason of Temporal's own cancel, which is always of the whole run."""
        try:
            value = json.loads(text) if text.startswith("{") else text
        except (ValueError, RecursionError):
            value = text
        return cls.read(value).model_copy(update={"child": None})

    @classmethod
    def read(cls, value: object) -> Self:
        """Make the best of whatever came with a cancel. A bad argument must not lose it."""
        if not isinstance(value, dict):
            value = {"note": value or None}
        texts = {
            name: clip(str(value[name]), limit)
            for name, limit in TEXT_LIMITS.items()
            if value.get(name) not in (None, "")
        }
        try:
            others = {
                name: value[name]
                for name in ("stop_by", "keep", "in_feed", "told")
                if value.get(name) is not None
            }
            return cls.model_validate(texts | others)
        except ValidationError:
            return cls.model_validate(texts)


class Answer(Record):
    """The argument of the update `answer`. With no `to`, it is for the only open question."""

    value: Any
    to: str | None = None
    by: str | None = None
    question: str | None = None
    """The text that was answered, so that the answer is not taken for a later question's."""
    dry_run: bool = Field(default=False, exclude_if=lambda is_set: not is_set)
    """The update is refused either way, and so leaves nothing in history."""


class Notice(Record):
    """From a child delegation to its parent. The last one carries the child's ledger."""

    key: str
    spend: Spend | None = None
    asking: bool = False
    lease: float | None = None
    ledger: Snapshot | None = None


class Claim(Record):
    """A run's bid for a supersede key."""

    run: str
    started: float
    delegation: str
    principal: str | None
    key: str
    task_queue: str
    execution: str | None = None
    """The run's first."""

    def is_same(self, other: "Claim") -> bool:
        """Once a run is past retention, another may take its id."""
        executions = {self.execution, other.execution} - {None}
        return self.run == other.run and len(executions) < 2


Action = Literal["start", "watch", "answer", "stop"]


class Job(Record):
    action: Action
    call: Call

    @property
    def name(self) -> str:
        """The name of its batch, if it is the first there. No other watch of the run has it."""
        return f"{self.call.key}/{self.call.turn}"


class Batch(Record):
    """The argument of the activities that attend to agents and stop them."""

    jobs: list[Job]
    flushes: int = 0
    """How often the run has been sent output so far."""
    history_bytes: int = 0
    unwinding: bool = False
    """The whole run has been cancelled, or has failed."""
    lineage: Lineage | None = None
    identity: Identity | None = None
    execution: str | None = None
    """The one that scheduled it. After a reset, Temporal hands the same batch out for another."""
    owner: Execution | None = None
    """The run that gets the reports, if that is not the workflow which scheduled the batch."""


class Stops(Record):
    """The tasks to stop for a run that cannot do it."""

    owner: Execution
    task_queue: str
    grace: float
    tasks: list[TaskEntry]
    identity: Identity | None = None


class StepHeader(Record):
    """What the worker of a step's attempt needs to know. It travels as a header."""

    key: str
    task_queue: str
    """The run's."""
    timeout: float | None = None
    """After how long the worker ends the attempt. Temporal's own time-out is a little later."""
    max_silence: float | None = None
    """The same, from when the worker last reached Temporal with a heartbeat of its own."""
    has_undo: bool = False
    function: str | None = None
    """The `@effect` function of which the step is one call."""
    is_contender: bool = False
    asks_first: bool = False
    standing: dict[str, str] = Field(default_factory=dict)
    """By digest, what is left of each call in the run that failed and may have acted."""
    execution: str | None = None
    """The one that scheduled it. After a reset, Temporal hands the step out for another."""
    is_undo: bool = False
    """The activity is the step's undo."""
    lineage: Lineage | None = None
    on_cancel: OnStepCancel | None = None
    """With none, it is cancelled if it heartbeats, and otherwise awaited."""
    flushes: int = 0
    history_bytes: int = 0


class Renewal(Record):
    """A worker's request for a new activity to stand for one of its watches."""

    watch: str
    worker: str
    """Its own task queue."""
    silence: float
    """The heartbeat time-out."""


class WorkflowEnd(Record):
    """How a raw child workflow stands. With no `phase`, it is still open."""

    phase: Phase | None = None
    unclean: str | None = None


class Handover(Record):
    """What a run has left to its follow-up."""

    ledger: Snapshot
    closed_at: float | None = None
    grace: float = GRACE
    parent: Execution | None = None


class Continued(Record):
    """The memo of a workflow that has continued as new. Its argument has its whole ledger."""

    root: RunEntry
    """Here as well, because the ledger may be in the store, and the store may lose it."""
    started: float
    """When its first execution began."""
    number: int = 1
    """How many executions came before this one."""
    count: int = 0
    """How many entries the run's code has made."""


class ChildSnapshot(Record):
    """What a child delegation's own history says. With no `ledger`, it has none."""

    key: str
    ledger: Snapshot | None = None
    closed: bool = False


class Repair(Record):
    """An operator's order to a follow-up, about the entries with these `keys`."""

    action: Literal["retry", "resolve"]
    keys: list[str] = Field(default_factory=list)
    force: bool = False
    """Run the undos although a newer run has begun."""
    by: str | None = None
    note: str | None = None


class NewRun(Record):
    id: str
    input: Any = None
    options: Options
    memo: dict[str, Any] = Field(default_factory=dict)


class Order(Record):
    """To a follow-up, about a run that is clean: undo this work, or start a run to resume it."""

    decision: Decision
    force: bool = False
    """Although a newer run may have taken its `supersede` key."""
    new_run: NewRun | None = None
