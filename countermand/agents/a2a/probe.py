"""Finds out what an agent really does with a cancel, by starting a task and stopping it."""

import asyncio
import time
import uuid
from contextlib import aclosing
from typing import Literal

from pydantic import Field

from countermand.agents.a2a.agent import A2AAgent
from countermand.agents.base import Reports
from countermand.agents.runtime.concurrency import Changes, cancel_all
from countermand.agents.runtime.errors import AgentError
from countermand.agents.runtime.remote import Update
from countermand.model.calls import ENDED, Call, Report
from countermand.model.errors import Unavailable
from countermand.model.transcript import Transcript
from countermand.model.values import Part, Reason, Record

_LAST_WORD_SECONDS = 2
_LEAST_GRACE = 1


class Findings(Record):
    agent: str
    dialect: str
    streams: bool
    task_id: str | None
    look_up: bool | None
    """Whether a task can be found without its id. None if it made no task."""
    state: str | None
    """How the task ended. None if it was not seen to."""
    stop: Literal["confirmed", "finished", "unconfirmed"] | None
    """None if the task ended before the cancel."""
    stop_ms: int | None
    partial_output: Literal["read-back", "stream-only", "none"] | None
    """Where the output of the stopped task could be had."""
    unclean: str | None
    """What the agent says that it left behind."""
    detail: str | None
    config: dict[str, str | bool] = Field(default_factory=dict)
    """Settings that mend what the probe met."""


class _ReportSum:
    """The sum of one generator's reports."""

    def __init__(self, reports: Reports, changes: Changes) -> None:
        self.known = Report()
        self.output = Transcript()
        self.ended_at: float | None = None
        self.task = asyncio.create_task(self._read(reports, changes))
        self.task.add_done_callback(lambda _: changes.notify())

    async def _read(self, reports: Reports, changes: Changes) -> None:
        async with aclosing(reports):
            async for report in reports:
                self.known = self.known.model_copy(update={k: v for k, v in report if v})
                for chunk in report.chunks:
                    self.output.apply(chunk)
                if report.state in ENDED:
                    self.ended_at = time.monotonic()
                changes.notify()


async def probe(
    agent: A2AAgent, message: str, wait: float, grace: float, interrupted: asyncio.Event
) -> Findings:
    """Cancel at the first output, after `wait` seconds, or when `interrupted`."""
    if unsent := await agent.prepare():
        raise Unavailable(f"{agent.name} cannot be called: {unsent.detail}")
    if interrupted.is_set():
        raise Unavailable(f"interrupted before {agent.name} was sent anything")
    changes = Changes()
    key = f"probe-{uuid.uuid4().hex}"
    call = Call(
        key=key,
        agent=agent.name,
        run=key,
        context_id=key,
        conversation=key,
        parts=[Part(text=message)],
    )
    watcher = _ReportSum(agent.start(call), changes)
    alarm = asyncio.create_task(interrupted.wait())
    alarm.add_done_callback(lambda _: changes.notify())
    tasks: list[asyncio.Task[object]] = [watcher.task, alarm]
    stopper = None

    async def stop(seconds: float) -> _ReportSum:
        named = watcher.known.task_id
        fields = {
            "task_id": named,
            "context_id": watcher.known.context_id or key,
            "reason": Reason(code="client-requested", by="countermand probe"),
            "stop_by": time.time() + seconds,
        }
        heard = _ReportSum(agent.stop(call.model_copy(update=fields)), changes)
        tasks.append(heard.task)

        def ended() -> bool:
            return bool(heard.ended_at or watcher.ended_at)

        def named_since() -> bool:
            return watcher.known.task_id != named and not heard.known.task_id

        limit = time.monotonic() + seconds
        await changes.until(
            lambda: ended() or named_since() or (heard.task.done() and watcher.task.done()), seconds
        )
        if named_since() and not ended():
            await cancel_all([heard.task])
            return await stop(max(limit - time.monotonic(), _LEAST_GRACE))
        return heard

    try:
        await changes.until(
            lambda: watcher.output.weight or watcher.task.done() or alarm.done(), wait
        )
        asked_at, named_in_time = time.monotonic(), bool(watcher.known.task_id)
        if not watcher.ended_at and watcher.known.state != "unsent":
            stopper = await stop(grace)
            if stopper.ended_at:
                await changes.until(watcher.task.done, _LAST_WORD_SECONDS)
    finally:
        await cancel_all(tasks)
    if watcher.known.state == "unsent":
        raise Unavailable(f"{agent.name} took no task: {watcher.known.detail}")
    return await _findings(agent, call, watcher, stopper, asked_at, named_in_time)


async def _findings(
    agent: A2AAgent,
    call: Call,
    watcher: _ReportSum,
    stopper: _ReportSum | None,
    asked_at: float,
    named_in_time: bool,
) -> Findings:
    ends = [heard for heard in (watcher, stopper) if heard and heard.ended_at]
    state = ends[0].known.state if ends else None
    named = stopper.known if stopper and not watcher.known.task_id else watcher.known
    findings = Findings(
        agent=agent.name,
        dialect=(await agent.client.dialect()).name,
        streams=agent.client.streams,
        task_id=named.task_id,
        look_up=await _can_look_up(agent, call) if named.task_id else None,
        state=state,
        stop=None,
        stop_ms=None,
        partial_output=None,
        unclean=ends[0].known.unclean if ends else None,
        detail=watcher.known.fault,
    )
    client = agent.client
    was_silent = stopper and client.streams and not watcher.output.weight and not named_in_time
    if client.buffered or (was_silent and not (await client.dialect()).held):
        findings.config["stream"] = False
    if client.session_header and not client.settings.session_header:
        findings.config["session_header"] = client.session_header
    if stopper is None:
        findings.detail = (
            "it completed before it could be cancelled; give a --message that takes longer"
            if state == "completed"
            else f"it ended as {state} by itself: {watcher.known.detail or 'it gave no reason'}"
        )
    elif not ends:
        findings.stop = "unconfirmed"
        findings.detail = "; ".join(filter(None, [stopper.known.obstacle, watcher.known.fault]))
    else:
        findings.stop = "finished" if state == "completed" else "confirmed"
        first = min(heard.ended_at or 0 for heard in ends)
        findings.stop_ms = max(round(1000 * (first - asked_at)), 0)
        fields = {"task_id": named.task_id, "context_id": named.context_id or call.context_id}
        if await _keeps_output(agent, call.model_copy(update=fields)):
            findings.partial_output = "read-back"
        else:
            findings.partial_output = "stream-only" if watcher.output.weight else "none"
    return findings


async def _keeps_output(agent: A2AAgent, call: Call) -> bool:
    try:
        return bool(call.task_id) and _has_output(await agent.client.get(call))
    except AgentError:
        return False


def _has_output(task: Update) -> bool:
    return any(piece.parts for piece in task.pieces) or any(task.history)


async def _can_look_up(agent: A2AAgent, call: Call) -> bool:
    try:
        return await agent.client.find(call) is not None
    except AgentError:
        return False
