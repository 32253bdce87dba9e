"""Tells a run's story as events, from the same records that rebuild its ledger."""

from operator import not_
from typing import Any, Literal

from pydantic import Field

from countermand.model import entry_status
from countermand.model.calls import Report
from countermand.model.conversation import record
from countermand.model.conversation.record import ToolCall
from countermand.model.effect_calls import digest
from countermand.model.entry import ActionEntry, Askable, Entry, RunEntry, TaskEntry
from countermand.model.entry_status import EffectState, State, Stop
from countermand.model.ledger import Ledger, Page
from countermand.model.messages import Notice
from countermand.model.outcome import Outcome, budget_warning, kind_of, source_of, state_of
from countermand.model.reports import apply_report, take_notice
from countermand.model.transcript import Chunk, Transcript
from countermand.model.values import Open, Reason, Record


class Event(Record):
    """One thing that happened in a run's tree. Readers must expect new types.

    - `state`: the run's own `state` changed, perhaps with a `reason`.
    - `status`: the `state`, `stop` or `effect` of the step or child at `source` changed.
    - `progress`: `source` says `text`.
    - `artifact`: `source` produced `chunk`.
    - `question`: `source` asks `text`, perhaps with `choices`.
    - `call`: a model's loop begins a `call` of a tool.
    - `result`: that `call` has ended. None comes if it was stopped.
    - `outcome`: the last event. The run has settled.
    """

    type: Open[
        Literal["state", "status", "progress", "artifact", "question", "call", "result", "outcome"]
    ]
    offset: str = ""
    """Give this to `events()` to go on after this event."""
    time: float = 0
    source: str = ""
    kind: str | None = None
    state: Open[State] | None = None
    stop: Open[Stop] | None = None
    effect: Open[EffectState] | None = None
    reason: Reason | None = None
    text: str | None = None
    choices: list[str] = Field(default_factory=list)
    tool: str | None = Field(default=None, exclude_if=not_)
    arguments: Any = Field(default=None, exclude_if=lambda value: value is None)
    answer_schema: dict[str, Any] | None = Field(default=None, exclude_if=not_)
    """These three are a Question's. A status has `tool` if it is of a call inside a step."""
    chunk: Chunk | None = None
    outcome: Outcome | None = None
    reused: bool = Field(default=False, exclude_if=not_)
    call: ToolCall | None = Field(default=None, exclude_if=not_)
    call_id: str | None = Field(default=None, exclude_if=not_)
    """For a status or a question: the call that its work is part of."""
    approval: str | None = Field(default=None, exclude_if=not_)
    """For a call inside a step, and for its approval: the path of that approval."""
    declined: bool = Field(default=False, exclude_if=not_)
    """For the status of such an approval: the answer was no."""


class EventBuilder:
    """Rebuilds one workflow's ledger. The same history always gives the same events."""

    def __init__(self, carried: Ledger | None = None) -> None:
        self.ledger = carried
        self._told: dict[str, Event] = {}
        self._asked: dict[str, str | None] = {}
        self._shown: dict[str, Transcript] = {}
        self._approved: dict[str, Askable] = {}
        """By path, the approvals inside steps whose calls have yet to begin."""
        self._state = state_of(carried) if carried else None

    def page(self, page: Page) -> list[Event]:
        if self.ledger is None:
            self.ledger = Ledger(RunEntry.model_validate(page.changes[0]))
        # A page is one moment, so nothing is told of an entry until all of it has been applied.
        entries = [self.ledger.redo(change) or self.ledger.root for change in page.changes]
        begins = self._state is None or state_of(self.ledger) == "canceling"
        events, done = self._run_state() if begins else [], 0
        for before, report in page.output:
            events += self._changes(entries[done:before])
            if (entry := self.ledger.entries.get(report.key)) is not None:
                heard = self._hear(report)
                events += [] if entry.is_inherited else heard
            done = before
        return events + self._changes(entries[done:]) + self._run_state()

    def reports(self, reports: list[Report]) -> list[Event]:
        assert self.ledger is not None
        known = [report for report in reports if report.key in self.ledger.entries]
        return [event for report in known for event in self._hear(report)] + self._run_state()

    def notice(self, notice: Notice) -> list[Event]:
        assert self.ledger is not None
        if notice.key not in self.ledger.entries:
            return []  # A reset repeats the signals of the history that it cut off.
        with self.ledger.quietly():
            take_notice(self.ledger, notice)
        child = self.ledger.entries[notice.key]
        return self._changes([] if child.live else [child]) + self._run_state()

    def _hear(self, report: Report) -> list[Event]:
        assert self.ledger is not None
        entry = self.ledger.entries[report.key]
        task = entry if isinstance(entry, TaskEntry) and entry.protocol is None else None
        with self.ledger.quietly():
            chunks = apply_report(self.ledger, report)
        if report.read_back and report.chunks and entry.key not in self._shown:
            self._shown[entry.key] = self.ledger.streamed(entry)
        if (shown := self._shown.get(entry.key)) is not None:
            # Two sources now speak of this output: tell only how their joint result has changed.
            whole = self.ledger.transcript(entry).chunks()
            edits = (shown.apply(each.model_copy(update={"replace": True})) for each in whole)
            chunks = [edit for edit in edits if edit]
        if entry.is_scope and any(map(record.is_record, report.chunks)):
            return [] if entry.reused else _calls_in(chunks, self.ledger.path(entry))
        events = [
            Event(type="artifact", source=source_of(self.ledger, entry, chunk), chunk=chunk)
            for chunk in chunks
        ]
        warning = budget_warning(self.ledger, task) if task else None  # With the first news of it.
        events += [
            Event(type="progress", source=self.ledger.path(entry), text=text)
            for text in (warning, report.progress)
            if text is not None
        ]
        return events + self._changes([entry])

    def _changes(self, entries: list[Entry]) -> list[Event]:
        assert self.ledger is not None
        events = []
        for entry in entries:
            if entry is self.ledger.root or entry.kind == "group" or entry.phase == "queued":
                continue
            if entry.claimed or (entry.is_inherited and (entry.reason is None or entry.is_scope)):
                continue
            if not self.ledger.owns(entry):
                continue  # Its own run's history tells of it.
            source = self.ledger.path(entry)
            status = _status(entry, source)
            status.call_id = record.call_of(self.ledger, entry)
            self._link_approval(entry, status)
            if self._told.get(entry.key) != status:
                self._told[entry.key] = status
                events.append(status.model_copy())
            if not isinstance(entry, Askable):
                continue
            question = entry.question if entry_status.is_asking(entry) else None
            if question is not None and question != self._asked.get(entry.key):
                about = entry.model_dump(include={"choices", "tool", "arguments", "answer_schema"})
                about |= {"call_id": status.call_id, "approval": status.approval}
                events.append(Event(type="question", source=source, text=question, **about))
            self._asked[entry.key] = question
        return events

    def _link_approval(self, entry: Entry, status: Event) -> None:
        told = self._told.get(entry.key)
        if entry.attempt is None:
            return
        if isinstance(entry, Askable) and entry.kind == "question" and entry.tool:
            status.approval = status.source
            answer = entry.result.get("value") if isinstance(entry.result, dict) else None
            status.declined = answer == "no"
            if answer == "yes" and told != status:
                self._approved[status.source] = entry
        elif told is not None:
            status.approval = told.approval
        elif isinstance(entry, ActionEntry):
            fitting = [path for path, each in self._approved.items() if _approves(each, entry)]
            if fitting:
                status.approval = fitting[0]
                del self._approved[fitting[0]]

    def _run_state(self) -> list[Event]:
        assert self.ledger is not None
        before, self._state = self._state, state_of(self.ledger)
        if before == self._state:
            return []
        return [Event(type="state", state=self._state, reason=self.ledger.root.reason)]


def _calls_in(chunks: list[Chunk], source: str) -> list[Event]:
    items = (item for chunk in chunks for item in record.items_in(chunk))
    return [
        Event(type="call" if item.kind == "called" else "result", source=source, call=item.call)
        for item in items
        if isinstance(item, record.Called | record.Returned)
    ]


def _approves(yes: Askable, call: ActionEntry) -> bool:
    """Only a call with an undo has its arguments in the ledger, and those have their defaults."""
    if (yes.parent, yes.attempt, yes.tool) != (call.parent, call.attempt, call.target):
        return False
    if not (isinstance(yes.arguments, dict) and isinstance(yes.result, dict)):
        return False
    arguments = yes.arguments | yes.result.get("changes", {})
    if isinstance(call.input, dict):
        return all(call.input.get(name) == value for name, value in arguments.items())
    return call.digest in (None, digest(call.target or "", arguments))


def _status(entry: Entry, source: str) -> Event:
    is_step = entry_status.is_step(entry)
    is_child = not is_step and entry.kind != "question"
    action = entry if isinstance(entry, ActionEntry) and (is_step or entry.undo) else None
    return Event(
        type="status",
        source=source,
        kind=kind_of(entry),
        reused=entry.reused,
        state=entry_status.state(entry),
        stop=entry_status.stop(entry) if is_child else None,
        effect=entry_status.effect(action) if action else None,
        text=entry_status.detail(entry),
        tool=entry.target if is_step and entry.attempt is not None else None,
    )
