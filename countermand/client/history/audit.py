"""Who asked for what in a run's tree, what each child answered, and where the time went."""

import json
from typing import Any

from pydantic import Field
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client
from temporalio.service import RPCError

from countermand.client.history import earlier_runs, executions, follow_ups
from countermand.client.history.reader import History, kind, time_of
from countermand.client.history.tree import read_child
from countermand.client.rpc import describe, is_gone
from countermand.model import names
from countermand.model.entry import RunEntry, only
from countermand.model.messages import CancelRequest, Execution
from countermand.model.values import Reason, Record
from countermand.model.views.events import Event

_UNDO_ENDS = ("undone", "undo-failed", "undo-held")


class Line(Record):
    """`what` is cancel, canceling, told, obstacle, stopped, undo, answer, repair, and so on."""

    time: float
    what: str
    source: str = ""
    by: str | None = None
    door: str | None = None
    reason: Reason | None = None
    text: str | None = None


class Span(Record):
    name: str
    start_ms: int
    ms: int


class Audit(Record):
    id: str
    lines: list[Line] = Field(default_factory=list)
    waterfall: list[Span] = Field(default_factory=list)
    """From the first cancel, or the failure, until the run settled."""


async def audit(client: Client, run: str) -> Audit:
    lines: list[Line] = []
    if (latest := await describe(client, run)) is not None:
        execution = latest.run_id
    elif (left := await earlier_runs.latest(client, run)) is not None:
        execution = left.execution.execution
    else:
        execution = (await client.get_workflow_handle(run).describe()).run_id  # It says why not.
    await _read_run(client, Execution(run=run, execution=execution), "", lines)
    waterfall = _waterfall(sorted(lines, key=lambda line: line.time))
    ids = await follow_ups.listed(client, run)
    for name, tree in (await earlier_runs.in_debt(client, run, execution, ids)).items():
        await _read_run(client, tree.execution, name, lines)
    return Audit(id=run, lines=sorted(lines, key=lambda line: line.time), waterfall=waterfall)


async def _read_run(client: Client, run: Execution, path: str, lines: list[Line]) -> None:
    """All that Temporal still has of a run, which ends with this execution, and its follow-up."""
    own, ledger = await describe(client, run.run, run.execution), None
    for kept in filter(None, [own, *await follow_ups.after(client, run.run, run.execution)]):
        history = History(client, kept.id, await executions.earliest(client, kept))
        await _Reader(client, history, path, lines).read()
        ledger = history.builder.ledger or ledger
    if ledger is None:
        return
    for each in ledger.root.decisions if not path else ():
        text = f"as {ledger.root.resumed_by}" if each.verb == "resume" else ", ".join(each.names)
        what = "undo-asked" if each.verb == "undo" else each.verb
        time = each.time or ledger.root.canceled_at or 0
        lines.append(Line(time=time, what=what, by=each.by, text=text or "all"))
    for child in only(RunEntry, ledger.subtree(ledger.root)[1:]):
        is_own = ledger.home(child) is ledger.root
        if is_own and child.run_id and (below := await read_child(client, child)):
            await _read_run(client, below.execution, _join(path, ledger.path(child)), lines)


def _join(path: str, name: str) -> str:
    return f"{path}/{name}".strip("/")


class _Reader:
    def __init__(self, client: Client, history: History, path: str, lines: list[Line]) -> None:
        self._client = client
        self._history = history
        self._path = path
        self._lines = lines
        self._said: dict[tuple[str, str], str | None] = {}
        self._told: dict[str, Line] = {}
        self._unpaired: list[tuple[str, CancelRequest]] = []

    async def read(self) -> None:
        history = self._history
        try:
            async for record, events in history.events(wait=False):
                await self._record(record)
                for event in events:
                    self._event(event)
        except RPCError as error:
            if not is_gone(error):
                raise

    def _at(self, source: str) -> str:
        return _join(self._path, source)

    def _add(self, time: float, what: str, source: str = "", **fields: Any) -> None:
        self._lines.append(Line(time=time, what=what, source=self._at(source), **fields))

    def _add_once(self, time: float, what: str, source: str, text: str | None) -> None:
        if self._said.get((what, source), "") != text:
            self._said[what, source] = text
            self._add(time, what, source, text=text)
            if what == "told":
                self._told[source] = self._lines[-1]
            elif what == "stopped" and (told := self._told.get(source)):
                # A worker that follows the feed can stop a task before the run records the telling.
                told.time = min(told.time, time)

    async def _record(self, record: HistoryEvent) -> None:
        history, time, details = self._history, time_of(record), getattr(record, kind(record))
        following = history.run.startswith(names.FOLLOW_UP)
        match kind(record).removesuffix("_event_attributes"):
            case "workflow_execution_started" if history.number:
                self._add(time, "continued")
            case "workflow_execution_started" if following:
                self._add(time, "follow-up", text="took over")
            case "workflow_execution_completed" if following:
                self._add(time, "follow-up", text="nothing is left")
            case "workflow_execution_started" if not self._path:
                self._add(time, "started", by=details.identity)
            case "workflow_execution_terminated":
                self._add(time, "terminated", by=details.identity, text=details.reason or None)
            case "workflow_execution_timed_out":
                self._add(time, "timed-out")
            case "workflow_execution_signaled" if details.signal_name == names.CANCEL:
                self._cancel(time, history.cancels[-1], "signal", details.identity)
            case "workflow_execution_cancel_requested":
                self._native_cancel(time, details.cause, details.identity)
            case "workflow_execution_update_accepted":
                given = details.accepted_request.input
                for argument in given.args.payloads[:1]:
                    self._update(time, given.name, await history.decode(argument))
        for report in history.heard:
            if (entry := history.ledger.entries.get(report.key)) is None:
                continue
            if report.root_cancel and entry.caught:
                self._add_once(report.root_cancel.time, "told", history.ledger.path(entry), None)
            if report.obstacle:
                self._add_once(time, "obstacle", history.ledger.path(entry), report.obstacle)

    def _native_cancel(self, time: float, cause: str, identity: str) -> None:
        if not cause.startswith(names.PREFIX):  # Or the run asked for it, to close as Canceled.
            self._cancel(time, CancelRequest.from_cause(cause), "temporal", identity)

    def _cancel(self, time: float, request: CancelRequest, door: str, identity: str) -> None:
        # Our own doors send a first cancel both as our signal and as Temporal's cancel.
        twin = ("signal" if door == "temporal" else "temporal", request)
        if request.door is not None and twin in self._unpaired:
            self._unpaired.remove(twin)
            return
        self._unpaired.append((door, request))
        self._add(
            time,
            "cancel",
            request.child or "",
            by=request.by or identity or None,
            door=request.door or door,
            reason=request.reason,
            text=request.selector and f"of all runs with {request.selector}",
        )

    def _update(self, time: float, name: str, value: dict[str, Any]) -> None:
        ledger = self._history.ledger
        if name == names.ANSWER:
            said = json.dumps(value.get("value"), ensure_ascii=False)[:200]
            self._add(time, "answer", value.get("to") or "", by=value.get("by"), text=said)
        elif name == names.REPAIR:
            entries = [
                ledger.entries[key] for key in value.get("keys", []) if key in ledger.entries
            ]
            text = ": ".join(filter(None, (value["action"], value.get("note"))))
            for source in [ledger.path(entry) for entry in entries] or [""]:
                self._add(time, "repair", source, by=value.get("by"), text=text)

    def _event(self, event: Event) -> None:
        if (
            event.type == "state"
            and not self._path
            and not self._history.run.startswith(names.FOLLOW_UP)
        ):
            if event.state in ("canceling", "completed", "canceled", "failed"):
                what = "canceling" if event.state == "canceling" else "settled"
                self._add(event.time, what, reason=event.reason, text=event.state)
        elif event.type == "status" and event.kind not in ("question", "branch"):
            if event.state == "canceling":
                what = "awaited" if event.kind == "step" else "told"
                self._add_once(event.time, what, event.source, None)
            elif event.stop not in (None, "not-started") or ("awaited", event.source) in self._said:
                how = event.stop or ("unknown" if event.effect == "unknown" else event.state)
                self._add_once(event.time, "stopped", event.source, how)
            if event.effect == "undoing":
                self._add_once(event.time, "undo", event.source, "undoing")
            elif event.effect in _UNDO_ENDS:
                failure = f": {event.text}" if event.effect == "undo-failed" else ""
                self._add_once(event.time, "undo", event.source, f"{event.effect}{failure}")


def _waterfall(lines: list[Line]) -> list[Span]:
    own = [line for line in lines if not line.source]
    end = next(
        (line.time for line in own if line.what == "settled"), lines[-1].time if lines else 0
    )
    seen = next((line.time for line in own if line.what == "canceling"), None)
    asked = next((line.time for line in own if line.what == "cancel"), None)
    settled = next((line for line in own if line.what == "settled"), None)
    if seen is None and (asked is None or (settled and settled.text != "canceled")):
        return []
    seen = end if seen is None else seen
    began = seen if asked is None else min(asked, seen)
    spans, open_since = [("reach the run", began, seen)] * (began < seen), {}
    for line in (line for line in lines if line.source and seen <= line.time <= end):
        action = "undo" if line.what == "undo" else "stop"
        if line.what in ("told", "awaited") or line.text == "undoing":
            open_since[f"{action} {line.source}"] = line.time
        elif line.what in ("stopped", "undo") and f"{action} {line.source}" in open_since:
            spans.append(
                (f"{action} {line.source}", open_since.pop(f"{action} {line.source}"), line.time)
            )
    spans += [(name, since, end) for name, since in open_since.items()]
    last = max((finish for _, _, finish in spans), default=began)
    spans += [("settle", last, end)] * (last < end)
    return [
        Span(name=name, start_ms=round((start - began) * 1000), ms=round((finish - start) * 1000))
        for name, start, finish in sorted(spans, key=lambda span: span[1:])
    ]
