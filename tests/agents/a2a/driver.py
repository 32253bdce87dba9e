"""Drives the adapter as a worker would, and adds up what it reports."""

import asyncio
import uuid
from contextlib import aclosing, asynccontextmanager

from countermand.agents.a2a.agent import A2AAgent
from countermand.agents.a2a.settings import A2ASettings
from countermand.model.calls import Call, Report
from countermand.model.transcript import Transcript
from countermand.model.values import Reason, as_parts
from countermand.testing.a2a import SimulatedAgent

DIALECTS = ["jsonrpc-1.0", "jsonrpc-0.3", "http+json"]
REASON = Reason(code="client-requested", by="checkout", note="user left")


def new_call(message="go", **fields):
    key = uuid.uuid4().hex
    fields = {"context_id": key, "run": "run-1", **fields}
    return Call(key=key, agent="agent", parts=as_parts(message), **fields)


class Heard:
    """Reads one of the adapter's generators in the background."""

    def __init__(self, call, reports):
        self.call = call
        self.reports = []
        self._changed = asyncio.Event()
        self._task = asyncio.create_task(self._read(reports))
        self._task.add_done_callback(lambda _: self._changed.set())

    async def _read(self, reports):
        async with aclosing(reports):
            async for report in reports:
                # Everything that is yielded has to survive the trip through Temporal.
                self.reports.append(Report.model_validate_json(report.model_dump_json()))
                self._changed.set()

    def __await__(self):
        yield from asyncio.wait_for(self._task, 60).__await__()
        return self

    async def until(self, condition):
        async with asyncio.timeout(60):
            while not condition(self):
                assert not self._task.done(), f"it ended with {self.reports[-1:]}"
                self._changed.clear()
                await self._changed.wait()
        return self

    async def close(self):
        self._task.cancel()
        await asyncio.wait([self._task])

    @property
    def done(self):
        return self._task.done()

    def latest(self, name):
        return next((v for r in reversed(self.reports) if (v := getattr(r, name))), None)

    @property
    def last(self):
        return self.reports[-1]

    @property
    def chunks(self):
        return [chunk for report in self.reports for chunk in report.chunks]

    @property
    def parts(self):
        return [part for chunk in Transcript(self.chunks).chunks() for part in chunk.parts]

    @property
    def text(self):
        return "".join(part.text or "" for part in self.parts)

    def next_call(self, **fields):
        """The call that the workflow would make next, knowing what was reported."""
        known = {name: self.latest(name) for name in ("task_id", "context_id") if self.latest(name)}
        return self.call.model_copy(update={"parts": [], "reason": REASON, **known, **fields})


class Worker:
    """One worker's adapter for an agent."""

    def __init__(self, url, **settings):
        self.adapter = A2AAgent("agent", A2ASettings(a2a=url, **settings))
        self._open = []

    async def __aenter__(self):
        return self

    async def __aexit__(self, *_):
        await asyncio.gather(*(heard.close() for heard in self._open))
        await self.adapter.aclose()

    def _hear(self, method, call):
        self._open.append(Heard(call, method(call)))
        return self._open[-1]

    def start(self, message="go", **fields):
        return self._hear(self.adapter.start, new_call(message, **fields))

    def watch(self, call):
        return self._hear(self.adapter.watch, call)

    def answer(self, call):
        return self._hear(self.adapter.answer, call)

    def stop(self, call):
        return self._hear(self.adapter.stop, call)

    async def begin(self, message="go", **fields):
        """Start a task, and wait for its first output."""
        return await self.start(message, **fields).until(lambda heard: heard.chunks)


@asynccontextmanager
async def pair(behaviour=None, settings=None, **options):
    async with (
        SimulatedAgent(behaviour, **options) as agent,
        Worker(agent.url, **(settings or {})) as worker,
    ):
        yield agent, worker
