"""Checks that new code can take over the runs that are in flight.

Temporal's replay compares only the kinds and ids of commands. Swap two agents, or change an
argument, and it still passes, while the code goes on with values that its work never had. So what
the new code computes is also compared with the journal that the old code wrote.
"""

from collections.abc import AsyncIterator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from temporalio import workflow
from temporalio.client import WorkflowExecution, WorkflowHistory
from temporalio.converter import WorkflowSerializationContext
from temporalio.worker import (
    ExecuteWorkflowInput,
    Interceptor,
    Replayer,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from countermand.builtin import served
from countermand.client import listing_lag, versions
from countermand.client.client import Client
from countermand.client.history.reader import History
from countermand.client.queries import quoted
from countermand.client.rpc import check_id, describe, translated
from countermand.model import names
from countermand.model.entry import ActionEntry, Entry, entry_of
from countermand.model.errors import clip
from countermand.model.ledger import Ledger, Page
from countermand.saga._sdk import activity_name
from countermand.saga.followup import FollowUp
from countermand.saga.workflow import DelegationWorkflow
from countermand.settings import visibility_reads
from countermand.settings.config import Config
from countermand.step import effects
from countermand.worker.discovery import Source, discover
from countermand.worker.plugin import CountermandPlugin

_DECLARED = ("kind", "target", "parent", "undo", "is_irreversible", "wait_for_clean")
_GIVEN = {"input": "argument", "conversation": "context_id", "host": "host", "question": "text"}


@dataclass(frozen=True)
class Replayed:
    id: str
    workflow: str
    problem: str | None


async def histories(client: Client, ids: Sequence[str] = ()) -> AsyncIterator[WorkflowHistory]:
    """Those of `ids`, or else of every open run and follow-up on the client's task queue."""
    temporal = client.temporal
    for id in ids:
        with translated(temporal, id):
            yield await temporal.get_workflow_handle(check_id(id)).fetch_history()
    if ids:
        return
    query = f"TaskQueue = {quoted(client.task_queue)} AND ExecutionStatus = 'Running'"
    with translated(temporal):
        await listing_lag.catch_up_to_now(temporal)
        async for run in visibility_reads.workflows(temporal, query):
            if _is_ours(run):
                yield await temporal.get_workflow_handle(run.id, run_id=run.run_id).fetch_history()


def _is_ours(run: WorkflowExecution) -> bool:
    memo = run.raw_info.memo.fields
    marked = names.OPTIONS in memo or names.JOURNAL in memo
    return marked or run.workflow_type.startswith(names.PREFIX)


class _InstanceCapture(Interceptor):
    """Keeps hold of the workflow that is being replayed."""

    instance: object = None

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        capture = self

        class Inbound(WorkflowInboundInterceptor):
            async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
                capture.instance = workflow.instance()
                return await super().execute_workflow(input)

        return Inbound


class ReplayCheck:
    """Replays histories against the code in `sources`. No step, undo or agent is called."""

    def __init__(self, sources: Sequence[Source], config: Config, namespace: str) -> None:
        found = discover(sources)
        self.ledger: Ledger | None = None
        """What the latest replay built."""
        self._delegations = {*found.delegations, *(each.name for each in served.DELEGATIONS)}
        self._activities = {
            *found.activities,
            *map(activity_name, effects.undos()),
            *map(activity_name, served.activities(config)),
        }
        self._agents = config.agents
        self._namespace = namespace
        self._capture = _InstanceCapture()
        self._replayer = Replayer(
            workflows=[],
            namespace=namespace,
            interceptors=[self._capture],
            plugins=[*found.worker_plugins, CountermandPlugin(*sources, config=config)],
        )
        self._converter = self._replayer.config(active_config=True)["data_converter"]

    async def check(self, history: WorkflowHistory) -> Replayed:
        name = history.events[0].workflow_execution_started_event_attributes.workflow_type.name
        return Replayed(history.workflow_id, name, await self._problem(name, history))

    async def check_if_pinned(self, client: Client, history: WorkflowHistory) -> Replayed | None:
        """This code will not replay a pinned run. But its follow-up would need the undos."""
        temporal, id = client.temporal, history.workflow_id
        with translated(temporal, id):
            run = await describe(temporal, id)
            if run is None or versions.pinned_to(run) is None:
                return None
            ledger = (await History(temporal, id, run.run_id).read()).ledger
        return Replayed(id, run.workflow_type, next(self._missing(ledger), None))

    async def _problem(self, name: str, history: WorkflowHistory) -> str | None:
        self.ledger = self._capture.instance = None
        if name not in self._delegations and not name.startswith(names.PREFIX):
            return f"these modules have no delegation called {name!r}; keep it until its runs end"
        if not any(e.HasField("workflow_task_completed_event_attributes") for e in history.events):
            return None  # No code has run it yet.
        journal = await self._journal(history)
        result = await self._replayer.replay_workflow(history, raise_on_replay_failure=False)
        if isinstance(self._capture.instance, DelegationWorkflow | FollowUp):
            self.ledger = self._capture.instance.ledger_so_far()
        failure = clip(" ".join(str(result.replay_failure or "").split()), 400) or None
        if self.ledger is None:
            return failure
        computed = {}
        if isinstance(self._capture.instance, DelegationWorkflow):
            computed = self._capture.instance.run_state.scheduler.recorded.computed
        problems = (
            *_differences(journal, self.ledger, computed, failure),
            failure,
            *self._missing(self.ledger),
        )
        return next(filter(None, problems), None)

    async def _journal(self, history: WorkflowHistory) -> list[Entry]:
        """Each entry as it was first written."""
        context = WorkflowSerializationContext(self._namespace, history.workflow_id)
        entries: dict[str, Entry] = {}
        for event in history.events:
            memo = event.workflow_properties_modified_event_attributes.upserted_memo.fields
            if names.JOURNAL in memo:
                [page] = await self._converter.with_context(context).decode([memo[names.JOURNAL]])
                for change in Page.model_validate(page).changes:
                    if "kind" in change:
                        entries.setdefault(change["key"], entry_of(change))
        return list(entries.values())

    def _missing(self, ledger: Ledger) -> Iterator[str]:
        """A follow-up, and an adopted step, call things by the names that they once had."""
        for entry in ledger.owned(ActionEntry):
            path = ledger.path(entry)
            owed = entry.undo_state != "done" and entry.phase != "unsent" and not entry.resolved
            if entry.undo is not None and owed and entry.undo not in self._activities:
                yield f"{path} may need its undo {entry.undo!r}, which these modules lack"
            if entry.kind == "agent" and entry.live and entry.target not in self._agents:
                yield f"{path} is a task of the agent {entry.target!r}, which the config lacks"


def _differences(
    journal: list[Entry], ledger: Ledger, computed: dict[str, dict[str, Any]], failure: str | None
) -> Iterator[str]:
    for was in journal:
        if (kept := ledger.entries.get(was.key)) is None:
            why = ledger.root.error or failure or "it stops short of it"
            yield f"the run started {was.name}, and this code does not: {why}"
            continue
        now = kept.model_copy(update=computed.get(was.key))
        if now.name != was.name:
            yield f"the run started {was.name} where this code starts {now.name}"
        for field in _DECLARED:
            word = field.removeprefix("is_")
            if (old := getattr(was, field, None)) != (new := getattr(now, field, None)):
                yield f"{was.name} was started with the {word} {old!r}; this code gives {new!r}"
        for field, word in _GIVEN.items() if kept.phase not in ("queued", "unsent") else ():
            if (old := getattr(kept, field, None)) != (new := getattr(now, field, None)):
                old, new = clip(repr(old), 200), clip(repr(new), 200)
                yield f"{was.name} was given the {word} {old}; this code computes {new}"
