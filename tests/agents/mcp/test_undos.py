"""An undo has no key, so it follows only a call that is known to have done its work."""

import asyncio
import contextlib
import os
import signal
import uuid

import pytest

from countermand import ChildFailed, Part, Saga, delegation
from countermand.adapters import Request
from countermand.agents.mcp.adapter import MCPAdapter
from countermand.agents.mcp.settings import MCPSettings
from countermand.agents.mcp.stdio import ServerProcess
from tests.agents.mcp.servers import is_alive, tool
from tests.support.fleet import eventually, shown

pytestmark = pytest.mark.heavy


@delegation
async def create(saga: Saga, given: dict) -> None:
    undo = tool("delete", path=given["path"])
    await saga.delegate("server", tool(given.pop("tool", "create"), **given), undo=undo)


@pytest.mark.parametrize("how", [{}, {"as_error": True}, {"tool": "craete"}])
async def test_no_undo_follows_a_refusal(fleet, shop, tmp_path, how):
    await shop(unchanged_after_error=["create"])
    (older := tmp_path / "older").touch()
    outcome = await (await fleet.start(create, {"path": str(older), **how})).outcome()
    assert older.exists() and (outcome.state, outcome.clean) == ("failed", True)
    assert outcome.children[0].effect in ("attempted", "none")


async def test_the_config_can_say_that_an_undo_is_safe_after_an_error(fleet, shop, tmp_path):
    await shop(undo_after_error=["create"])
    (half := tmp_path / "half").touch()
    outcome = await (await fleet.start(create, {"path": str(half)})).outcome()
    assert outcome.children[0].effect == "undone" and not half.exists()


@pytest.mark.parametrize("listed", ["undo_after_error", "unchanged_after_error", "read_only", None])
async def test_a_process_whose_tool_failed_half_way_is_ended(fleet, shop, tmp_path, listed):
    """The tool may have given up on a thread, which would act after the undo."""
    served = await shop(stateless=True, **({listed: ["create"]} if listed else {}))
    (half := tmp_path / "half").touch()
    await (await fleet.start(create, {"path": str(half)})).outcome()
    [(_, process)] = served.entries("create")
    assert is_alive(process) == (listed in ("unchanged_after_error", "read_only"))
    undone_by = [pid for _, pid in served.entries("delete")]
    assert process not in undone_by and len(undone_by) == (listed == "undo_after_error")


async def test_no_undo_follows_if_that_process_is_not_seen_to_end(
    fleet, shop, tmp_path, monkeypatch
):
    monkeypatch.setattr(ServerProcess, "gone", False)  # As when its reaper has been killed.
    await shop(stateless=True, undo_after_error=["create"])
    (half := tmp_path / "half").touch()
    run = await fleet.start(create, {"path": str(half)}, grace=0.5)
    outcome = await run.outcome()
    assert not outcome.clean and "it already exists" in outcome.children[0].detail


@delegation
async def insist(saga: Saga, given: dict) -> None:
    with contextlib.suppress(ChildFailed):
        await create.function(saga, given)
    await create.function(saga, given)


@pytest.mark.parametrize("how", [{}, {"as_error": True}])
async def test_an_error_may_have_come_half_way_so_it_is_unknown_and_not_repeated(
    fleet, shop, tmp_path, how
):
    await shop()
    (older := tmp_path / "older").touch()
    outcome = await (await fleet.start(insist, {"path": str(older), **how})).outcome()
    assert older.exists() and not outcome.clean and "may have acted" in outcome.error
    [call] = outcome.children
    assert call.effect == "unknown" and "unchanged_after_error" in call.detail


@pytest.mark.parametrize("given", [{"tool": "need"}, {"as_error": -32602}])
async def test_an_invalid_call_has_changed_nothing(fleet, shop, tmp_path, given):
    await shop("http")
    (older := tmp_path / "older").touch()
    outcome = await (await fleet.start(create, {"path": str(older), **given})).outcome()
    assert older.exists() and (outcome.clean, outcome.children[0].effect) == (True, "attempted")


@pytest.mark.parametrize("is_safe", [False, True])
@pytest.mark.parametrize("end", ["cancel", "exit", "worker", "task"])
async def test_a_call_that_never_answered_is_unknown_unless_its_undo_is_safe(
    fleet, shop, tmp_path, end, is_safe
):
    name = "job" if end == "task" else "slow"
    served = await shop(
        "http" if end == "task" else "stdio",
        stateless=True,
        cancel_timeout=0.1,
        trust_cancelled=True,
        undo_after_error=[name] * is_safe,
    )
    (older := tmp_path / "older").touch()
    given = {"tool": name, "path": str(older)}
    if end == "worker":
        worker = await fleet.spawn(__name__)
        run = await (await fleet.client()).start(create, given)
    else:
        run = await fleet.start(create, given)
    await eventually(lambda: served.entries("start"))
    await shown(run, lambda outcome: outcome.children and outcome.children[0].task_id)
    if end == "worker":
        worker.kill()
        await fleet.serve(create)
    elif end == "exit":
        os.kill(served.entries("start")[0][1], signal.SIGKILL)
    else:
        await run.cancel()
    outcome = await run.outcome()
    assert (older.exists(), outcome.clean) == (not is_safe, is_safe)
    assert outcome.children[0].effect == ("undone" if is_safe else "unknown")
    assert is_safe or "undo_after_error" in outcome.children[0].detail


@pytest.mark.parametrize(
    ("listed", "effect"),
    [
        ("undo_after_error", "undone"),
        pytest.param("read_only", "attempted", marks=pytest.mark.rare),
        pytest.param(None, "unknown", marks=pytest.mark.rare),
    ],
)
async def test_the_config_holds_for_a_call_whose_worker_was_lost_before_it_gave_an_id(
    fleet, shop, tmp_path, listed, effect
):
    served = await shop(stateless=True, **({listed: ["slow"]} if listed else {}))
    (older := tmp_path / "older").touch()
    worker = await fleet.spawn(
        __name__, "tests.agents.mcp.never_named", "tests.support.soon_missed"
    )
    run = await (await fleet.client()).start(create, {"tool": "slow", "path": str(older)})
    await eventually(lambda: served.entries("start"))
    worker.kill()
    await fleet.serve(create)
    outcome = await run.outcome()
    assert (outcome.children[0].effect, older.exists()) == (effect, effect != "undone")
    assert outcome.clean == (effect != "unknown") and len(served.entries("start")) == 1


async def test_a_look_up_that_overtakes_the_start_gives_the_id_that_the_start_would(
    shop, fleet, tmp_path
):
    await shop(stateless=True, undo_after_error=["slow"])
    adapter = MCPAdapter(MCPSettings.model_validate(fleet.config["agents"]["server"]))
    message = [Part(data=tool("slow", path=str(tmp_path / "made")))]
    early, late = uuid.uuid4().hex, uuid.uuid4().hex
    async with contextlib.aclosing(adapter):
        starting = asyncio.create_task(adapter.start(Request(early, message, "run")))
        await asyncio.sleep(0)
        found = await adapter.find(early)
        assert not starting.done() and await starting == found
        assert await adapter.start(Request(late, message, "run")) == found.replace(early, late)
