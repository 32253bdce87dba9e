"""One line of the ledger: a step, a child, a scope or a question, as plain data."""

from typing import Annotated, Any, Literal

from pydantic import Field

from countermand.model.calls import OnCancel
from countermand.model.states import ENDED, LIVE, Phase
from countermand.model.values import Budget, Reason, Record, Spend

Kind = Literal["delegation", "branch", "group", "step", "agent", "question"]
Verdict = Literal["completed", "canceled", "failed"]
UndoState = Literal["running", "done", "failed", "held"]
Label = Annotated[str, Field(min_length=1, max_length=200)]

UNDO_TIMEOUT = 30.0
UNDO_ATTEMPTS = 5


class Entry(Record):
    """Change one only through its Ledger, which journals the change. Times are Unix time."""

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
    error: str | None = None
    spend: Spend | None = None

    # What was declared.
    undo: str | None = None
    undo_timeout: float = UNDO_TIMEOUT
    undo_attempts: int = UNDO_ATTEMPTS
    irreversible: bool = False
    wait_for_clean: bool = False
    on_cancel: OnCancel = "cancel"
    adopt: bool = False
    contest: bool = False
    """A race or a quorum."""
    timeout: float | None = None
    host: Label | None = None
    input: Any = None
    result: Any = None
    """Like `input`, kept only where an undo will need it."""

    # The wind-down.
    reason: Reason | None = None
    """Why it is no longer wanted. For a scope, this is the cancel token."""
    stop_by: float | None = None
    caught: bool = False
    """It was under way when the wind-down reached it."""
    told: bool = False
    overdue: bool = False
    """Nothing waits for it any longer, though it has not been seen to end."""
    detached: bool = False
    obstacle: str | None = None
    undo_state: UndoState | None = None
    undo_error: str | None = None
    released: bool = False
    """An operator said to run its undo, whatever holds it."""
    resolved: str | None = None
    """An operator's note on having mended it by hand."""
    unclean: str | None = None
    """What it left behind that has no entry here."""

    # An agent's task.
    protocol: str | None = None
    task_id: str | None = None
    context_id: Annotated[str, Field(min_length=1)] | None = None
    turn: int = 0
    in_doubt: bool = False
    """An earlier send may have been accepted."""
    answered: bool = False
    unplaced: bool = False
    """An answer is out, which some agents take as a new task, and its fate is not known yet."""
    watched: bool = False
    streaming: bool = False
    last_word: bool = False
    """The watcher saw it end, so the output that it sent is all there is."""
    linger_until: float | None = None
    holder: str | None = None
    killed: bool = False
    question: str | None = None
    question_id: str | None = None
    choices: list[str] = Field(default_factory=list)

    # A delegation: the run itself, or a child.
    run_id: str | None = None
    """Its workflow id."""
    verdict: Verdict | None = None
    cause: Reason | None = None
    """The reason that a child gives for itself."""
    committed: int | None = None
    """The `order` of the first entry past the point of no return."""
    late_cancel: Reason | None = None
    grace: float | None = None
    budget: Budget | None = None
    spend_below: Spend | None = None
    """What a child has said that its tree has spent, until its entries arrive."""
    asking: bool = False
    """A child says that something in its tree waits for a person."""
    lease: float | None = None
    """Until when a child is awaited past the grace: it is undoing, or its ledger is on its way."""
    canceled_at: float | None = None
    stopped_at: float | None = None
    settled_at: float | None = None

    @property
    def live(self) -> bool:
        return self.phase in LIVE

    @property
    def succeeded(self) -> bool:
        """It completed, and is still wanted."""
        return self.phase == "completed" and self.error is None and self.reason is None

    @property
    def decided(self) -> bool:
        """It has succeeded or never will."""
        return self.phase in ENDED or self.error is not None or self.reason is not None
