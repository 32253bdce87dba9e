"""Keep, undo and resume over A2A, judged by what the steps wrote."""

import pytest

from tests.gateway.harness import ours, result, state

pytestmark = pytest.mark.heavy


@pytest.fixture
async def door(site, monkeypatch):
    """Posts to /runs:VERB. Each token is its principal's name."""
    both = ["agents:run", "agents:read"]
    scopes = {"ann": both, "bob": both, "reader": ["agents:read"], "root": ["agents:admin"]}
    site.config["keys"] = [
        {"principal": name, "token_env": name.upper(), "scopes": allowed}
        for name, allowed in scopes.items()
    ]
    for name in scopes:
        monkeypatch.setenv(name.upper(), name)
    await site.open()

    async def door(verb, token="ann", status=200, **body):
        headers = {"Authorization": f"Bearer {token}", "X-User-ID": "somebody else"}
        reply = await site.http.post(f"{site.url}/runs:{verb}", json=body, headers=headers)
        assert reply.status_code == status, reply.text
        return reply.json() if status == 200 else reply.json()["error"]["message"]

    return door


async def stopped(ann, **fields):
    id = (await ann.send(["a", "b"], **fields))["id"]
    await ann.cancel(id, keep=True)
    await ann.reads(id, "canceled")
    return id


@pytest.mark.parametrize("method", ["CancelTask", "tasks/cancel"])
async def test_a_cancel_keeps_what_it_names_and_undo_takes_that_back(site, door, book, method):
    ann = site.caller("chores", "ann")
    id = (await ann.send(["a", "b"]))["id"]
    for keep, why in [("a", "give true, or a list"), (["c"], "nothing called 'c'")]:
        error = await ann.refused(method, id=id, metadata={"countermand": {"keep": keep}})
        assert error.code == -32602 and why in str(error)
    foreseen = (await door("cancel", id=id, keep=["a"], dryRun=True))["forecast"]
    assert (foreseen["answer"], foreseen["keep"], foreseen["undo"]) == ("accepted", ["a"], ["b"])
    assert "while it is open" in await door("undo", id=id, status=400)
    await ann.rpc(method, id=id, metadata={"countermand": {"keep": ["a"]}})
    await ann.reads(id, "canceled")
    assert (await door("undo", id=id, dryRun=True))["forecast"]["undo"] == ["a"]
    assert book.log == ["+a", "+b", "-b"]
    task = (await door("undo", id=id))["task"]
    assert book.log == ["+a", "+b", "-b", "-a"] and ours(task)["clean"]
    made = [(each["verb"], each["by"]) for each in ours(task)["decisions"]]
    assert made == [("keep", "ann"), ("undo", "ann")]


async def test_a_resumed_run_is_a_task_of_its_owner_alone(site, door, book):
    ann, bob = site.caller("chores", "ann"), site.caller("chores", "bob")
    old = await stopped(ann, contextId="c")
    assert (await door("resume", id=old, dryRun=True))["forecast"]["reuse"] == ["a", "b"]
    reply = await door("resume", "root", id=old, input=["a", "c"])
    id = reply["task"]["id"]
    assert (reply["answer"], ours(reply["task"])["resumedFrom"]) == ("accepted", old)
    again = await door("resume", id=old)
    assert (again["answer"], again["task"]["id"]) == ("too-late", id)
    task = await ann.reads(id, "input_required")
    assert book.log == ["+a", "+b", "-b", "+c"]
    assert task["contextId"] == "c" and "history" not in task
    assert [step["name"] for step in ours(task)["steps"] if step.get("reused")] == ["a"]
    before = ours(await ann.rpc("GetTask", id=old))
    assert (before["resumedBy"], before["decisions"][-1]["by"]) == (id, "root")
    assert {each["id"] for each in await ann.lists(2, contextId="c")} == {old, id}
    await bob.lists(0)
    for method in ("GetTask", "CancelTask", "SubscribeToTask"):
        assert (await bob.refused(method, id=id)).code == -32001
    async with ann.stream("SubscribeToTask", id=id) as events:
        await anext(events)
        await ann.cancel(id)
        last = [event async for event in events][-1]
    assert state(last["statusUpdate"]) == "canceled" and not book.standing


async def test_an_order_that_is_refused_says_why_and_changes_nothing(site, door, book):
    ann = site.caller("chores", "ann")
    id = await stopped(ann, metadata={"countermand": {"labels": {"k": "v"}}})
    for verb in ("cancel", "undo", "resume"):
        for dry in (True, False):
            others = await door(verb, "bob", 404, id=id, dryRun=dry)
            assert others.replace(id, "x") == await door(verb, "bob", 404, id="x", dryRun=dry)
        assert "agents:run" in await door(verb, "reader", 403, id=id)
    for verb, status, body, why in [
        ("undo", 400, {"names": []}, "names is empty"),
        ("undo", 400, {"names": "a"}, "names"),
        ("undo", 400, {"names": ["z"]}, "nothing called 'z'"),
        ("undo", 400, {"by": "eve"}, "by"),
        ("undo", 400, {"dry_run": True}, "dry_run"),
        ("resume", 400, {"newId": "mine"}, "newId"),
        ("resume", 400, {"input": 7}, "invalid input for chores"),
        ("resume", 400, {"budget": -1}, "budget"),
        ("resume", 400, {"deadline": "soon"}, "deadline"),
        ("resume", 403, {"budget": 2.5}, "a budget over 2 usd"),
        ("resume", 403, {"deadline": "2h"}, "a deadline over 3600 s"),
    ]:
        assert why in await door(verb, status=status, id=id, **body)
    await door("cancel", "root", labels={"k": "v"}, block=True)
    assert "a block" in await door("resume", id=id, status=400)
    assert book.log == ["+a", "+b"] and not ours(await ann.rpc("GetTask", id=id)).get("resumedBy")


@pytest.mark.parametrize(
    ("token", "budget", "end"), [("ann", {"tokens": 9}, "canceled"), ("root", 5, "completed")]
)
async def test_only_an_admin_resumes_past_the_budget_of_a_start(
    site, door, book, token, budget, end
):
    ann = site.caller("chores", "ann")
    id = (await door("resume", token, id=await stopped(ann), budget=budget))["task"]["id"]
    await ann.reads(id, "input_required")
    task = await ann.send("3", taskId=id)
    assert state(task) == end and (end == "canceled" or result(task) == "3")


async def test_a_bulk_cancel_can_keep_all(site, door, book):
    ann = site.caller("chores", "ann")
    id = (await ann.send(["a"]))["id"]
    assert "keep" in await door("cancel", delegation="chores", keep=["a"], status=400)
    await door("cancel", delegation="chores", keep=True)
    assert ours(await ann.reads(id, "canceled"))["clean"] and book.log == ["+a"]
