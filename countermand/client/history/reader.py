"""Rebuilds one workflow's ledger from its history. Reading it costs the run nothing."""

import contextlib
import json
import math
from collections.abc import AsyncGenerator, Mapping
from typing import Any

from temporalio.api.common.v1 import Payload
from temporalio.api.enums.v1 import WorkflowTaskFailedCause
from temporalio.api.history.v1 import ActivityTaskScheduledEventAttributes, HistoryEvent
from temporalio.client import Client
from temporalio.converter import (
    ActivitySerializationContext,
    SerializationContext,
    WorkflowSerializationContext,
)

from countermand.client.rpc import history_events
from countermand.model import journal, names, recovery
from countermand.model.calls import Report
from countermand.model.effect_calls import EffectCall, take_unseen
from countermand.model.entry import ActionEntry, Entry, RunEntry, StepEntry, only
from countermand.model.errors import Lost, Unavailable, clip
from countermand.model.ledger import Ledger, Snapshot
from countermand.model.messages import (
    GRACE,
    CancelRequest,
    ChildSnapshot,
    Continued,
    Execution,
    Handover,
    Notice,
)
from countermand.model.tracebacks import place_in
from countermand.model.values import Identity, portable
from countermand.model.views.events import Event, EventBuilder
from countermand.settings.converter import store_failure

_CLOSINGS = {
    "workflow_execution_completed_event_attributes": "closed",
    "workflow_execution_failed_event_attributes": "was failed by Temporal",
    "workflow_execution_canceled_event_attributes": "closed",
    "workflow_execution_terminated_event_attributes": "was terminated",
    "workflow_execution_timed_out_event_attributes": "timed out",
}


def kind(event: HistoryEvent) -> str:
    return event.WhichOneof("attributes") or ""


def time_of(event: HistoryEvent) -> float:
    return event.event_time.ToMicroseconds() / 1e6


class History:
    """The history of a run or of a follow-up. Read it once, with `events` or `read`.

    It goes on into each execution that the workflow has continued as.
    What the store cannot give is left out, and the ledger says so.
    """

    def __init__(self, client: Client, run: str, execution: str | None = None) -> None:
        self.run = run
        self.execution = execution
        self.first_execution: str | None = None
        self.parent: Execution | None = None
        self.termination: str | None = None
        """The reason that was given, if it was terminated."""
        self.closed_at: float | None = None
        self.has_completed = False
        self.builder = EventBuilder()
        self.number = 0
        """How many executions came before the one that is being read."""
        self.heard: list[Report] = []
        """What agents reported in the latest event."""
        self.failure: str | None = None
        """Why the latest workflow task failed, if none has completed since."""
        self.cancels: list[CancelRequest] = []
        """Those that the workflow has yet to see."""
        self.reset_from: str | None = None
        """The execution that the latest reset was made from."""
        self.outage: Unavailable | None = None
        """Set if something was left out that the store may yet give."""
        self.has_lost = False
        """Something was left out that it never will."""
        self.is_versioned = False
        """Worker Versioning has a say in where it runs."""
        self._just_reset = False
        self._children: dict[str | None, Entry] = {}
        self._client = client
        self._type = self._queue = ""
        self._memo: dict[str, Any] = {}
        self._identity: Identity | None = None
        self._activities: dict[int, ActivityTaskScheduledEventAttributes] = {}
        self._early: list[HistoryEvent] = []
        self._unjournaled: list[HistoryEvent] = []
        self._stopped: set[str] = set()
        self._effect_calls: list[HistoryEvent] = []
        """Those that the workflow has yet to see."""

    @property
    def ledger(self) -> Ledger:
        """Until a worker has run the workflow, this has only the run itself."""
        if self.builder.ledger is not None:
            return self.builder.ledger
        key = self._memo.get(names.LINK, {}).get("key", f"{self.execution}.0")
        root = RunEntry(
            key=key, kind="delegation", phase="starting", owner=self.run, run_id=self.run
        )
        root.name = root.target = self._type
        return Ledger(root)

    @property
    def task_queue(self) -> str:
        return self._queue

    @property
    def is_cut_off(self) -> bool:
        """It was reset, and its ledger lacks what the history that was cut off had started."""
        return self._just_reset or self.ledger.root.cut_off

    def path_of_child(self, run: str) -> str | None:
        """The path of the child delegation with this id. None for any other workflow."""
        if run not in self._children:
            entries = self.ledger.entries.values()
            self._children = {e.run_id: e for e in only(RunEntry, entries)}
        return self.ledger.path(self._children[run]) if run in self._children else None

    def handover(self) -> Handover:
        """For a follow-up. Its root says which run it is, even once Temporal has removed that."""
        grace = self.ledger.root.grace
        snapshot = self.ledger.snapshot()
        snapshot.root.execution = snapshot.root.execution or self.first_execution
        return Handover(
            ledger=snapshot,
            closed_at=self.closed_at,
            grace=GRACE if grace is None else grace,
            parent=self.parent,
        )

    async def read(self, until: float = math.inf) -> "History":
        async for _ in self.events(wait=False, until=until):
            pass
        return self

    async def events(
        self, wait: bool, until: float = math.inf
    ) -> AsyncGenerator[tuple[HistoryEvent, list[Event]], None]:
        """Each of Temporal's events, with ours that it stands for. To `wait` is to follow it."""
        if self.execution is None:
            self.execution = (await self._client.get_workflow_handle(self.run).describe()).run_id
        read = None
        while read != self.execution:
            handle = self._client.get_workflow_handle(self.run, run_id=(read := self.execution))
            async for event in history_events(handle, wait):
                if time_of(event) > until:
                    return
                self.heard = []
                try:
                    told = await self._take(event)
                except Exception as error:
                    told = self._leave_out(event, error)
                for each in told:
                    each.time = time_of(event)
                yield event, told

    async def decode(self, payload: Payload, context: SerializationContext | None = None) -> Any:
        context = context or WorkflowSerializationContext(self._client.namespace, self.run)
        return (await self._client.data_converter.with_context(context).decode([payload]))[0]

    async def _decode_if_there(self, payload: Payload, what: str) -> Any:
        try:
            return await self.decode(payload)
        except Exception as error:
            journal.warn(self._own_ledger(), f"{what}: {self._store_failure(error)}")
            return None

    def _store_failure(self, error: Exception) -> Unavailable:
        if (failure := store_failure(error)) is None:
            raise error
        if not isinstance(failure, Lost) or failure.may_return:
            self.outage = failure
        else:
            self.has_lost = True
        return failure

    def _own_ledger(self) -> Ledger:
        self.builder.ledger = self.ledger
        return self.builder.ledger

    def _leave_out(self, event: HistoryEvent, error: Exception) -> list[Event]:
        """Large reports of agents hold only output. Anything else may hold entries."""
        failure = self._store_failure(error)
        is_carried = event.HasField("workflow_execution_started_event_attributes")
        if (self.builder.ledger is None or is_carried) and self._type == names.FOLLOW_UP:
            raise failure
        name = event.workflow_execution_signaled_event_attributes.signal_name
        if event.HasField("activity_task_completed_event_attributes"):
            name = self._scheduled(event).activity_type.name
        if name in (names.REPORTS, names.ATTEND, names.RENEW, names.STOP):
            journal.warn(self.ledger, f"some output is missing: {failure}")
        else:
            journal.note_gap(self._own_ledger(), str(failure))
        return []

    async def _take(self, event: HistoryEvent) -> list[Event]:
        what = kind(event)
        details = getattr(event, what, None)
        if what == "workflow_execution_started_event_attributes":
            await self._started(event)
        elif what == "workflow_properties_modified_event_attributes":
            fields = event.workflow_properties_modified_event_attributes.upserted_memo.fields
            if names.JOURNAL in fields and names.ABRIDGED not in fields:
                return await self._page(fields)
        elif what == "workflow_task_completed_event_attributes":
            self.failure, self.cancels, self._just_reset = None, [], False
            self._effect_calls = []
            self.is_versioned |= bool(getattr(event, what).versioning_behavior)
        elif what == "workflow_execution_options_updated_event_attributes":
            self.is_versioned |= getattr(event, what).HasField("versioning_override")
        elif what == "workflow_task_failed_event_attributes":
            self._task_failed(event)
        elif what == "workflow_execution_cancel_requested_event_attributes":
            cause = event.workflow_execution_cancel_requested_event_attributes.cause
            self.cancels.append(CancelRequest.from_cause(cause))
        elif what == "workflow_execution_signaled_event_attributes":
            return await self._signaled(event)
        elif what == "activity_task_scheduled_event_attributes":
            self._activities[event.event_id] = event.activity_task_scheduled_event_attributes
        elif what == "activity_task_completed_event_attributes":
            return await self._completed(event)
        elif what == "activity_task_failed_event_attributes":
            self._activity_failed(event)
        elif what == "marker_recorded_event_attributes":
            return await self._marked(event)
        elif what == "workflow_execution_continued_as_new_event_attributes":
            self.execution = getattr(event, what).new_execution_run_id
        elif what in _CLOSINGS:
            self.closed_at = time_of(event)
            self.has_completed = what == "workflow_execution_completed_event_attributes"
            why = self.termination = getattr(details, "reason", None)
            if self._type != names.FOLLOW_UP and self.ledger.root.settled_at is None:
                await self._orphan(_CLOSINGS[what] + (f" ({why[:200]})" if why else ""))
        return []

    async def _started(self, event: HistoryEvent) -> None:
        started = event.workflow_execution_started_event_attributes
        self._type, self._queue = started.workflow_type.name, started.task_queue.name
        self.first_execution = started.first_execution_run_id
        self.is_versioned = started.HasField("inherited_pinned_version") or started.HasField(
            "versioning_override"
        )
        if names.LINK in started.memo.fields:
            self._memo[names.LINK] = await self.decode(started.memo.fields[names.LINK])
            parent = started.parent_workflow_execution
            self.parent = Execution(run=parent.workflow_id, execution=parent.run_id)
        if names.OPTIONS in started.memo.fields:
            with contextlib.suppress(ValueError):  # Such a run fails as it starts.
                options = await self.decode(started.memo.fields[names.OPTIONS])
                self._identity = Identity.model_validate(options)
        if names.CONTINUED in started.memo.fields and started.continued_execution_run_id:
            before = Continued.model_validate(
                await self.decode(started.memo.fields[names.CONTINUED])
            )
            self.number, self.builder = before.number, EventBuilder(Ledger(before.root))
            self._activities, self._unjournaled, self._stopped = {}, [], set()
            self._children = {}
            carried = await self.decode(started.input.payloads[0])
            self.ledger.fill(Snapshot.model_validate(carried["ledger"]))
        elif self._type == names.FOLLOW_UP:
            given = await self.decode(started.input.payloads[0])
            if "ledger" in given:  # It carries on from one that was terminated.
                self.builder.ledger = Ledger.restore(Snapshot.model_validate(given["ledger"]))

    async def _page(self, memo: Mapping[str, Payload]) -> list[Event]:
        page = journal.read(await self.decode(memo[names.JOURNAL]))
        if names.VALUES in memo:
            values = await self._decode_if_there(memo[names.VALUES], "some values are missing")
            journal.put_back(page, values and journal.read(values))
        told = self.builder.page(page)
        if self.ledger.root.identity is None and self._identity and self._identity.principal:
            self.ledger.root.identity = self._identity  # 0.1.0 did not write it in the journal.
        return told

    def _task_failed(self, event: HistoryEvent) -> None:
        failed, causes = event.workflow_task_failed_event_attributes, WorkflowTaskFailedCause
        if failed.cause == causes.WORKFLOW_TASK_FAILED_CAUSE_RESET_WORKFLOW:
            self.reset_from, self._just_reset, self.failure = failed.base_run_id, True, None
        elif failed.cause != causes.WORKFLOW_TASK_FAILED_CAUSE_UNHANDLED_COMMAND:
            why = failed.failure.cause.message or failed.failure.message
            self.failure = clip(" ".join(why.split()), 400) or "no reason was given"
            if place := place_in(failed.failure.stack_trace):
                self.failure += f" (at {place})"

    async def _signaled(self, event: HistoryEvent) -> list[Event]:
        signal = event.workflow_execution_signaled_event_attributes
        if signal.signal_name == names.CANCEL:
            value = None
            with contextlib.suppress(Exception):  # As in the workflow, it counts regardless.
                value = await self.decode(signal.input.payloads[0])
            self.cancels.append(CancelRequest.read(value))
        if signal.signal_name == names.EFFECT:
            self._effect_calls.append(event)
        if signal.signal_name not in (names.REPORTS, names.NOTICE):
            return []
        if self.builder.ledger is None:
            self._early.append(event)
            return []
        value = await self.decode(signal.input.payloads[0])
        if signal.signal_name == names.REPORTS:
            return self._hear(value)
        return self._take_notices([value])

    async def _completed(self, event: HistoryEvent) -> list[Event]:
        name = self._scheduled(event).activity_type.name
        if name in (names.ATTEND, names.RENEW, names.STOP):
            return self._hear(await self._result(event) or [])
        if name == names.COLLECT:
            return self._take_notices(await self._result(event))
        if name == names.INHERIT:
            handover = Handover.model_validate(await self._result(event))
            self.builder.ledger = Ledger.restore(handover.ledger)
            for signal in self._early:
                await self._signaled(signal)
        elif name == names.LOOK_IN:
            for snapshot in await self._result(event):
                recovery.apply_snapshot(self.ledger, ChildSnapshot.model_validate(snapshot))
        else:
            self._unjournaled.append(event)
        return []

    def _activity_failed(self, event: HistoryEvent) -> None:
        failed = event.activity_task_failed_event_attributes
        if failed.failure.application_failure_info.type in (names.STOPPED, names.NOT_BEGUN):
            self._stopped.add(self._activities[failed.scheduled_event_id].activity_id)

    async def _marked(self, event: HistoryEvent) -> list[Event]:
        """A marker is how the SDK records the end of a local activity."""
        marker = event.marker_recorded_event_attributes
        if marker.marker_name != "core_local_activity" or marker.HasField("failure"):
            return []
        about = json.loads(marker.details["data"].payloads[0].data)
        if about["activity_type"] != names.COLLECT:
            return []
        context = self.context(about["activity_id"], names.COLLECT, self._queue, is_local=True)
        return self._take_notices(await self.decode(marker.details["result"].payloads[0], context))

    def _take_notices(self, notices: list[Any]) -> list[Event]:
        return [told for n in notices for told in self.builder.notice(Notice.model_validate(n))]

    def _hear(self, reports: list[Any]) -> list[Event]:
        self.heard = [Report.model_validate(each) for each in reports]
        return self.builder.reports(self.heard)

    def _scheduled(self, event: HistoryEvent) -> ActivityTaskScheduledEventAttributes:
        return self._activities[event.activity_task_completed_event_attributes.scheduled_event_id]

    async def _result(self, event: HistoryEvent) -> Any:
        scheduled = self._scheduled(event)
        payloads = event.activity_task_completed_event_attributes.result.payloads
        context = self.context(
            scheduled.activity_id, scheduled.activity_type.name, scheduled.task_queue.name
        )
        return await self.decode(payloads[0], context) if payloads else None

    def context(
        self, id: str, name: str, queue: str, is_local: bool = False
    ) -> SerializationContext:
        return ActivitySerializationContext(
            namespace=self._client.namespace,
            activity_id=id,
            activity_type=name,
            activity_task_queue=queue,
            workflow_id=self.run,
            workflow_type=self._type,
            is_local=is_local,
        )

    async def _orphan(self, how: str) -> None:
        """Count the steps and undos that ended after the workflow's code last ran."""
        assert self.closed_at is not None
        ledger = self._own_ledger()
        for event in self._effect_calls:
            try:
                [payload] = event.workflow_execution_signaled_event_attributes.input.payloads
                take_unseen(ledger, EffectCall.model_validate(await self.decode(payload)))
            except Exception as error:
                self._leave_out(event, error)
        done = {self._scheduled(event).activity_id: event for event in self._unjournaled}
        for entry in only(ActionEntry, ledger.entries.values()):
            if entry.undo_state == "running" and names.undo_id(entry.step_key) in done:
                ledger.change(entry, undo_state="done")
            elif isinstance(entry, StepEntry) and entry.live and entry.key in done:
                ledger.move(entry, "completed")
                await self._recover_result(entry, done[entry.key])
            elif entry.kind == "step" and entry.key in self._stopped:
                ledger.move(entry, "canceled")
        recovery.apply_unseen(ledger, self.cancels)
        recovery.orphan(ledger, how, self.closed_at)

    async def _recover_result(self, step: StepEntry, completion: HistoryEvent) -> None:
        if step.undo is not None:
            try:
                returned = _json(await self._result(completion))
                self.ledger.change(step, result=step.result_in(returned))
            except Exception as error:
                self._store_failure(error)
                self.ledger.change(step, result_lost=True)


def _json(value: Any) -> Any:
    try:
        return portable(json.loads(json.dumps(value)))
    except (TypeError, ValueError):
        return None
