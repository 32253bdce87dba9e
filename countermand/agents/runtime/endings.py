"""The reports with which a send or a watch ends, and whether it may have begun another task."""

import asyncio
import hashlib
from contextlib import suppress

from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.output import Output
from countermand.agents.runtime.remote import Remote, Update
from countermand.model.calls import Call, Report

_CANCEL_SECONDS = 2


def ending(task: Update, output: Output, witnessed: bool = False) -> Report:
    """The report of a task that has ended or asks a question, or of a direct reply."""
    state = task.state or "completed"
    chunks = output.read(task, witnessed) if task.kind == "task" else []
    return Report(
        task_id=task.task_id if task.kind != "message" else None,
        context_id=task.context_id,
        state=state,
        detail=None if state == "completed" else task.note,
        question=question_of(task) if state == "input-required" else None,
        choices=task.choices,
        killed=task.killed,
        chunks=chunks + output.last_words(task),
        usage=task.usage,
        unclean=task.unclean if state != "input-required" else None,
    )


def question_of(task: Update) -> str:
    return hashlib.sha256((task.note or "").encode()).hexdigest()[:16]


def unsent(remote: Remote, error: AgentError) -> Report:
    """An agent that is only busy is tried for `patience`, and not just a few times."""
    is_busy = error.kind == "rate limited" and not remote.backoff.lasts_over(
        remote.settings.patience
    )
    return Report(state="unsent", detail=str(error), retry_in=error.retry_in, throttled=is_busy)


def doubt_of_lost_answer(remote: Remote, call: Call, task: Update, unplaced: bool) -> str | None:
    """Some agents take an answer as a new task. One that has put an answer in this one does not."""
    takes_in_place = any(id.startswith(f"{call.key}-") for id in task.asked[1:])
    if (call.lost_answer or unplaced) and not (takes_in_place or remote.answers_in_place):
        return "its answer got no reply, and may have begun a task"
    return None


async def doubt_of_repeated_send(remote: Remote, call: Call) -> str | None:
    """Any other task of the same message is asked to stop. No undo knows what it did.

    That none is listed proves nothing: what lost the reply may have been the agent's restart.
    """
    if not call.resent:
        return None
    unknown = "its message was sent again, and may have begun another task"
    try:
        listed = {task.task_id: task for task in await remote.find_all(call)}
    except AgentError as error:
        return f"{unknown}, which cannot be looked up: {error}"
    listed.pop(call.task_id, None)
    if not listed:
        return f"{unknown}; the agent lists no other"

    async def cancel(task: Update) -> None:
        with suppress(AgentError, TimeoutError):
            async with asyncio.timeout(_CANCEL_SECONDS):
                await remote.cancel(call.model_copy(update={"task_id": task.task_id}))

    await asyncio.gather(*(cancel(task) for task in listed.values() if not task.ended))
    return f"its message was sent again, and also began {', '.join(map(str, listed))}"
