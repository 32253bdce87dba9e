"""A dropped stream cancels its run, unless someone has it or takes it up at any gateway."""

import asyncio
import signal

import pytest

from countermand.addons.viewers import rules, workflow
from countermand.addons.viewers.rules import Presence, Viewers
from countermand.client.rpc import describe
from countermand.model import names
from tests.gateway.chat import delegations
from tests.gateway.chat.pages import effects
from tests.support.fleet import eventually, shown

pytestmark = pytest.mark.parametrize("protocol", ["ai-sdk"])

WINDOW = 0.3


async def canceling(fleet, id):
    return await shown((await fleet.client()).run(id), lambda now: now.reason is not None)


async def viewers_of(fleet, id):
    return await describe((await fleet.client()).temporal, f"{names.VIEWERS}/{id}")


async def reported(fleet, id, count):
    """Wait until Temporal has so many different reports of the run's streams."""
    handle = (await fleet.client()).temporal.get_workflow_handle(f"{names.VIEWERS}/{id}")

    async def check():
        events = (await handle.fetch_history()).events if await viewers_of(fleet, id) else []
        inputs = (event.workflow_execution_signaled_event_attributes.input for event in events)
        return len({payload.data for each in inputs for payload in each.payloads}) >= count

    await eventually(check)


async def a_drop_takes_effect(chats, book):
    """Wait until another run, dropped from now on, has been cancelled for it."""
    book.hold("+other")
    async with (await chats.page()).sending("other") as stream:
        await book.reached("+other")
    await canceling(chats.site.fleet, stream.run)
    book.release("+other")


async def test_a_drop_in_the_middle_of_a_tool_undoes_the_turn(chats, fleet, book):
    chats.config["reattach_within"] = WINDOW
    page = await chats.page()
    book.hold("+b")
    async with page.sending("a b c") as stream:
        await book.reached("+b")
    outcome = asyncio.ensure_future(page.outcome())  # To wait for this is not to attach.
    assert (await canceling(fleet, stream.run)).reason.code == "client-requested"
    book.release()
    assert (await outcome)["clean"] and effects(await outcome) == {"a": "undone", "b": "undone"}
    assert book.log == ["+a", "+b", "-b", "-a"]


@pytest.mark.heavy
async def test_a_run_goes_on_until_its_last_tab_has_gone(chats, fleet, book):
    chats.config["reattach_within"] = WINDOW
    page = await chats.page()
    book.hold("+a", "+b")
    first = page.sending("a b")
    id = (await first.__aenter__()).run
    async with page.at(await chats.another()).attaching() as second:
        await reported(fleet, id, 2)
        await first.__aexit__(None, None, None)
        await a_drop_takes_effect(chats, book)
        book.release("+a")
        await book.reached("+b")
        assert (await second.until('"name":"b"')).text == "On it. "
    await canceling(fleet, id)


@pytest.mark.heavy
async def test_a_run_that_waits_for_an_answer_outlasts_its_streams(chats, fleet, book):
    chats.config["reattach_within"] = WINDOW
    page = await chats.page()
    asked = await page.send("a?")
    async with page.attaching():
        pass  # A page that looks in, and goes before the question has reached it.
    await a_drop_takes_effect(chats, book)
    assert (await page.send(page.answering({asked.questions[0]: True}))).ending == "success"


@pytest.mark.heavy
async def test_a_message_soon_after_a_stop_does_not_keep_what_was_stopped(chats, fleet, book):
    chats.config |= {"reattach_within": "1h", "when_busy": "keep"}
    page = await chats.page()
    book.hold("+b")
    async with page.sending("a b") as stopped:
        await book.reached("+b")
    await reported(fleet, stopped.run, 2)
    async with page.sending("c") as stream:
        book.release()
        await stream.until()
    assert book.log == ["+a", "+b", "-b", "-a", "+c"]


async def test_with_continue_a_drop_changes_nothing(chats, fleet, book):
    chats.config |= {"on_disconnect": "continue", "reattach_within": 0}
    page = await chats.page()
    book.hold("+a")
    async with page.sending("a b") as stream:
        await book.reached("+a")
    book.release()
    assert (await page.outcome())["state"] == "completed"
    assert await viewers_of(fleet, stream.run) is None


@pytest.mark.heavy
async def test_a_gateway_that_stops_says_so_and_gives_the_page_longer(chats, fleet, book):
    chats.config["reattach_within"] = WINDOW
    page, stopping = await chats.page(), chats.gateway()
    book.hold("+a")
    async with page.at(await stopping.__aenter__()).sending("a b") as stream:
        await book.reached("+a")
        await stopping.__aexit__(None, None, None)
        assert "attach" in (await stream.until()).events[-1]["errorText"]
    await a_drop_takes_effect(chats, book)
    async with page.attaching() as again:
        book.release()
        assert (await again.until()).text == "On it. a b" and again.ending == "success"


@pytest.mark.heavy
@pytest.mark.rare
async def test_a_gateway_that_dies_leaves_no_run_working_unseen(chats, site, fleet, book):
    page, other = await chats.page(), await chats.page()
    process = await site.spawn(delegations.__name__)
    book.hold("+a", "+b")
    async with page.at(site.url).sending("a") as lost, other.at(site.url).sending("b") as found:
        await asyncio.gather(reported(fleet, lost.run, 1), reported(fleet, found.run, 1))
        process.send_signal(signal.SIGKILL)
        await process.wait()
    async with other.attaching() as again:
        await canceling(fleet, lost.run)
        await a_drop_takes_effect(chats, book)
        book.release()
        assert (await again.until()).ending == "success"
    assert (await page.outcome())["clean"] and book.standing - {"other"} == {"b"}


@pytest.mark.heavy
@pytest.mark.rare
async def test_a_stream_that_outlasts_its_workflows_history_still_counts(
    chats, fleet, book, monkeypatch
):
    monkeypatch.setattr(rules, "RENEW", 0.02)
    monkeypatch.setattr(rules, "SILENCE", 2)
    monkeypatch.setattr(workflow, "_EVENTS", 50)
    chats.config["reattach_within"] = WINDOW
    await fleet.serve(delegations, max_cached_workflows=0)
    page, executions = await chats.page(worker=False), set()

    async def has_continued_twice():
        if found := await viewers_of(fleet, stream.run):
            executions.add(found.run_id)
        return len(executions) > 2

    book.hold("+a")
    async with page.sending("a") as stream:
        await eventually(has_continued_twice)
        assert (await page.outcome(wait=0))["state"] == "working"
    await canceling(fleet, stream.run)


def test_whoever_comes_back_can_stop_at_once(protocol):
    def after(*reports):
        viewers = Viewers(run="r")
        for now, viewer, state, seconds in reports:
            viewers.take(Presence(viewer=viewer, state=state, seconds=seconds, sent=now), now)
        return viewers.until

    old = (0, "old", "attached", rules.SILENCE)
    stop = [(2, "new", "attached", rules.SILENCE), (3, "new", "dropped", 3)]
    assert after(old, (1, "old", "dropped", rules.SILENCE), *stop) == 6
    assert after(old, *stop) == rules.SILENCE
    assert after(old, stop[0], (3, "new", "ended", 0)) is None
