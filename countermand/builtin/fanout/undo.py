"""Sends the undo message of a call.

An undo is an activity, which Temporal repeats, and a repeated send is a second task. So the
activity sends nothing itself. It starts a run of one call under an id made of the step's key, and
waits for it. That run sends once, looks a lost send up, and stops a task that overruns.

The run is told in its memo where to send from. In a job, any caller could choose a folder.
"""

import asyncio
import hashlib
import itertools
from datetime import timedelta
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from countermand.builtin.fanout.job import Call, Job
from countermand.client.client import Client
from countermand.client.repairs import late_reports
from countermand.client.rpc import describe
from countermand.model import names, undo_messages
from countermand.model.calls import Report
from countermand.model.messages import Execution
from countermand.model.outcome import Outcome
from countermand.model.values import Identity, Part, Reply, Spend, Undo, as_parts
from countermand.settings.config import Config
from countermand.step.context import undone_entry

NAME = "fanout"


class Order(Part):
    """A call's message. The agent is sent the Part, and the undo is given `reverse` as well."""

    reverse: Call

    @classmethod
    def of(cls, call: Call) -> "Order":
        reverse = Call(
            name=call.label, agent=call.agent, message=call.undo, timeout=call.undo_timeout
        )
        return cls(**as_parts(call.message)[0].plain(), reverse=reverse)


@activity.defn(name=names.FANOUT_UNDO)
async def send_reverse(undo: Undo[Order, Reply]) -> None:
    call = undo.input.reverse
    call.context_id = undo.result.context_id if undo.result else None
    await _send_once(call, undo.step_key, undo, undo.cwd)


async def send_undo(
    undo: Undo[Any, Any], agent: str, message: object, *, cwd: str | None = None
) -> None:
    """In an undo activity: send an agent a message, once, however often the activity is tried.

    It returns when the agent has completed the task, and otherwise raises. It is sent from the
    `host` of the work that is being undone, and by default with that work's `cwd`. An MCP server
    gets it in the session that the run has with it.

    If the run's tree has had several sessions with that server, the undo fails; give it to the call
    itself instead.
    """
    call = Call(agent=agent, message=message, timeout=undo_messages.TIMEOUT)
    digest = hashlib.sha256(call.model_dump_json().encode()).hexdigest()[:8]
    cwd = undo.cwd if cwd is None else str(cwd)
    await _send_once(call, f"{undo.step_key}-{digest}", undo, cwd)


async def _send_once(call: Call, key: str, undo: Undo[Any, Any], cwd: str | None) -> None:
    info, temporal = activity.info(), activity.client()
    owner = Execution(run=info.workflow_id or "", execution=info.workflow_run_id or "")
    handle = temporal.get_workflow_handle(owner.run, run_id=owner.execution)
    queue = (await handle.describe()).task_queue  # The undo's may be a host's, with no workflows.
    host = undo.host
    if host is None and queue != info.task_queue:  # Version 0.2.0 scheduled this undo.
        host = info.task_queue.removeprefix(f"{queue}@")
    client = Client(temporal, task_queue=queue, config=Config())
    id = await _current_try(client, key)
    memo = {
        names.IDENTITY: Identity(principal=undo.principal, labels=undo.labels).plain(),
        names.PLACE: {"host": host, "cwd": cwd},
        names.SESSIONS: {slot: session.plain() for slot, session in undo.sessions.items()},
    }

    async def count(spend: Spend | None) -> None:
        reports = [Report(key=undone_entry.get() or undo.step_key, undo_run=id, usage=spend)]
        if not await late_reports.signal(temporal, owner.run, owner.execution, reports):
            await late_reports.deliver(temporal, owner, reports)

    await count(None)  # So that the Outcome owns up to it, if its end is never seen.
    run = await client.start(NAME, Job(calls=[call]), id=id, memo=memo)
    try:
        async with asyncio.timeout(undo_messages.WAIT_SECONDS):
            outcome = await run.outcome()
    except TimeoutError:
        raise ApplicationError(
            f"the undo message has not been carried out yet; see `countermand show {id}`",
            next_retry_delay=timedelta(milliseconds=100),
        ) from None
    if not outcome.spend.unreported:
        await count(Spend(usd=outcome.spend.usd, tokens=outcome.spend.tokens))
    if not _was_carried_out(outcome):
        why = outcome.error or f"its run was {outcome.state}"
        doubt = "" if outcome.clean else "; it is not sent again while its run is unclean"
        raise ApplicationError(f"{why}{doubt}; see `countermand show {id}`", non_retryable=True)


async def _current_try(client: Client, key: str) -> str:
    """Only an operator's retry sends again, and only once the last try is known to be over."""
    for number in itertools.count(1):
        id = f"{NAME}-undo-{key}-{number}"
        if (found := await describe(client.temporal, id)) is None:
            break
        if found.task_queue != client.task_queue:
            # Version 0.2.0 left it on a host's queue, where no worker will ever take it.
            if found.close_time is None:
                await client.temporal.get_workflow_handle(id).terminate("it had no worker")
            continue
        outcome = await client.run(id).show()
        if not outcome.clean or _was_carried_out(outcome):
            break
        closed = (await client.temporal.get_workflow_handle(id).describe()).close_time
        if closed is None or closed >= activity.info().scheduled_time:
            break
    return id


def _was_carried_out(outcome: Outcome) -> bool:
    return bool(outcome.clean) and [child.state for child in outcome.children] == ["completed"]
