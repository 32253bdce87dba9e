"""Sends the undo message of a call.

An undo is an activity, which Temporal repeats, and a repeated send is a second task. So the
activity sends nothing itself. It starts a run of one call under an id made of the step's key, and
waits for it. That run sends once, looks a lost send up, and stops a task that overruns.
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
from countermand.model import names, undo_messages
from countermand.model.errors import UnknownRun
from countermand.model.outcome import Outcome
from countermand.model.values import Identity, Part, Reply, Undo, as_parts
from countermand.settings.config import Config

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
    await _send_once(call, undo.step_key, undo)


async def send_undo(undo: Undo[Any, Any], agent: str, message: object) -> None:
    """In an undo activity: send an agent a message, once, however often the activity is tried.

    It returns when the agent has completed the task, and otherwise raises.
    """
    call = Call(agent=agent, message=message, timeout=undo_messages.TIMEOUT)
    digest = hashlib.sha256(call.model_dump_json().encode()).hexdigest()[:8]
    await _send_once(call, f"{undo.step_key}-{digest}", undo)


async def _send_once(call: Call, key: str, undo: Undo[Any, Any]) -> None:
    client = Client(activity.client(), task_queue=activity.info().task_queue, config=Config())
    id = await _current_try(client, key)
    identity = Identity(principal=undo.principal, labels=undo.labels).plain()
    run = await client.start(NAME, Job(calls=[call]), id=id, memo={names.IDENTITY: identity})
    try:
        async with asyncio.timeout(undo_messages.WAIT_SECONDS):
            outcome = await run.outcome()
    except TimeoutError:
        raise ApplicationError(
            f"the undo message has not been carried out yet; see `countermand show {id}`",
            next_retry_delay=timedelta(milliseconds=100),
        ) from None
    if not _was_carried_out(outcome):
        why = outcome.error or f"its run was {outcome.state}"
        doubt = "" if outcome.clean else "; it is not sent again while its run is unclean"
        raise ApplicationError(f"{why}{doubt}; see `countermand show {id}`", non_retryable=True)


async def _current_try(client: Client, key: str) -> str:
    """Only an operator's retry sends again, and only once the last try is known to be over."""
    for number in itertools.count(1):
        id = f"{NAME}-undo-{key}-{number}"
        try:
            outcome = await client.run(id).show()
        except UnknownRun:
            break
        if not outcome.clean or _was_carried_out(outcome):
            break
        closed = (await client.temporal.get_workflow_handle(id).describe()).close_time
        if closed is None or closed >= activity.info().scheduled_time:
            break
    return id


def _was_carried_out(outcome: Outcome) -> bool:
    return bool(outcome.clean) and [child.state for child in outcome.children] == ["completed"]
