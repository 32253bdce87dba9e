"""Runs the code in the guides to delegations and approvals."""

import ast
import inspect

from tests.docs.pages import blocks, module_of
from tests.support.fleet import shown


async def test_every_block_of_the_guide_runs(fleet, agent, monkeypatch):
    pages = [*blocks("docs/guides/delegations.md"), *blocks("docs/guides/deploy.md")]
    codes = [compile(each, "guide", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT) for each in pages]
    uses = [code for code in codes if code.co_flags & inspect.CO_COROUTINE]
    assert len(uses) == 2
    fleet.config["agents"]["planner"] = {"a2a": agent.url}
    for name, value in fleet.environment.items():
        monkeypatch.setenv(name, value)
    guide = module_of("", monkeypatch)
    for code in codes:
        if code not in uses:
            exec(code, vars(guide))
    await fleet.serve(guide)
    for code in uses:
        await eval(code, vars(guide))
    assert "14C" not in guide.seats.values()

    shopped = await (await fleet.start(guide.shop, ["1A", "1B", "1C"])).outcome()
    assert shopped.result == 2 and len({"1A", "1B", "1C"} & {*guide.seats.values()}) == 1
    coach = await (await fleet.start(guide.coach)).outcome()
    assert coach.reason.code == "budget-exceeded" and len(coach.children) == 3
    assert "20X" not in guide.seats.values() and not agent.working


async def test_the_approval_takes_an_edit(fleet, monkeypatch):
    guide = module_of(*blocks("docs/guides/approvals.md"), monkeypatch)
    run = await fleet.start(guide.holiday, 7)
    await shown(run, lambda outcome: outcome.questions)
    await run.answer({"nights": 2})
    assert (await run.outcome()).result == "2 nights in Rome" and len(guide.rooms) == 1
