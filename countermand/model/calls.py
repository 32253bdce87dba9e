"""What a workflow tells an agent's adapter (a Call), and what it hears back (Reports)."""

from typing import Literal

from pydantic import Field

from countermand.model.transcript import Chunk
from countermand.model.values import AttemptSpend, Part, Reason, Record, Session, Spend

OnCancel = Literal["cancel", "finish", "detach"]

OnStepCancel = Literal["wait", "interrupt"]

SessionUse = Literal[
    "open",
    # An earlier send is opening it, on a worker that is not known yet.
    "join",
    "continue",
    # No other session will do, even if this one never held anything.
    "undo",
]

TaskState = Literal[
    "working",
    "input-required",
    # The task has ended, and the adapter has checked that as well as the protocol allows.
    "completed",
    "canceled",
    "failed",
    # It is certain that the agent took nothing on.
    "unsent",
    # The fate of the send is unknown, and the config says that it is safe to repeat.
    "resend",
]

ENDED: tuple[TaskState, ...] = ("completed", "canceled", "failed")


class Call(Record):
    """All that is known of one task. Any worker can act on it, having seen nothing before."""

    key: str
    """Unique across runs and safe in a header. It serves as the message id."""
    agent: str
    run: str = ""
    """The id of the run that owns the task."""
    parts: list[Part] = Field(default_factory=list)
    """The message for `start`, the answer for `answer`, and otherwise empty."""
    context_id: str = ""
    """Recorded before the send, so that a task whose reply was lost can be looked up."""
    conversation: str = ""
    """The context that the run gave, or else the key. It never changes, as `context_id` may."""
    task_id: str | None = None
    on_cancel: OnCancel = "cancel"
    deadline: float | None = None
    """When the work will be cancelled if it has not ended, in Unix time."""
    cwd: str | None = None
    question: str | None = None
    """For `answer`: the `question` of the report that is being answered."""
    has_undo: bool = False
    session: Session | None = None
    """For `start`, with an agent that keeps sessions."""
    session_use: SessionUse = "open"
    keeps_session: bool | None = None
    """For `stop`: whether other work still needs the task's session, if that is known."""
    resent: bool = False
    """An earlier send may have begun a task other than this one."""
    unplaced: bool = False
    """Nobody knows yet which task took the latest answer."""
    lost_answer: bool = False
    """Nobody learned which task took an earlier answer."""
    reason: Reason | None = None
    """For `stop`."""
    stop_by: float | None = None
    """For `stop`: when the grace ends, in Unix time."""
    turn: int = 0
    """Counts the times that the task has been handed to a worker."""
    trace: dict[str, str] = Field(default_factory=dict)
    """W3C trace context headers for the agent, filled in by the worker."""


class AncestorCancel(Record):
    """A cancel that a worker learned of from the feed, and that the run may not have seen."""

    reason: Reason
    stop_by: float
    time: float


class Report(Record):
    """News of one task. A field left at its default says nothing."""

    task_id: str | None = None
    context_id: str | None = None
    state: TaskState | None = None
    detail: str | None = None
    """Why it is `failed`, `canceled` or `unsent`; the question when it is `input-required`."""
    choices: list[str] = Field(default_factory=list)
    """The only answers that the question takes, if it limits them."""
    question: str | None = None
    """Names the question, so that an answer to a withdrawn one is not taken for the next."""
    retry_in: float | None = None
    """With `unsent`: another try may succeed, after at least this many seconds."""
    throttled: bool = False
    """With `retry_in`: the agent is only busy, so this does not count as a refusal."""
    moves_on: bool = False
    """With `input-required`: it may go on with no answer of ours, so it is still watched."""
    progress: str | None = None
    chunks: list[Chunk] = Field(default_factory=list)
    usage: Spend | None = None
    """The task's running total."""
    fault: str | None = None
    """The task cannot be followed and may still be running, so it fails and is stopped."""
    obstacle: str | None = None
    """From `stop`: why the task does not count as stopped yet."""
    unclean: str | None = None
    """With an end: what the agent itself says that it left behind."""
    killed: bool = False
    """With an end: its processes were ended by force, and all are gone."""
    refused: bool = False
    """With an end: the agent turned the work down, and an undo could reverse something else."""
    deferred: bool = False
    """From `stop`: ask again once the task's session can be ended, which alone would stop it."""
    session: Session | None = None
    placed: bool = False
    """The latest answer was refused, or went to the task that is being followed."""
    streaming: bool = False
    """The watcher gets output that a read-back may lack, so its last word is worth a short wait."""
    held: bool = False
    """The work dies with this worker's connection, so a draining worker holds on to it."""
    local: bool = False
    """`stop` and `answer` must run in this worker's process."""

    # The rest is filled in by the worker, not by adapters.
    key: str = ""
    turn: int = 0
    protocol: str | None = None
    holder: str | None = None
    """The task queue of the worker for which the task is `local`."""
    read_back: bool = False
    """This comes from `stop`, not from the watcher."""
    caught: bool = False
    """The work was stopped for a cancel that its run has yet to see."""
    unseen: bool = False
    """This is of a step: an attempt passed its time-out, and nobody saw it end."""
    workers: list[str] = Field(default_factory=list)
    """With `unseen`: those that had the attempts so far, if all are known."""
    overruns: dict[str, bool] = Field(default_factory=dict)
    """Attempts at a step or an undo that went on past their time, and whether each has ended."""
    attempt: AttemptSpend | None = None
    """This is from a step's code, and `turn` is the number of the attempt."""
    undo_run: str | None = None
    """This run sends an undo message for the entry, and `usage` is what that has cost."""
    root_cancel: AncestorCancel | None = None
    """With an end or a fault: this cancel may have caused it, so the run must wind down too."""

    @property
    def has_output(self) -> bool:
        return bool(self.chunks or self.progress or self.attempt)
