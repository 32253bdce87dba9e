"""Once a task has ended: whether a repeated send, or a lost answer, may have begun another."""

import asyncio
from contextlib import suppress

from countermand.agents.errors import AgentError
from countermand.agents.remote import Remote, Update
from countermand.model.calls import Call

_CANCEL_SECONDS = 2


def of_lost_answer(remote: Remote, call: Call, task: Update, unplaced: bool) -> str | None:
    """Some agents take an answer as a new task. One that has put an answer in this one does not."""
    takes_in_place = any(id.startswith(f"{call.key}-") for id in task.asked[1:])
    if (call.lost_answer or unplaced) and not (takes_in_place or remote.answers_in_place):
        return "its answer got no reply, and may have begun a task"
    return None


async def of_repeated_send(remote: Remote, call: Call) -> str | None:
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
