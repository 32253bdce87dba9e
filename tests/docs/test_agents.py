"""The two agents that a newcomer meets first, with their code and commands as printed."""

import asyncio
import shlex
import sqlite3
import sys
from contextlib import closing

import pytest

from countermand.testing import ScriptedModel, Turn
from tests.docs.pages import blocks

pytestmark = pytest.mark.heavy


@pytest.fixture
async def model(monkeypatch):
    async with ScriptedModel() as model:
        monkeypatch.setenv("OPENAI_BASE_URL", model.url)
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        yield model


async def test_the_readmes_agent_is_stopped_resumed_and_undone(fleet, model, tmp_path):
    (tmp_path / "trip.py").write_text(*blocks("README.md"))
    model.turns = [Turn(calls=[("reserve_car", {"city": "Lisbon"})]), Turn("A week", hold=True)]
    await fleet.spawn("trip", cwd=tmp_path)
    script = await asyncio.create_subprocess_exec(
        sys.executable, "trip.py", cwd=tmp_path, env=fleet.environment, stdout=-1
    )
    client = await fleet.client()
    query = f"TaskQueue='{fleet.queue}' AND WorkflowType='plan'"
    while (await client.temporal.count_workflows(query)).count < 2:
        assert script.returncode is None
        await asyncio.sleep(0.5)
    assert [car.read_text() for car in tmp_path.glob("*.car")] == ["Lisbon"]
    model.release()
    assert (await script.communicate())[0] == b"A week\nTrue\n"
    assert [car.read_text() for car in tmp_path.glob("*.car")] == ["released"]


async def test_an_existing_agent_is_stopped_resumed_and_undone(fleet, model, tmp_path):
    page = "docs/guides/existing-agent.md"
    (tmp_path / "hotel.py").write_text(*blocks(page))
    [commands] = blocks(page, "sh")
    start, stop, resume, undo = (
        shlex.split(line.replace(" trip", f" {fleet.queue}"), comments=True)[1:]
        for line in commands.splitlines()
    )

    def rooms():
        with closing(sqlite3.connect(tmp_path / "hotel.db")) as db:
            return [city for (city,) in db.execute("SELECT city FROM rooms")]

    model.turns = [Turn(calls=[("book", {"city": "Lisbon"})]), Turn("A week", hold=True)]
    await fleet.spawn("hotel", cwd=tmp_path)
    assert (await fleet.cli(*start)).code == 0
    await model.wait_for("chunk")
    assert (await fleet.cli(*stop)).code == 0 and rooms() == ["Lisbon"]
    await model.wait_for("disconnected")
    model.release()
    resumed = await fleet.cli(*resume)
    assert "completed  clean" in resumed.out and rooms() == ["Lisbon"]
    assert (await fleet.cli(*undo)).code == 0 and rooms() == [None]
