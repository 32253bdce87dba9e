"""The order of a conversation's runs, its history where there is no framework, and rewinding."""

import asyncio

import pytest

from countermand import Busy, Saga, UnknownRun, UsageError, delegation, history
from countermand.addons.conversations import rules
from countermand.model import names
from tests.after_stop.script import asking, each
from tests.support.fleet import eventually, shown
from tests.support.retention import expire
from tests.support.steps import do

pytestmark = pytest.mark.heavy

MODULES = ("tests.after_stop.script", "tests.support.steps")
STOPPED = "[This turn was stopped.]"


@delegation
async def talk(saga: Saga, text: str) -> str:
    """As `script`, but for `recall` and `recall-or-mine`. `then` continues as new."""
    if text.startswith("recall"):
        mine = [{"role": "user", "content": "mine"}] if text.endswith("mine") else None
        return "|".join(message["content"] for message in await history(mine))
    if text == "slow":
        await do(saga, "a", timeout=4)
    now, _, later = text.partition(" then ")
    await each(saga, now.split())
    if later:
        await saga.continue_as_new(later)
    return "ok"


@pytest.fixture
def say(fleet, book):
    async def say(text, **options):
        options = {"conversation": fleet.queue, **options}
        return await (await fleet.client()).start(talk, text, **options)

    return say


async def serve(fleet):
    await fleet.serve(talk, *MODULES)


async def said(run):
    await run.outcome()
    return [message["content"] for message in await run.conversation()]


async def test_a_burst_with_no_worker_goes_one_at_a_time_in_order(fleet, book, say):
    words = [f"w{number}" for number in range(8)]
    runs = [await say(f"{word} {word}.") for word in words]
    await runs[3].cancel()
    assert "waits for its turn" in (await runs[5].show()).warnings[-1]
    await serve(fleet)
    assert await said(runs[-1]) == [
        line for word in words for line in (f"{word} {word}.", STOPPED if word == "w3" else "ok")
    ]
    assert book.log == [f"+{word}{end}" for word in words if word != "w3" for end in ("", ".")]


async def test_keys_are_apart_by_principal_and_a_repeated_start_adds_nothing(fleet, book, say):
    await serve(fleet)
    await asking(await say("a wait", principal="ann"))
    for _ in range(2):
        run = await say("b", principal="bob", id=f"{fleet.queue}-b", when_busy="reject")
    assert await said(run) == ["b", "ok"]
    assert (await (await say("recall", principal="bob")).outcome()).result == "b|ok"


async def test_of_several_that_reject_only_one_starts_and_the_others_leave_nothing(
    fleet, book, say
):
    starts = (say(f"{n} wait", id=f"{fleet.queue}-{n}", when_busy="reject") for n in range(5))
    answers = await asyncio.gather(*starts, return_exceptions=True)
    [run] = [each for each in answers if not isinstance(each, Busy)]
    await serve(fleet)
    await (await asking(run)).answer("go")
    await run.outcome()
    assert await said(await say("z", when_busy="reject")) == [f"{run.id[-1]} wait", "ok", "z", "ok"]
    with pytest.raises(UnknownRun):
        await (await fleet.client()).run(f"{fleet.queue}-{(int(run.id[-1]) + 1) % 5}").show()


async def test_a_full_queue_refuses_until_there_is_room(fleet, say, monkeypatch):
    monkeypatch.setattr(rules, "WAITING", 2)
    await serve(fleet)
    await asking(await say("wait"))
    waiting = [await say("a"), await say("b")]
    with pytest.raises(Busy, match="has 2 runs waiting"):
        await say("c")
    await waiting[0].cancel()
    await waiting[0].outcome()
    await say("d")
    assert (await (await say("e", when_busy="undo")).outcome()).result == "ok"


@pytest.mark.parametrize("when_busy", ["keep", "undo"])
async def test_a_new_message_stops_the_open_run_and_those_that_wait(fleet, book, say, when_busy):
    await serve(fleet)
    await (await say("a")).outcome()
    busy, waiting = await asking(await say("b wait")), await say("c")
    fate = "completed, and stands" if when_busy == "keep" else "was undone"
    newest = await say("d", when_busy=when_busy)
    assert await said(newest) == ["a", "ok", "b wait", f"[b {fate}.]", "c", "d", "ok"]
    assert book.log == ["+a", "+b", *["-b"] * (when_busy == "undo"), "+d"]
    for run in (busy, waiting):
        outcome = await run.outcome()
        assert (outcome.reason.code, outcome.clean) == ("superseded", True)


async def test_a_failed_undo_is_held_once_the_next_run_begins_and_the_history_follows_it(
    fleet, book, say
):
    await serve(fleet)
    book.failing.add("-a")
    first = await asking(await say("a wait"))
    second = await say("b", when_busy="undo")
    assert (await said(second))[1] == "[a could not be reversed; its effect is unknown.]"
    await (await say("c")).outcome()
    book.failing.clear()
    with pytest.raises(UsageError, match="conversation"):
        await first.retry()
    assert (await first.retry(force=True)).clean
    assert (await (await say("recall")).outcome()).result.startswith("a wait|[a was undone.]|b")


async def test_a_forced_retry_runs_an_undo_that_was_held_before_it_had_ever_run(fleet, book, say):
    await serve(fleet)
    book.hold("+a")
    first = await say("slow", grace=0)
    await book.reached("+a")
    await (await say("b", when_busy="undo")).outcome()
    await shown(first, lambda outcome: outcome.steps[0].effect == "undo-held")
    with pytest.raises(UsageError, match="give --force"):
        await first.retry()
    assert (await first.retry(force=True)).clean and book.log == ["+b", "-a"]


async def test_a_later_undo_shows_in_the_history_of_each_run_after_it(fleet, book, say):
    await serve(fleet)
    first, *_, last = [await say(word) for word in ("a b", "c", "d")]
    await last.outcome()
    await first.undo("b")
    assert (await said(last))[:3] == ["a b", "ok", "[b was undone.]"]
    await (await say("e")).outcome()
    await first.undo()
    recalled = (await (await say("recall")).outcome()).result
    assert recalled == "a b|ok|[a was undone. b was undone.]|c|ok|d|ok|e|ok"


async def test_only_the_previous_run_need_be_kept_and_its_loss_is_never_silent(fleet, say):
    await serve(fleet)
    temporal = (await fleet.client()).temporal
    runs = [await say("a"), await say("b")]
    await runs[1].outcome()
    await expire(temporal, runs[0].id)
    run = await say("recall")
    assert (await run.outcome()).result == "a|ok|b|ok"
    await expire(temporal, run.id)
    failed = await (await say("recall")).outcome()
    assert f"no longer has its run {run.id}" in failed.error and "not whole" in failed.warnings[0]
    assert (await (await say("recall-or-mine")).outcome()).result == "mine"
    assert (await (await say("recall")).outcome()).result == "mine|recall-or-mine|mine"


async def test_an_unclean_run_stays_in_the_history_once_it_is_past_retention(fleet, book, say):
    await serve(fleet)
    book.failing.add("-a")
    first = await say("a fail")
    await (await say("b")).outcome()
    await expire((await fleet.client()).temporal, first.id)
    await first.resolve("a", "by hand")
    recalled = (await (await say("recall")).outcome()).result
    assert recalled == "a fail|[This turn failed. a was settled by a person, by hand.]|b|ok"


async def test_a_place_whose_run_never_starts_lapses_and_an_ended_queue_goes_on(
    fleet, say, monkeypatch
):
    monkeypatch.setattr(rules, "PATIENCE", 0.3)
    await serve(fleet)
    await (await say("a")).outcome()
    temporal, key = (await fleet.client()).temporal, rules.Key(delegation="talk", name=fleet.queue)
    claim = rules.Change(claim=rules.Place(run="a-client-that-died", time=0, when_busy="undo"))
    await temporal.get_workflow_handle(key.id).signal(names.CLAIM, claim.plain())
    await (await say("b")).outcome()
    await temporal.get_workflow_handle(key.id).terminate()
    options = {names.OPTIONS: {"conversation": fleet.queue}}
    raw = await temporal.start_workflow(
        "talk", "recall", id=f"{fleet.queue}-raw", task_queue=fleet.queue, memo=options
    )
    assert await raw.result() == "a|ok|b|ok"


async def test_a_rewind_undoes_the_latest_first_and_takes_the_messages_out(fleet, book, say):
    await serve(fleet)
    client = await fleet.client()
    runs = [await say(text) for text in ("a", "b mail:m", "c d", "e wait")]
    await asking(runs[-1])
    ids = [run.id for run in runs]
    undos = [f"{ids[3]}/e", f"{ids[2]}/d", f"{ids[2]}/c", f"{ids[1]}/b"]
    dry = await fleet.cli("rewind", fleet.queue, "--to", ids[1], "--dry-run", "--json")
    assert (dry.json["runs"], dry.json["undo"], dry.json["clean"]) == (ids[:0:-1], undos, None)
    assert dry.json["leave"] == [{"name": f"{ids[1]}/m", "why": "irreversible"}]
    assert book.standing == set("abmcde")
    done = await fleet.cli("rewind", fleet.queue, "--to", ids[1])
    assert done.code == 0 and f"leave     {ids[1]}/m (irreversible)" in done.out
    assert book.log[6:] == ["-e", "-d", "-c", "-b"]
    later = await asking(await say("f wait"))
    assert (await client.rewind(fleet.queue, to=ids[2])).answer == "already-rewound"
    await later.answer("go")
    assert await said(later) == ["a", "ok", "f wait", "ok"]
    await client.rewind(fleet.queue, to=ids[0])
    assert (await (await say("recall-or-mine")).outcome()).result == ""


async def test_a_rewind_that_is_refused_changes_nothing_and_one_that_fails_stops_there(
    fleet, book, say
):
    await serve(fleet)
    client = await fleet.client()
    runs = [await say(text) for text in ("z commit", "a", "b", "c")]
    await runs[-1].outcome()
    for name, to, words in (
        (fleet.queue, runs[0].id, "has committed"),
        ("another", runs[1].id, "and not in another"),
        (fleet.queue, "nobody", "no history"),
    ):
        with pytest.raises(UsageError, match=words):
            await client.rewind(name, to=to)
    book.failing.add("-b")
    done = await client.rewind(fleet.queue, to=runs[1].id)
    assert (done.clean, done.runs, done.stopped_at) == (False, [runs[3].id], runs[2].id)
    assert book.standing == set("zab")
    recalled = (await (await say("recall")).outcome()).result
    assert recalled.endswith("a|ok|b|ok|[b could not be reversed; its effect is unknown.]")


async def test_only_the_latest_run_is_resumed_without_force(fleet, book, say):
    await serve(fleet)
    first = await asking(await say("a wait"))
    second = await asking(await say("b wait", when_busy="keep"))
    await second.cancel(keep=True)
    await second.outcome()
    with pytest.raises(UsageError, match="has gone on since"):
        await first.resume()
    resumed = await asking(await second.resume())
    await resumed.answer("go")
    assert await said(resumed) == ["a wait", "[a completed, and stands.]", "b wait", "ok"]
    assert book.log == ["+a", "+b"]


async def test_a_terminated_run_is_undone_before_the_next_begins(fleet, book, say):
    await serve(fleet)
    first = await asking(await say("a then b wait"))
    second = await say("c")
    await (await fleet.handle(first)).terminate()
    note = "[This turn failed. a was undone. b was undone.]"
    assert await said(second) == ["a then b wait", note, "c", "ok"]
    assert book.log == ["+a", "+b", "-b", "-a", "+c"]
    assert (await (await say("d then recall")).outcome()).result == f"a then b wait|{note}|c|ok"


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"conversation": None, "when_busy": "keep"}, "needs a conversation"),
        ({"when_busy": "interrupt"}, "'queue', 'reject', 'keep' or 'undo'"),
        ({"supersede": "x"}, "not both"),
        ({"conversation": ""}, "at least 1 character"),
    ],
)
async def test_bad_options_start_nothing(say, options, words):
    with pytest.raises(UsageError, match=words):
        await say("a", **options)


@pytest.mark.rare
async def test_the_order_holds_across_a_workers_death(fleet, bank):
    worker = await fleet.spawn("tests.conversations.letters")
    start = ("start", "post", "--conversation", fleet.queue, "--input")
    first = (await fleet.cli(*start, '"0"')).out.strip()
    client = await fleet.client()
    await shown(client.run(first), lambda outcome: outcome.questions)
    runs = [await client.start("post", str(n), conversation=fleet.queue) for n in range(1, 4)]
    await client.run(first).answer("go")
    await eventually(lambda: len(bank.letters) > 1)
    worker.kill()
    runs += [await client.start("post", str(n), conversation=fleet.queue) for n in range(4, 7)]
    refused = await fleet.cli(*start, '"7"', "--when-busy", "reject")
    assert refused.code == 2 and "is busy with" in refused.err
    await fleet.spawn("tests.conversations.letters")
    await runs[-1].outcome()
    assert [each["text"] for each in bank.letters.values()] == [f"{n} {2 * n}" for n in range(7)]
