"""A chat in each framework, judged by what the model is sent and by what the tools have done."""

import json
from importlib import import_module

import pytest

from countermand.ops.replay import ReplayCheck
from countermand.testing import Turn, explore
from tests.frameworks.chats.tools import SYSTEM
from tests.support import steps
from tests.support.fleet import shown

pytestmark = pytest.mark.heavy

FRAMEWORKS = ("with_pydantic_ai", "with_openai_agents", "with_langgraph")
UNDONE, NEVER = "This call was undone.", "This call never ran."
STOPPED = "[This turn was stopped.]"


def lines(messages):
    """What a model reads, whichever API it has: (who, text), with no system prompt."""
    found = []
    for each in messages:
        text = each.get("content") or each.get("output") or ""
        text = text if isinstance(text, str) else "\n\n".join(part["text"] for part in text)
        who = each.get("role") or {"function_call_output": "tool"}.get(each["type"])
        if text and who != "system":
            found.append((who, text))
    return found


def clerk(messages):
    """`refund a b` calls a tool for each word, `say x` says x, and `ramble` never ends."""
    who, text = lines(messages)[-1]
    if who == "tool":
        return Turn("It is done.")
    verb, *words = text.split()
    if verb in ("say", "ramble"):
        return Turn(" ".join(words), hold=verb == "ramble")
    return Turn(calls=[(verb, {"text" if verb == "mail" else "order": each}) for each in words])


@pytest.fixture(params=FRAMEWORKS)
def shop(request, model, book):
    model.choose = clerk
    yield import_module(f"tests.frameworks.chats.{request.param}")
    assert not model.entries("failed")


async def say(fleet, shop, text, **options):
    if not fleet._serving:
        await fleet.serve(shop)
    return await fleet.start(shop.chat, text, **{"conversation": fleet.queue, **options})


async def heard(fleet, shop, model):
    """What the model is told of the chat so far."""
    outcome = await (await say(fleet, shop, "say next")).outcome()
    assert (outcome.error, outcome.result) == (None, "next")
    request = model.entries("send")[-1].detail
    assert json.dumps(request).count(SYSTEM) == 1
    return lines(request.get("messages") or request["input"])[:-1]


async def test_the_history_says_what_was_stopped_kept_undone_and_rewound(fleet, shop, model, book):
    first = await say(fleet, shop, "refund a")
    outcome = await first.outcome()
    assert (outcome.error, outcome.result) == (None, "It is done.")
    book.hold("+b", "+c")
    for order, keep in (("b", False), ("c", True)):
        run = await say(fleet, shop, f"refund {order}")
        await book.reached(f"+{order}")
        await run.cancel(keep=keep)
        await shown(run, lambda outcome: outcome.state == "canceling")
        book.release(f"+{order}")
        assert (await run.outcome()).clean
    rambling = await say(fleet, shop, "ramble on and on")
    await shown(rambling, lambda outcome: any("and on" in a.text for a in outcome.artifacts))
    unbegun = await say(fleet, shop, "refund d")
    await unbegun.cancel()
    await rambling.cancel()
    await first.undo()
    expected = [
        *[("user", "refund a"), ("tool", UNDONE)],
        ("assistant", "It is done.\n\n[refund was undone.]"),
        *[("user", "refund b"), ("tool", UNDONE), ("assistant", STOPPED)],
        ("user", "refund c"),
        ("tool", "This call completed, and stands. Its result: refunded c"),
        *[("assistant", STOPPED), ("user", "ramble on and on")],
        ("assistant", "on and on\n\n[This reply was cut short. This turn was stopped.]"),
        *[("user", "refund d"), ("assistant", STOPPED)],
    ]
    assert joined(await heard(fleet, shop, model)) == expected
    assert book.standing == {"c"}

    [artifact] = [a for a in (await unbegun.outcome()).artifacts if a.name == "conversation"]
    assert artifact.parts[0].data == await unbegun.conversation()
    assert "refunded a" not in json.dumps(artifact.parts[0].data)

    client = await fleet.client()
    rewound = await client.rewind(fleet.queue, to=run.id)
    assert (rewound.clean, rewound.undo, len(rewound.runs)) == (True, [f"{run.id}/refund"], 4)
    assert joined(await heard(fleet, shop, model)) == expected[:6] and not book.standing

    history = await (await fleet.handle(run)).fetch_history()
    assert (await ReplayCheck([shop], client.config, "default").check(history)).problem is None


def joined(said):
    """A provider takes two messages of the model's for one."""
    found = []
    for who, text in said:
        if found and who == found[-1][0] == "assistant":
            text = f"{found.pop()[1]}\n\n{text}"
        found.append((who, text))
    return found


async def test_a_first_run_that_never_began_loses_no_system_prompt_and_a_title_is_left_out(
    fleet, shop, model
):
    first = await fleet.start("chat", "say hello", conversation=fleet.queue)
    await first.cancel("superseded")
    assert (await (await say(fleet, shop, "say title")).outcome()).result == "title"
    said = [("user", "say hello"), ("user", "say title"), ("assistant", "title")]
    assert await heard(fleet, shop, model) == said


async def test_a_call_that_never_ran_or_may_have_acted_says_so(fleet, shop, model, book):
    asking = await say(fleet, shop, "pay a")
    events = asking.events()
    call = await anext(each async for each in events if each.type == "call")
    question = await anext(each async for each in events if each.type == "question")
    assert (call.call.arguments, call.call.id) == ({"order": "a"}, question.call_id)
    await events.aclose()
    book.hold("+b")
    mailing = await say(fleet, shop, "mail b", when_busy="undo", grace=0)
    await book.reached("+b")
    await mailing.cancel()
    assert not (await mailing.outcome()).clean
    assert await heard(fleet, shop, model) == [
        *[("user", "pay a"), ("tool", NEVER), ("user", "mail b")],
        *[("tool", "This call may have taken effect, which is unknown."), ("assistant", STOPPED)],
    ]
    book.release()


async def test_a_streamed_reply_stays_and_a_summary_takes_no_turns_place(fleet, shop, model):
    for text in ("say stream", "say summary"):
        assert (await (await say(fleet, shop, text)).outcome()).error is None
    assert await heard(fleet, shop, model) == [
        *[("user", "say stream"), ("assistant", "stream")],
        *[("user", "say summary"), ("assistant", "summary")],
    ]


@pytest.mark.parametrize("shop", ["with_langgraph"], indirect=True)
async def test_a_graphs_own_tool_node_has_each_effect_told_of_its_own_call(
    fleet, shop, model, book
):
    async def results(run):
        await run.outcome()
        return [each["content"] for each in await run.conversation() if each["type"] == "tool"]

    book.hold("+b")
    run = await say(fleet, shop, "refund a b c", labels={"by-hand": "yes"})
    await book.reached("+b")
    await run.cancel(keep=True)
    await shown(run, lambda outcome: outcome.state == "canceling")
    book.release()
    kept = [f"This call completed, and stands. Its result: refunded {each}" for each in "ab"]
    assert await results(run) == [*kept, NEVER]
    resumed = await run.resume()
    assert await results(resumed) == ["refunded a", "refunded b", "refunded c"]
    assert book.log == ["+a", "+b", "+c"]
    await resumed.undo("refund-2")
    assert await results(resumed) == ["refunded a", UNDONE, "refunded c"]


@pytest.mark.rare
async def test_a_resumed_run_takes_the_place_of_the_stopped_one(fleet, shop, model, book):
    await (await say(fleet, shop, "say title")).outcome()
    book.hold("+a")
    run = await say(fleet, shop, "refund a")
    await book.reached("+a")
    await run.cancel(keep=True)
    await shown(run, lambda outcome: outcome.state == "canceling")
    book.release()
    await run.outcome()
    resumed = await (await run.resume()).outcome()
    assert [step.reused for step in resumed.steps if "before" not in step.name] == [1, 1, 0]
    assert book.log == ["+a"] and await heard(fleet, shop, model) == [
        *[("user", "say title"), ("assistant", "title")],
        *[("user", "refund a"), ("tool", "refunded a"), ("assistant", "It is done.")],
    ]


@pytest.mark.rare
async def test_a_reply_that_is_empty_is_left_out(fleet, shop, model):
    model.choose = lambda messages: Turn("")
    await (await say(fleet, shop, "say nothing")).outcome()
    model.choose = clerk
    model.journal.entries.clear()
    assert (await heard(fleet, shop, model))[0] == ("user", "say nothing")


@pytest.mark.rare
@pytest.mark.parametrize("text", ["refund a b", "mail a"])
@pytest.mark.parametrize("keep", [False, True])
async def test_at_every_point_the_next_turn_is_accepted_and_true(
    temporal, fleet, shop, model, book, text, keep
):
    await fleet.serve(shop)
    client, checked = await fleet.client(), []

    async def check(outcome):
        messages = await client.run(outcome.resumed_from or outcome.id).conversation()
        if outcome.state != "completed":
            [artifact] = [each for each in outcome.artifacts if each.name == "conversation"]
            assert artifact.parts[0].data == messages
        if outcome.resumed_from:
            messages = await client.run(outcome.id).conversation()
        assert (await (await client.start(shop.go_on, messages)).outcome()).result == "next"
        request = model.entries("send")[-1].detail
        results = [
            t for who, t in lines(request.get("messages") or request["input"]) if who == "tool"
        ]
        net = {name for name, sign in {e[1:]: e[0] for e in book.log}.items() if sign == "+"}
        assert {each[-1] for each in results if "refunded" in each or "mailed" in each} == net
        checked.append(results)

    def reset():
        steps.current.log.clear()

    options = {"temporal": temporal, "config": fleet.config_file, "resume": keep}
    found = await explore(shop.chat, text, check=check, reset=reset, **options)
    assert len(checked) == len(found.outcomes) - len(found.unclean) > 5
    assert keep or text == "mail a" or any(UNDONE in each for each in checked)
