"""Runs the code in the guides to writing delegations and effects."""

import ast
import inspect
import re
import sys
from types import ModuleType, SimpleNamespace

from tests.support.fleet import ROOT, shown


async def test_every_block_of_the_guide_runs(fleet, agent, monkeypatch):
    guide = ROOT / "docs/delegations.md"
    blocks = [
        compile(block, guide, "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
        for block in re.findall(r"```python\n(.*?)```", guide.read_text(), re.DOTALL)
    ]
    uses = [block for block in blocks if block.co_flags & inspect.CO_COROUTINE]
    assert uses
    fleet.config["agents"]["planner"] = {"a2a": agent.url}
    for name, value in fleet.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "guide", module := ModuleType("guide"))

    for block in blocks:
        if block not in uses:
            exec(block, vars(module))
    await fleet.serve(module)
    for block in uses:
        await eval(block, vars(module))
    assert not agent.working


async def test_the_agent_on_the_page_of_effects_is_undone(fleet, monkeypatch):
    block = re.findall(r"```python\n(.*?)```", (ROOT / "docs/effects.md").read_text(), re.DOTALL)[0]
    monkeypatch.setitem(sys.modules, "hotels", module := ModuleType("hotels"))
    exec(block, vars(module))
    module.agent = SimpleNamespace(run=module.book)
    run = await fleet.start(module.plan, "Lisbon")
    await shown(run, lambda outcome: outcome.questions)
    assert list(module.rooms.values()) == ["Lisbon"]
    await run.cancel()
    assert (await run.outcome()).clean and list(module.rooms.values()) == [None]


async def test_the_approval_on_the_page_of_effects_takes_an_edit(fleet, monkeypatch):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/effects.md").read_text(), re.DOTALL)
    monkeypatch.setitem(sys.modules, "hotels", module := ModuleType("hotels"))
    exec("\n".join(blocks[:2]), vars(module))
    run = await fleet.start(module.holiday, 7)
    await shown(run, lambda outcome: outcome.questions)
    await run.answer({"nights": 2})
    assert (await run.outcome()).result == "2 nights in Rome" and len(module.rooms) == 1
