"""One line of the ledger, as plain data: what all entries share, and a class for each kind.

    Entry              a branch, and what all have
      GroupEntry       a gather, a race or a quorum
      RunEntry         a delegation: the run itself, or a child
      Askable          a question
      ActionEntry      what can have an effect, and so an undo
        StepEntry
        TaskEntry      an agent's task, which is Askable too

Change one only through its Ledger, which journals the change. Times are Unix time.
"""

from collections.abc import Iterable
from typing import Annotated, Any, Literal, TypeGuard, TypeVar, get_args

from pydantic import BeforeValidator, Field, SerializeAsAny, model_validator

from countermand.model.calls import Call, OnCancel
from countermand.model.states import ENDED, LIVE, Phase
from countermand.model.values import (
    AttemptSpend,
    Budget,
    Decision,
    Identity,
    Keep,
    Reason,
    Record,
    Session,
    Spend,
    UnseenAttempt,
)

Kind = Literal["delegation", "branch", "group", "step", "agent", "question"]
RawCall = Literal["activity", "workflow", "nexus"]
Verdict = Literal["completed", "canceled", "failed"]
UndoState = Literal["running", "done", "failed", "held"]
Declared = Literal["irreversible", "read_only", "undeclared"]
Label = Annotated[str, Field(min_length=1, max_length=200)]

E = TypeVar("E", bound="Entry")

_DECLARED = get_args(Declared)
UNDO_TIMEOUT = 30.0
UNDO_ATTEMPTS = 5


class Entry(Record):
    key: str
    """Unique across runs, and the same on every attempt."""
    kind: Kind = "step"
    name: str = ""
    target: str = ""
    """The activity, agent or delegation."""
    parent: str | None = None
    order: tuple[int, ...] = ()
    """When it was registered. A child delegation's entries continue the child's own order."""
    owner: str = ""
    """The id of the one run that may stop and undo it."""
    phase: Phase = "queued"
    result: Any = None
    """A question's answer. Of other work, it is kept only where an undo will need it."""
    error: str | None = None
    error_at: str | None = None
    """The file and line of the user's code that raised it."""
    spend: Spend | None = None
    timeout: float | None = None
    on_cancel: OnCancel = "cancel"
    attempt: float | None = None
    """For a call inside a step: when the attempt that made it began."""
    unused: bool = False
    """The code made it, and never awaited it."""
    part_of: str | None = None
    """The tag of the model's loop, or of the tool call in one, that started it."""

    # In a run that resumes another.
    origin: str | None = None
    """Its key in the run that really did it, which its undo gets."""
    reused: bool = False
    claimed: Phase | None = None
    """Another entry has taken its place, so this one reads as unsent. Here is the phase it had."""
    fingerprint: str | None = None
    """Of its argument, where the run's history does not show that."""

    # The wind-down.
    reason: Reason | None = None
    """Why it is no longer wanted. For a scope, this is the cancel token."""
    stop_by: float | None = None
    keep: bool = False
    """If it completes, the wind-down leaves it standing."""
    caught: bool = False
    """It was under way when the wind-down reached it."""
    told: bool = False
    overdue: bool = False
    """Nothing waits for it any longer, though it has not been seen to end."""
    detached: bool = False
    obstacle: str | None = None
    begun: bool = False
    """A history that was cut off had started it, so nothing can now show that it had no effect."""
    behind_commit: bool = False
    """It came before something that took effect after a commit, in a history that was cut off."""
    unclean: str | None = None
    """What it left behind that has no entry here."""
    resolved: str | None = None
    """An operator's note on having mended it by hand."""

    @property
    def live(self) -> bool:
        return self.phase in LIVE

    @property
    def is_scope(self) -> bool:
        """Whether what is below it has names of its own, and a path that goes through it."""
        return self.kind in ("delegation", "branch")

    @property
    def is_kept(self) -> bool:
        return self.keep and self.phase == "completed" and self.error is None

    @property
    def is_inherited(self) -> bool:
        """It is work of the run that this one resumes, and no call has reused it."""
        return self.origin is not None and not self.reused

    @property
    def is_raw(self) -> bool:
        return isinstance(self, StepEntry) and self.raw is not None

    @property
    def is_committed(self) -> bool:
        return isinstance(self, RunEntry) and self.committed is not None

    @property
    def why_stopped(self) -> Reason | None:
        """A child delegation's own reason comes before its parent's."""
        return (self.cause if isinstance(self, RunEntry) else None) or self.reason

    @property
    def succeeded(self) -> bool:
        """It completed, and is still wanted."""
        return self.phase == "completed" and self.error is None and self.reason is None

    @property
    def decided(self) -> bool:
        """It has succeeded or never will."""
        return self.phase in ENDED or self.error is not None or self.reason is not None


class GroupEntry(Entry):
    contest: bool = False
    """A race or a quorum."""
    limit: int | None = None
    """How many members of a group may run at once."""


class Askable(Entry):
    question: str | None = None
    choices: list[str] = Field(default_factory=list)
    tool: str | None = None
    arguments: Any = None
    """For an approval of a call: its tool's name, and its arguments as JSON."""
    answer_schema: dict[str, Any] | None = None
    """The JSON schema that changed arguments, or a typed answer, must fit."""
    call_number: int | None = None
    """Which of the workflow's calls of that tool it is for, asked about or not."""
    continues: bool = False
    """A no does not cancel the run."""
    answer_keys: list[str] = Field(default_factory=list)
    """The ids of the updates that answered it. Temporal forgets them with each history."""


class ActionEntry(Entry):
    declared: Declared | None = None
    """What is said of one that has no undo. `undeclared` is a tool of which nobody has said."""
    host: Label | None = None
    input: Any = None
    input_lost: bool = False
    result_lost: bool = False
    """The store no longer has the value."""
    digest: str | None = None
    """Of a tool's name and arguments."""
    wound_down: bool = False
    """It is undeclared, and a scope around it is no longer wanted."""

    # Its undo.
    undo: str | None = None
    undo_timeout: float = UNDO_TIMEOUT
    undo_attempts: int = UNDO_ATTEMPTS
    wait_for_clean: bool = False
    independent: bool = False
    """Its undo may run beside that of another entry which says so too."""
    undo_state: UndoState | None = None
    undo_error: str | None = None
    undo_retry: bool = False
    """Its undo has used its attempts, and is tried again without a person."""
    undo_spend: dict[str, Spend | None] = Field(default_factory=dict)
    """By the id of each run that sent an undo message for it. None is not known."""
    overruns: dict[str, bool] = Field(default_factory=dict)
    """Attempts at it, or at its undo, that went on past their time, and whether each has ended."""
    undone_after: int = 0
    """How many of those had ended when its undo last began."""
    released: bool = False
    """An operator said to run its undo, whatever holds it."""
    unseen: bool = False
    """Temporal stopped waiting for an attempt at this step, and nobody saw that attempt end."""
    unseen_attempts: list[UnseenAttempt] = Field(default_factory=list)
    """All such attempts, or none if any cannot be traced. See `unseen.py`."""
    refused: bool = False
    """The agent turned it down, so its undo, which has no key, could only reverse other work."""

    @model_validator(mode="before")
    @classmethod
    def _from_options(cls, given: Any) -> Any:
        """Code declares it with one option for each, and up to 0.2.0 it was stored so."""
        said = [*filter(given.get, _DECLARED)] if isinstance(given, dict) else ()
        return {**given, "declared": said[0]} if said else given

    @property
    def step_key(self) -> str:
        return self.origin or self.key

    @property
    def is_irreversible(self) -> bool:
        return self.declared == "irreversible"

    @property
    def is_overrunning(self) -> bool:
        return not all(self.overruns.values())

    @property
    def is_overtaken(self) -> bool:
        """An attempt has ended since its undo began, so the undo may have come too soon."""
        return sum(self.overruns.values()) > self.undone_after


class StepEntry(ActionEntry):
    attempts: dict[int, AttemptSpend] = Field(default_factory=dict)
    """For a step, by number: the attempts that have reported. `spend` is their sum."""
    interrupt: bool = False
    """A cancel ends this step's attempt at once."""
    result_key: str | None = None
    """Where the result is in what the activity returns: keys, joined by dots."""
    function: str | None = None
    """The `@effect` function of which this step is one call."""
    raw: RawCall | None = None
    """The code made this step with one of Temporal's own calls, and not through its Saga."""
    asks_first: bool = False
    """The run may have a result for an `@effect` call of it, so each must ask before it acts."""
    run_id: str | None = None
    execution: str | None = None
    """These two are of a plain child workflow, as they are of a RunEntry."""

    def result_in(self, returned: Any) -> Any:
        """A step's result, from the JSON that its activity returned."""
        for key in self.result_key.split(".") if self.result_key else ():
            returned = returned.get(key) if isinstance(returned, dict) else None
        return returned


class TaskEntry(ActionEntry, Askable):
    protocol: str | None = None
    task_id: str | None = None
    context_id: Annotated[str, Field(min_length=1)] | None = None
    conversation: str | None = None
    """The `context_id` that the code gave."""
    resumed_conversation: str | None = None
    """That of the task that it goes on from. A replay holds the code to `conversation` alone."""
    cwd: str | None = None
    session: Session | None = None
    killed: bool = False

    # Its messages.
    turn: int = 0
    in_doubt: bool = False
    """An earlier send may have been accepted."""
    question_id: str | None = None
    moves_on: bool = False
    """Its question may be settled elsewhere."""
    answered: bool = False
    unplaced: bool = False
    """An answer is out, which some agents take as a new task, and its fate is not known yet."""
    lost_answer: bool = False
    """An answer was still unplaced when the next one was given."""

    # Its watcher.
    watched: bool = False
    streaming: bool = False
    last_word: bool = False
    """The watcher saw it end, so the output that it sent is all there is."""
    linger_until: float | None = None
    holder: str | None = None

    def call(self, **fields: Any) -> Call:
        """What an adapter needs to know of this agent's task."""
        return Call(
            key=self.key,
            agent=self.target,
            run=self.owner,
            context_id=self.context_id or self.key,
            conversation=self.conversation or self.resumed_conversation or self.key,
            task_id=self.task_id,
            on_cancel=self.on_cancel,
            question=self.question_id if self.answered else None,
            has_undo=self.undo is not None,
            resent=self.in_doubt,
            unplaced=self.unplaced,
            lost_answer=self.lost_answer,
            turn=self.turn,
            **fields,
        )


class RunEntry(Entry):
    run_id: str | None = None
    """Its workflow id."""
    execution: str | None = None
    """Temporal's id for its first run, which tells it from a later use of the workflow id."""
    identity: Identity | None = None
    """Whose credentials its agents are called with."""
    labels: dict[str, str] = Field(default_factory=dict)
    grace: float | None = None
    budget: Budget | None = None
    sessions: dict[str, Session] = Field(default_factory=dict)
    """Its latest with each agent that keeps them."""
    verdict: Verdict | None = None
    committed: int | None = None
    """The `order` of the first entry past the point of no return."""
    late_cancel: Reason | None = None
    superseded_by: str | None = None
    """A newer run that has its `supersede` key, and whose work a late undo could overwrite."""
    cut_off: bool = False
    """The run was reset, and has yet to take in what the history that was cut off had started."""
    warnings: list[str] = Field(default_factory=list)
    stranded: list[str] = Field(default_factory=list)
    """The runs in its tree whose workflow task fails. Only a reader of history can know."""
    canceled_at: float | None = None
    stopped_at: float | None = None
    settled_at: float | None = None

    # After a stop.
    keep_on: list[str] = Field(default_factory=list)
    keep_below: list[str] = Field(default_factory=list)
    """For a child: the paths in it that its cancel is to keep."""
    decisions: list[Decision] = Field(default_factory=list)
    resumed_from: str | None = None
    resumed_by: str | None = None
    inherits: str | None = None
    """For a child: the key of the one that it resumes, which its parent has inherited."""

    # A child.
    adopt: bool = False
    provisional: bool = False
    """A child delegation in a race or a quorum that it has not won. It counts as adopted."""
    cause: Reason | None = None
    """The reason that a child gives for itself."""
    spend_below: Spend | None = None
    """What a child has said that its tree has spent, until its entries arrive."""
    asking: bool = False
    """A child says that something in its tree waits for a person."""
    lease: float | None = None
    """Until when a child is awaited past the grace: it is undoing, or its ledger is on its way."""

    @property
    def to_keep(self) -> Keep:
        """What a cancel of it says."""
        return self.keep or self.keep_below or False


_CLASSES: dict[str, type[Entry]] = {
    "delegation": RunEntry,
    "group": GroupEntry,
    "step": StepEntry,
    "agent": TaskEntry,
    "question": Askable,
}


def class_of(kind: str) -> type[Entry]:
    return _CLASSES.get(kind, Entry)


def entry_of(fields: Any) -> Entry:
    """An entry of the class that its `kind` has. What is stored is flat, whatever the class."""
    if isinstance(fields, Entry):
        return fields
    return class_of(fields.get("kind", "step")).model_validate(fields)


def is_a(entry: Entry, cls: type[E]) -> TypeGuard[E]:
    """For long loops: a workflow's sandbox wraps `isinstance`, which makes that far slower."""
    return cls in type(entry).__mro__


def only(cls: type[E], entries: Iterable[Entry]) -> list[E]:
    return [entry for entry in entries if is_a(entry, cls)]


AnyEntry = Annotated[SerializeAsAny[Entry], BeforeValidator(entry_of)]
WorkflowEntry = RunEntry | StepEntry
"""A child delegation, or a plain child workflow."""
