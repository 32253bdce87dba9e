import pytest

from countermand.agents.acp import turn
from countermand.testing.acp import SimulatedACPAgent
from tests.acp.harness import Task, adapter, new_call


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
