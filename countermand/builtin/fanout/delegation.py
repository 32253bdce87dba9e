"""`fanout` itself. It uses only what any delegation can."""

from collections.abc import Callable
from typing import Any, cast

from pydantic import BaseModel
from temporalio import activity, workflow

from countermand.builtin.fanout import undo
from countermand.builtin.fanout.job import Call, Job
from countermand.model import names, undo_messages
from countermand.model.values import Reply
from countermand.saga.api import Saga
from countermand.saga.definition import delegation
from countermand.saga.work.base import Work
from countermand.settings.config import Config
from countermand.step.context import NoEffect


class Result(BaseModel):
    """What one agent gave."""

    text: str
    data: Any
    task_id: str | None


class AgentCheck:
    """Workflow code cannot read the config, so a step looks the agents up."""

    def __init__(self, config: Config) -> None:
        self._config = config

    @activity.defn(name=names.FANOUT_CHECK)
    async def check(self, agents: list[str]) -> None:
        for agent in agents:
            if agent not in self._config.agents:
                raise NoEffect(self._config.unknown_agent(agent))


@delegation(name=undo.NAME, versioning_behavior="auto-upgrade")
async def fanout(saga: Saga, job: Job) -> dict[str, Result]:
    """Send messages to several agents, and wait for all of them, the first, or a quorum.

    Calls that are no longer wanted are stopped, and then sent their undo message.
    """
    agents = sorted({call.agent for call in job.calls})
    # With one agent, an unknown name already fails before anything is sent. So the run that sends
    # an undo has no step, and never waits for the slot that the undo itself is holding.
    if len(agents) > 1:
        check = cast(Callable[[list[str]], None], AgentCheck.check)
        await saga.step(check, agents, name=_unused_name(job))
    work = [_work(saga, call) for call in job.calls]
    if job.mode == "all":
        replies = await saga.gather(*work, limit=job.limit)
    else:
        replies = [*(await saga.quorum(job.quorum or 1, *work, limit=job.limit)).values()]
    return {
        reply.name: Result(text=reply.text, data=reply.data, task_id=reply.task_id)
        for reply in replies
    }


def _work(saga: Saga, call: Call) -> Work[Reply]:
    common: dict[str, Any] = {
        "name": call.label,
        "timeout": call.timeout,
        "context_id": call.context_id,
        **workflow.memo_value(names.PLACE, {}),
    }
    if call.undo is None:
        return saga.delegate(call.agent, call.message, **common)
    return saga.delegate(
        call.agent,
        undo.Order.of(call),
        undo=undo.send_reverse,
        undo_timeout=undo_messages.ATTEMPT_SECONDS,
        undo_attempts=undo_messages.attempts(call.undo_timeout),
        **common,
    )


def _unused_name(job: Job) -> str:
    taken = {call.label for call in job.calls}
    choices = ("check-agents", *(f"check-agents-{n + 2}" for n in range(len(taken))))
    return next(name for name in choices if name not in taken)
