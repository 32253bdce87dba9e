"""Runs the code in the guide to writing delegations."""

import ast
import inspect
import re
import sys
from types import ModuleType

from tests.support.fleet import ROOT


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
