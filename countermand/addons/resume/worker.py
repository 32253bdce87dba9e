"""Starts a run that resumes another, and reads from history what it inherits.

A ledger has only the values that an undo needs. The other arguments and results are in the events
of the activities and the child workflows themselves.
"""

import base64
import contextlib
import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.api.history.v1 import HistoryEvent
from temporalio.client import Client as TemporalClient
from temporalio.common import RawValue
from temporalio.converter import (
    PayloadConverter,
    SerializationContext,
    WorkflowSerializationContext,
)

from countermand.addons.resume import rules
from countermand.addons.resume.workflow import Resume, values_of
from countermand.client.client import Client
from countermand.client.history import executions
from countermand.client.history.reader import History
from countermand.client.history.tree import RunTree, read_child, read_run
from countermand.client.rpc import describe, in_parallel
from countermand.model import names, winddown
from countermand.model.effect_calls import EffectCall
from countermand.model.entry import Entry, RunEntry, only
from countermand.model.errors import Lost, UsageError
from countermand.model.ledger import Ledger
from countermand.model.messages import Batch, Order, Resumes
from countermand.model.values import Spend
from countermand.settings.converter import store_failure
from countermand.step.context import heartbeats
from countermand.worker.state import WorkerHooks

Recorded = tuple[Sequence[Payload], SerializationContext]


class Resuming(WorkerHooks):
    run_hooks = (Resume,)

    def control_activities(self) -> list[Callable[..., Any]]:
        return [self.start, self.read]

    @activity.defn(name=names.START_RESUMED)
    async def start(self, given: dict[str, Any], order: dict[str, Any]) -> str | None:
        """Gives the reason, if it will never start. It is safe to repeat."""
        root, new = RunEntry.model_validate(given), Order.model_validate(order).new_run
        assert new is not None and root.execution is not None
        memo = Resumes(run=root.owner, execution=root.execution).plain()
        client = Client(
            activity.client(), task_queue=self.state.task_queue, config=self.state.config
        )
        refusal = f"the id {new.id!r} is in use"
        with heartbeats():
            try:
                memos = {**new.memo, names.RESUMES: memo}
                await client.start(
                    root.target, new.input, id=new.id, memo=memos, **dict(new.options)
                )
            except UsageError as error:
                refusal = str(error)
            found = await describe(client.temporal, new.id)
            return (
                None if found and await found.memo_value(names.RESUMES, None) == memo else refusal
            )

    @activity.defn(name=names.READ_RESUMED)
    async def read(self, resumes: dict[str, Any]) -> dict[str, Any]:
        heir = activity.info().workflow_id or ""
        with heartbeats():
            return (
                await _inherit(activity.client(), Resumes.model_validate(resumes), heir)
            ).plain()

    async def complete_ledger(
        self, client: TemporalClient, history: History, ledger: Ledger
    ) -> None:
        """For a run that was terminated before it had taken anything over."""
        run, root = await describe(client, history.run, history.execution), ledger.root
        memo = run and await run.memo_value(names.RESUMES, None)
        if memo and rules.branch_of(ledger) is None and root.reason is not None:
            inheritance = await _inherit(client, Resumes.model_validate(memo), history.run)
            branch = rules.take_over(ledger, inheritance)
            winddown.abandon(ledger, branch, root.reason, root.stop_by or 0, root.keep)


async def _inherit(client: TemporalClient, resumes: Resumes, heir: str) -> rules.Inheritance:
    records = _Records(client)
    if resumes.key is None:
        tree = await read_run(client, resumes.run, resumes.execution)
        if tree is not None and tree.outage is not None:
            raise tree.outage
        if tree is None or tree.ledger.root.resumed_by != heir:
            why = tree.unread.get(resumes.run) if tree else None
            return rules.Inheritance(lost=why or f"Temporal has no record that {heir} resumes it")
        old, top = tree.ledger, tree.ledger.root
        await records.read_tree(tree)
        inheritance = rules.bequeath(old, top)
        inheritance.spend = old.spent(top)
        inheritance.said_spent = rules.said_spent(old) + records.said_spent
    else:
        if await describe(client, resumes.run) is None:
            return rules.Inheritance(lost="Temporal no longer has its parent")
        old = await records.read(History(client, resumes.run))
        inherited = [each for each in old.entries.values() if each.is_inherited]
        final = rules.irreversible([*records.elsewhere, *inherited])
        below = old.entries.get(resumes.key)
        inheritance = rules.bequeath(old, below) if below else rules.Inheritance()
        inheritance.elsewhere = [each for each in final if not rules.is_spoken_for(old, each)]
        inheritance.said_spent = records.said_spent if below else Spend()

    async def complete(entry: Entry) -> None:
        entry.fingerprint = entry.fingerprint or await records.fingerprint(entry)
        is_whole = entry.key not in old.entries or rules.is_whole(old, old.entries[entry.key])
        if is_whole and (result := await records.result(entry)) is not None:
            inheritance.results[str(entry.origin)] = result

    await in_parallel(complete, [*inheritance.entries, *inheritance.elsewhere])
    return inheritance


class _Records:
    """What histories have of each entry, by its key. A value is fetched only when it is wanted."""

    def __init__(self, client: TemporalClient) -> None:
        self._client = client
        self._arguments: dict[str, Recorded] = {}
        self._results: dict[str, Recorded] = {}
        self._messages: dict[str, list[Any]] = {}
        self._encoded: dict[str, str] = {}
        """The results that are ready to pass on."""
        self.elsewhere: list[Entry] = []
        self.said_spent = Spend()

    async def read_tree(self, tree: RunTree) -> None:
        await self._read_run(tree)
        ledger = tree.ledger
        for child in only(RunEntry, ledger.subtree(ledger.root)[1:]):
            if child.run_id and (below := await read_child(self._client, child)):
                await self._read_run(below)

    async def _read_run(self, tree: RunTree) -> None:
        if tree.outage is not None:
            raise tree.outage
        run = tree.execution
        if kept := await describe(self._client, run.run, run.execution):
            first = await executions.earliest(self._client, kept)
            await self.read(History(self._client, run.run, first))

    async def read(self, history: History) -> Ledger:
        begun: dict[int, tuple[str, SerializationContext]] = {}
        async for event, _ in history.events(wait=False):
            with _unless_lost():
                await self._take(history, event, begun)
        if history.outage is not None:
            raise history.outage
        return history.ledger

    async def _take(
        self,
        history: History,
        event: HistoryEvent,
        begun: dict[int, tuple[str, SerializationContext]],
    ) -> None:
        scheduled = event.activity_task_scheduled_event_attributes
        completed = event.activity_task_completed_event_attributes
        initiated = event.start_child_workflow_execution_initiated_event_attributes
        returned = event.child_workflow_execution_completed_event_attributes
        signal = event.workflow_execution_signaled_event_attributes
        context: SerializationContext
        if name := scheduled.activity_type.name:
            context = history.context(scheduled.activity_id, name, scheduled.task_queue.name)
            key = name if name == names.READ_RESUMED else _key_of(event)
            begun[event.event_id], self._arguments[key] = (
                (key, context),
                (scheduled.input.payloads, context),
            )
            if name == names.ATTEND:
                batch = Batch.model_validate(
                    await history.decode(scheduled.input.payloads[0], context)
                )
                for job in (each for each in batch.jobs if each.action == "start"):
                    self._messages[job.call.key] = [[part.plain() for part in job.call.parts]]
        elif names.LINK in initiated.memo.fields:
            context = WorkflowSerializationContext(self._client.namespace, initiated.workflow_id)
            key = (await history.decode(initiated.memo.fields[names.LINK], context))["key"]
            begun[event.event_id], self._arguments[key] = (
                (key, context),
                (initiated.input.payloads, context),
            )
        elif (id := completed.scheduled_event_id or returned.initiated_event_id) in begun:
            key, context = begun[id]
            self._results[key] = (completed.result.payloads or returned.result.payloads), context
            if key == names.READ_RESUMED:
                read = await history.decode(completed.result.payloads[0], context)
                earlier = rules.Inheritance.model_validate(read)
                self._encoded, self.elsewhere = self._encoded | earlier.results, earlier.elsewhere
                self.said_spent = self.said_spent.at_least(earlier.said_spent)
        elif signal.signal_name == names.EFFECT:
            call = EffectCall.model_validate(await history.decode(signal.input.payloads[0]))
            if call.key and call.end and call.end.is_exact:
                payload = PayloadConverter.default.to_payload(call.end.result)
                self._encoded[call.key] = _encode(payload)

    async def fingerprint(self, entry: Entry) -> str | None:
        arguments = self._messages.get(entry.key)
        if (
            arguments is None
            and (raw := await self._fetch(self._arguments.get(entry.key))) is not None
        ):
            arguments = values_of(raw)
        return rules.fingerprint(entry, arguments)

    async def result(self, entry: Entry) -> str | None:
        if (raw := await self._fetch(self._results.get(entry.key))) is None:
            return self._encoded.get(entry.origin or "")
        return _encode(raw[0] if raw else PayloadConverter.default.to_payload(None))

    async def _fetch(self, recorded: Recorded | None) -> list[Payload] | None:
        if recorded is not None:
            payloads, context = recorded
            converter = self._client.data_converter.with_context(context)
            with _unless_lost():
                values = await converter.decode(payloads, [RawValue] * len(payloads))
                return [value.payload for value in values]
        return None


def _key_of(event: HistoryEvent) -> str:
    """A framework may give its activity an id of its own, and 0.1.0 sent no header."""
    scheduled = event.activity_task_scheduled_event_attributes
    if names.STEP in scheduled.header.fields:
        with contextlib.suppress(ValueError):
            header = json.loads(scheduled.header.fields[names.STEP].data)
            return scheduled.activity_id if header.get("is_undo") else str(header["key"])
    return scheduled.activity_id


def _encode(payload: Payload) -> str:
    return base64.b64encode(payload.SerializeToString()).decode()


@contextlib.contextmanager
def _unless_lost() -> Iterator[None]:
    """Work whose value the store has lost for good is not reused."""
    try:
        yield
    except Exception as error:
        if not isinstance(lost := store_failure(error), Lost) or lost.may_return:
            raise
