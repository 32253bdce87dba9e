"""The small activities that our workflows need because they cannot use a client themselves."""

import asyncio
import logging
from collections.abc import Callable
from itertools import starmap
from typing import Any

from temporalio import activity
from temporalio.api.enums.v1 import PendingActivityState
from temporalio.client import Client
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError, RPCStatusCode

from countermand.client import cancels, listing_lag, versions
from countermand.client.client import file_claim
from countermand.client.history import follow_ups, memos
from countermand.client.history.attempts import find_pending, was_unseen
from countermand.client.history.executions import was_reset
from countermand.client.history.reader import History
from countermand.client.history.tree import RunTree, read_child, read_tree, snapshot_of
from countermand.client.repairs import child_workflows, orders, orphans, superseding
from countermand.client.rpc import is_gone, until_closed
from countermand.model import names, recovery
from countermand.model.entry import RunEntry, StepEntry
from countermand.model.errors import describe
from countermand.model.messages import ChildSnapshot, Claim, Execution, Followed, Handover
from countermand.model.outcome import unclean
from countermand.model.values import Part
from countermand.settings.converter import store_failure, store_part
from countermand.step.context import heartbeats
from countermand.worker import takers
from countermand.worker.state import WorkerState
from countermand.worker.steps.attempts import describe_own_run

_AT_ONCE = 10

logger = logging.getLogger(__name__)


class ControlActivities:
    def __init__(self, state: WorkerState) -> None:
        self._state, self._task_queue = state, state.task_queue

    def all(self) -> list[Callable[..., Any]]:
        return [
            collect,
            self._state.buffers.deliver,
            self.cancel_self,
            self.store_part,
            self.file_claim,
            self.has_closed,
            self.hold_undos,
            self.is_clean,
            self.find_host,
            self.inherit,
            self.read_children,
            self.find_orphans,
            self.check_workflow,
            self.check_attempts,
            takers.find_workers,
        ]

    @activity.defn(name=names.CANCEL_SELF)
    async def cancel_self(self, code: str) -> None:
        info = activity.info()
        run = activity.client().get_workflow_handle(
            info.workflow_id or "", run_id=info.workflow_run_id
        )
        await run.cancel(reason=f"{names.PREFIX}settled: {code}")

    @activity.defn(name=names.STOW)
    async def store_part(self, part: dict[str, Any]) -> dict[str, Any]:
        with heartbeats():
            stored = await store_part(activity.client().data_converter, Part.model_validate(part))
        return stored.plain()

    @activity.defn(name=names.FILE_CLAIM)
    async def file_claim(self, claim: dict[str, Any]) -> None:
        await file_claim(activity.client(), Claim.model_validate(claim))

    @activity.defn(name=names.HAS_CLOSED)
    async def has_closed(self, run: str, wait: bool) -> bool:
        handle = activity.client().get_workflow_handle(run)
        try:
            if wait:
                with heartbeats():
                    await until_closed(handle)
            return wait or (await handle.describe()).close_time is not None
        except RPCError as error:
            if is_gone(error):
                return True
            raise

    @activity.defn(name=names.HOLD_UNDOS)
    async def hold_undos(self, holder: dict[str, Any], newer: str) -> None:
        older = Claim.model_validate(holder)
        with heartbeats():
            await superseding.hold_undos(activity.client(), older.run, older.execution, newer)

    @activity.defn(name=names.IS_CLEAN)
    async def is_clean(self, holder: dict[str, Any]) -> bool:
        with heartbeats():
            return await superseding.is_clean(activity.client(), Claim.model_validate(holder))

    @activity.defn(name=names.FIND_HOST)
    async def find_host(self, _: None) -> str:
        return self._state.host

    @activity.defn(name=names.INHERIT)
    async def inherit(self, execution: dict[str, Any]) -> dict[str, Any]:
        """A run's ledger, once it has closed and so can no longer act on it."""
        client, run = activity.client(), Followed.model_validate(execution)
        with heartbeats():
            if self._state.is_versioned:
                await _unpin_follow_up(client)
            await follow_ups.add(client, activity.info().workflow_id or "", self._task_queue)
            own = None if run.follow_up else run.execution
            for each in self._state.hooks:
                await each.before_follow_up(client, run.run, own)
            if run.follow_up is not None:
                history = await History(client, run.follow_up, run.execution).read()
                if history.outage is not None:
                    raise history.outage
                await superseding.hold_if_keyed(client, run.run, own, history.ledger)
                return history.handover().plain()
            await until_closed(client.get_workflow_handle(run.run, run_id=run.execution))
            if await was_reset(client, run.run, run.execution):
                raise ApplicationError("the run was reset, and carries on", non_retryable=True)
            history = await History(client, run.run, run.execution).read()
            for each in self._state.hooks:
                await each.complete_ledger(client, history, history.ledger)
            if not unclean(history.ledger, history.ledger.root):
                await superseding.hold_if_keyed(client, run.run, own, history.ledger)
            return await hand_over(self._state, history, history.handover())

    @activity.defn(name=names.LOOK_IN)
    async def read_children(self, children: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Read each child delegation, and see to it that one that should wind down does."""
        snapshots = []
        with heartbeats():
            for child in map(RunEntry.model_validate, children):
                try:
                    snapshots.append((await self._read_child(activity.client(), child)).plain())
                except Exception as error:  # The next look tries again.
                    _warn("a child delegation was not read", child.run_id, error)
        return snapshots

    async def _read_child(self, client: Client, child: RunEntry) -> ChildSnapshot:
        if below := await read_child(client, child):
            root = below.ledger.root
            unaware = root.verdict is None and root.late_cancel is None
            # If the feed brought it the cancel, it stays open until its parent has told it too.
            waits = root.verdict == "canceled" and not below.closed
            if root.unclean == recovery.UNSWEPT:
                await orders.follow_up(client, below.execution, self._task_queue)
            elif (unaware or waits) and child.reason is not None and child.on_cancel == "cancel":
                await cancels.cancel_for_parent(client, child)
            if below.outage is not None:
                raise below.outage
        return snapshot_of(child, below)

    @activity.defn(name=names.CHECK_WORKFLOW)
    async def check_workflow(self, child: dict[str, Any]) -> dict[str, Any]:
        with heartbeats():
            end = await child_workflows.check(activity.client(), StepEntry.model_validate(child))
        return end.plain()

    @activity.defn(name=names.CHECK_ATTEMPTS)
    async def check_attempts(self, activity_id: str) -> list[str] | bool | None:
        """Whether an attempt has ended unseen: the workers that may have one, if known.

        None if one is with a worker, and still may.
        """
        pending = find_pending(await describe_own_run(activity.client()), activity_id)
        if pending is None:
            return False
        if was_unseen(pending.last_failure):
            return takers.of_pending(activity.info().workflow_run_id, pending) or True
        is_waiting = pending.state == PendingActivityState.PENDING_ACTIVITY_STATE_SCHEDULED
        return False if is_waiting else None

    @activity.defn(name=names.FIND_ORPHANS)
    async def find_orphans(self) -> list[str]:
        """A passing failure fails the sweep, but only once every other orphan has its follow-up."""
        client, found, failure = activity.client(), [], None
        with heartbeats():
            # Later sweeps look back only to this one, so it must see all that closed before it.
            await listing_lag.until_listed(client, activity.info().workflow_id or "")
            async for run in orphans.candidates(client, self._task_queue):
                execution = Execution(run=run.id, execution=run.run_id)
                try:
                    if not await orphans.is_handled(client, run) and await orders.follow_up(
                        client, execution, self._task_queue
                    ):
                        logger.warning("run was orphaned", extra={"fields": {"run": run.id}})
                        found.append(run.id)
                except RPCError as error:
                    _warn("an orphan got no follow-up", run.id, error)
                    failure = failure if error.status == RPCStatusCode.INVALID_ARGUMENT else error
            await follow_ups.tidy(client, self._task_queue)
        if failure is not None:
            raise failure
        return found


async def _unpin_follow_up(client: Client) -> None:
    """Temporal gives it the override with which an operator has moved its run."""
    try:
        if versions.pinned_to(own := await describe_own_run(client)):
            await versions.unpin(client, own)
    except RPCError as error:  # Its undos matter more.
        _warn(
            "a follow-up may stay pinned to its run's version", activity.info().workflow_id, error
        )


async def hand_over(state: WorkerState, history: History, handover: Handover) -> dict[str, Any]:
    """While the store is down nothing can be taken over, and the agents must not wait for that."""
    client, plain = activity.client(), handover.plain()
    try:
        if history.outage is not None:
            raise history.outage
        await client.data_converter.encode([plain])
    except Exception as error:
        if store_failure(error):
            await _stop_unwanted(state, await read_tree(client, history.run, history.execution))
        raise
    return plain


async def _stop_unwanted(state: WorkerState, known: RunTree) -> None:
    client = activity.client()
    if not await was_reset(client, known.history.run, known.execution.execution):
        for each in state.hooks:
            await each.complete_ledger(client, known.history, known.ledger)
        for each in state.hooks:
            await each.stop_without_store(client, known)


def _warn(what: str, run: str | None, error: Exception) -> None:
    logger.warning(what, extra={"fields": {"run": run, "error": describe(error)}})


@activity.defn(name=names.COLLECT)
async def collect(children: dict[str, str]) -> list[dict[str, Any]]:
    """The last notices of these canceled children, which are given as ids by their keys."""
    client, turns = activity.client(), asyncio.Semaphore(_AT_ONCE)

    async def read(key: str, run: str) -> dict[str, Any] | None:
        try:
            async with turns:
                closed = await client.get_workflow_handle(run).describe()
        except RPCError as error:
            if is_gone(error):
                return None
            raise
        notice: dict[str, Any] = await memos.final(client, closed, names.LEDGER) or {}
        return notice if notice.get("key") == key else None

    with heartbeats():
        return list(filter(None, await asyncio.gather(*starmap(read, children.items()))))
