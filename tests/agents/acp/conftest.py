import asyncio
import socket

import pytest

from countermand.agents.acp import turn
from countermand.model.messages import Options
from countermand.testing import Behaviour, SimulatedACPAgent, SimulatedAgent
from tests.agents.acp.editor import Editor
from tests.agents.acp.harness import Task, adapter, new_call


@pytest.fixture(autouse=True)
def patience(monkeypatch):
    """On a loaded machine an agent that is willing to exit may still be slow to."""
    monkeypatch.setattr(turn, "_EXIT", 5)


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def version(request):
    return request.param


@pytest.fixture
async def begin(tmp_path):
    """Start a task on a simulated agent with these arguments. Gives the agent and the task."""
    started = []

    def begin(*arguments, speaks=None, prompt="hello", **settings):
        only = ["--version", str(speaks)] if speaks else []
        simulated = SimulatedACPAgent(tmp_path / f"agent-{len(started)}.log", *only, *arguments)
        task = Task(adapter(simulated.command, **settings), new_call(tmp_path, prompt))
        started.append((simulated, task))
        return simulated, task

    yield begin
    for simulated, task in started:
        await task.agent.aclose()
        assert simulated.alive() == []


@pytest.fixture
async def agent():
    """The fleet's A2A agent. It works on at a message with "wait" in it, until it is released."""
    async with SimulatedAgent(when={"wait": Behaviour(then="wait", usd="0.1")}) as agent:
        yield agent


@pytest.fixture
async def connect(fleet):
    """Serve a delegation as an ACP agent in this process. Gives an editor with a session open."""
    from countermand.gateway.acp.agent import Agent
    from countermand.gateway.acp.turn import Service

    served = []

    async def connect(delegation, version, forms=True, worker=True, **limits):
        if worker:
            await fleet.serve(delegation)
        here, there = socket.socketpair()
        ours = await asyncio.open_connection(sock=here, limit=2**24)
        theirs = await asyncio.open_connection(sock=there)
        agent = Agent(Service(await fleet.client(), delegation, Options(**limits)), *theirs)
        served.append((ours[1], theirs[1], asyncio.create_task(agent.serve(asyncio.Event()))))
        return await Editor(*ours, version).open(forms)

    yield connect
    for ours, theirs, serving in served:
        ours.write_eof()
        await serving
        theirs.close()
        ours.close()
