"""Drives the adapter the way a worker does."""

import asyncio
import time
import uuid
from contextlib import aclosing

from countermand.agents.acp.agent import ACPAgent
from countermand.agents.acp.settings import ACPSettings
from countermand.model.calls import Call
from countermand.model.transcript import Transcript
from countermand.model.values import Reason, as_parts

REASON = Reason(code="client-requested", by="tester", note="enough")


async def until(condition):
    while not (result := condition()):
        await asyncio.sleep(0.01)
    return result


async def collect(reports):
    return [report async for report in reports]


def adapter(command, **settings):
    return ACPAgent("coder", ACPSettings(acp=command, **{"late_output": 0, **settings}))


def new_call(cwd, prompt="hello", **fields):
    key = uuid.uuid4().hex
    return Call(key=key, agent="coder", parts=as_parts(prompt), cwd=str(cwd), **fields)


def stop_call(call, grace=60, **fields):
    known = {"task_id": call.key, "reason": REASON, "stop_by": time.time() + grace, "parts": []}
    return call.model_copy(update=known | fields)


class Task:
    """One call to `start`, followed in the background."""

    def __init__(self, agent, call):
        self.agent = agent
        self.call = call
        self.reports = []
        self.following = asyncio.create_task(self._follow())

    async def _follow(self):
        async with aclosing(self.agent.start(self.call)) as reports:
            async for report in reports:
                assert type(report).model_validate_json(report.model_dump_json()) == report
                self.reports.append(report)

    @property
    def artifacts(self):
        transcript = Transcript(chunk for report in self.reports for chunk in report.chunks)
        return {artifact.name: artifact for artifact in transcript.artifacts("", False)}

    @property
    def text(self):
        return "".join(artifact.text for artifact in self.artifacts.values())

    @property
    def states(self):
        return [report.state for report in self.reports if report.state]

    async def end(self):
        await self.following
        return self.reports[-1]

    async def until(self, condition):
        """Wait for `condition`, and fail at once if the task ends without it."""
        await until(lambda: condition() or self.following.done())
        assert condition(), self.reports[-1]

    async def question(self, number=1):
        await self.until(lambda: self.states.count("input-required") >= number)
        return [report for report in self.reports if report.state == "input-required"][number - 1]

    async def answer(self, question, answer):
        update = {"parts": as_parts(answer), "question": question.question}
        return await collect(self.agent.answer(self.call.model_copy(update=update)))

    async def stop(self, grace=60):
        return (await collect(self.agent.stop(stop_call(self.call, grace))))[-1]
