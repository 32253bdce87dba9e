"""A resumed run reuses what stands, undoes what it does not ask for again, and repeats nothing."""

import asyncio
import contextlib
from dataclasses import dataclass

import pytest
from temporalio import activity

from countermand import Budget, ChildFailed, Saga, Undo, UsageError, delegation, effect
from countermand.addons.resume import worker
from countermand.client.repairs import decisions
from countermand.model.outcome import walk
from countermand.testing import Behaviour
from tests.after_stop import script
from tests.after_stop.script import asking, effects, started, stopped, thrifty
from tests.support import steps
from tests.support.fleet import eventually, reset, shown

pytestmark = pytest.mark.heavy

ALL = ("a", "read:b", "plain:c", "mail:d", "raw:e", "tool:f", "task:g", "calls:h,!i", "child:j k")
SERVED = ("tests.after_stop.script", "tests.support.steps")


def reused(outcome):
    return {path for path, item in walk(outcome) if item.reused}


async def finished(run):
    await (await asking(run)).answer("on")
    outcome = await run.outcome()
    assert (outcome.state, outcome.clean) == ("completed", True), outcome.error
    return outcome


async def test_it_runs_nothing_twice_and_gives_what_an_undisturbed_run_gives(fleet, book, agent):
    old = await stopped(fleet, *ALL, "wait", "z")
    done, tasks = list(book.log), len(agent.tasks)
    assert "child/k" in (await old.forecast_resume()).reuse
    new = await old.resume(by="bob")
    outcome = await finished(new)
    assert book.log == [*done, "+z"] and len(agent.tasks) == tasks
    assert reused(outcome) == {path for path, _ in walk(outcome)} - {"z"}
    before = await old.show()
    assert (outcome.resumed_from, before.resumed_by) == (old.id, new.id)
    assert str(before.decisions[-1]) == "the run resumed by bob"
    undisturbed = await finished(await started(fleet, *ALL, "wait", "z"))
    assert (outcome.result, effects(outcome)) == (undisturbed.result, effects(undisturbed))
    assert [(a.source, a.text) for a in outcome.artifacts] == [
        (a.source, a.text) for a in undisturbed.artifacts
    ]


@pytest.mark.parametrize("how", ["cancel", "undo"])
async def test_the_undos_of_reused_work_are_the_new_runs_alone(fleet, book, how):
    old = await stopped(fleet, *ALL, "wait")
    new = await asking(await old.resume())
    with pytest.raises(UsageError, match=f"{new.id} has resumed it"):
        await old.undo()
    if how == "cancel":
        await new.cancel()
    else:
        await finished(new)
        await new.undo()
    assert (await new.outcome()).clean
    assert [line[1] for line in book.log if line[0] == "-"] == list("kjhgfa")
    assert all(book.undos[name].step_key == book.keys[f"+{name}"][0] for name in "kjhfa")
    assert [book.undos[name].result for name in "ah"] == ["A", ("H", 1)]
    assert book.undos["g"].result.text.startswith("chunk 1")


async def test_what_is_not_claimed_is_undone_before_new_work_runs(fleet, book):
    old = await stopped(fleet, "a", "b", "read:r", "c", "wait")
    outcome = await finished(await old.resume(["a", "b=x", "read:r", "c", "wait"]))
    assert book.log[4:] == ["-c", "-b", "+x", "+c"] and len(set(book.keys["+c"])) == 2
    assert reused(outcome) == {"a", "r"} and effects(outcome)["before-resume/b"] == "undone"


@pytest.mark.parametrize("rest", [[], ["commit"]])
async def test_what_the_code_never_asks_for_is_undone_before_it_ends(fleet, book, rest):
    old = await stopped(fleet, "a", "b", "wait")
    assert (await (await old.resume(["a", *rest])).outcome()).clean and book.standing == {"a"}


async def test_no_result_is_reused_whose_effect_was_undone(fleet, book):
    old = await stopped(fleet, "a", "calls:b,c", "child:d e", "f", "wait")
    await old.undo("call-2", "child/e")
    before = len(book.log)
    outcome = await finished(await old.resume())
    assert book.log[before:] == ["-f", "-d", "+c", "+d", "+e", "+f"]
    assert reused(outcome) == {"a", "call"}


@delegation
async def gives_up(saga: Saga, word: str) -> None:
    with contextlib.suppress(ChildFailed):
        await saga.branch(script.each, [word, "fail"])
    await script.perform(saga, "b")


@delegation
async def above_it(saga: Saga, word: str) -> None:
    await saga.delegate(gives_up, word)
    await saga.ask("Go on?")


@pytest.mark.parametrize("word", ["child:a", "calls:a"])
@pytest.mark.parametrize("keep", [False, True])
async def test_nor_is_one_that_a_child_had_undone_for_itself(fleet, book, word, keep):
    await fleet.serve(*SERVED, gives_up, above_it)
    old = await asking(await fleet.start(above_it, word))
    await old.cancel(keep=keep)
    await old.outcome()
    await asking(await old.resume())
    assert book.log == ["+a", "-a", "+b", *["-b", "+a", "-a", "+b"] * (not keep)]


async def test_a_child_and_a_step_that_were_cut_short_go_on_from_their_own_work(fleet, book):
    book.hold("+d")
    old = await started(fleet, "child:a read:b calls:c,!m,d,e")
    await book.reached("+d")
    book.failing.add("+d")
    await old.cancel(keep=True)
    await shown(old, lambda outcome: outcome.state == "canceling")
    book.release()
    assert (await old.outcome()).clean and book.standing == set("abcm")
    book.failing.clear()
    before, new = len(book.log), await old.resume()
    outcome = await new.outcome()
    assert book.log[before:] == ["+d", "+e"] and outcome.result[0][2].startswith("[('C', 1), 'M'")
    assert reused(outcome) == {"child/a", "child/b", "child/call", "child/post"}
    await new.undo()
    assert book.log[before + 2 :] == ["-e", "-d", "-c", "-a"]


async def test_each_branch_claims_its_own_before_any_runs(fleet, book):
    old = await stopped(fleet, "both:a|b c d", "wait")
    await finished(await old.resume(["both:a=x|b c d", "wait"]))
    assert book.log[4:] == ["-a", "+x"]


@pytest.mark.parametrize("moved", ["mail:other=m", "child:mail:m"])
async def test_something_irreversible_is_not_repeated_wherever_it_has_moved(fleet, book, moved):
    old = await stopped(fleet, "a", "mail:m", "calls:!p", "wait", keep=False)
    await finished(await old.resume(["b", moved, "calls:c,!p", "mail:new", "wait"]))
    assert book.log[4:] == ["+b", "+c", "+new"]


@pytest.mark.parametrize("moved", ["mail:m", "own:mail:m"])
async def test_nor_is_one_that_a_child_was_handed_and_did_not_make(fleet, book, moved):
    old = await stopped(fleet, "child:mail:m wait")
    await finished(await old.resume(["child:a", moved, "wait"]))
    assert book.log == ["+m", "+a"]


async def test_but_one_that_the_code_makes_twice_is_made_the_second_time(fleet, book):
    old = await stopped(fleet, "child:mail:m", "wait")
    await finished(await old.resume(["child:mail:m", "wait", "own:mail:m"]))
    assert book.log == ["+m", "+m"]


@dataclass
class Payment:
    to: set[int]


@activity.defn
async def pay(payment: Payment) -> None:
    await steps.current.write("+step")


@effect(irreversible=True)
async def pay_now(payment: Payment) -> None:
    await steps.current.write("+call")


@delegation
async def paying(saga: Saga, to: list[int]) -> None:
    await saga.step(pay, Payment(set(to)), irreversible=True)
    await pay_now(Payment(set(to)))
    await saga.ask("Go on?")


async def test_a_set_is_the_same_argument_in_any_order(fleet, book):
    assert list({0, 8}) != list({8, 0})
    await fleet.serve(paying, pay)
    old = await asking(await fleet.start(paying, [0, 8]))
    await old.cancel()
    await old.outcome()
    await finished(await old.resume([8, 0]))
    assert book.log == ["+step", "+call"]


async def test_reused_work_is_undone_in_the_order_in_which_it_happened(fleet, book):
    old = await stopped(fleet, "a", "b", "wait")
    await finished(new := await old.resume(["b", "a", "c", "wait"]))
    await new.undo()
    assert book.log[3:] == ["-c", "-b", "-a"]


async def test_a_yes_that_one_resume_passed_over_is_not_kept_for_the_next(fleet, book):
    old = await started(fleet, "yes?", "wait")
    await (await asking(old)).answer("yes")
    await shown(old, lambda outcome: [each.name for each in outcome.questions] == ["question"])
    for words in (["wait"], ["yes?", "mail:m"]):
        await old.cancel()
        await old.outcome()
        old = await asking(await old.resume(words))
    assert book.log == []


async def test_nor_is_one_whose_end_a_person_had_to_find_out(fleet, book):
    book.failing.add("+m")
    old = await started(fleet, "mail:m")
    assert not (await old.outcome()).clean
    with pytest.raises(UsageError, match="until it is clean"):
        await old.resume()
    await old.resolve("m", "it did go out")
    outcome = await (await old.resume()).outcome()
    assert book.begun == ["+m"] and "it is irreversible" in outcome.error


async def test_a_yes_is_reused_and_a_no_is_asked_again(fleet, book):
    old = await started(fleet, "yes?", "a", "yes?", "b")
    await (await asking(old)).answer("yes")
    await shown(old, lambda outcome: outcome.steps and outcome.questions)
    await old.answer("no")
    await old.outcome()
    new = await asking(await old.resume())
    assert [each.name for each in (await new.show()).questions] == ["approval-2"]
    assert book.log == ["+a", "-a", "+a"]


async def test_a_task_that_was_cut_short_is_sent_again_in_its_old_context(fleet, book, agent):
    agent.behaviour = Behaviour(then="wait")
    old = await started(fleet, "task:long")
    await shown(old, lambda outcome: outcome.artifacts)
    await old.cancel()
    await old.outcome()
    agent.behaviour = Behaviour()
    outcome = await (await old.resume()).outcome()
    first, second = agent.tasks
    assert first.context_id == second.context_id and first.id != second.id
    assert [child.name for child in outcome.children] == ["long"]


@pytest.mark.parametrize("words", [["child:a=x task:long"], ["z"]])
async def test_a_task_that_a_child_has_undone_is_still_undone_once_inherited(
    fleet, book, agent, words
):
    agent.behaviour = Behaviour(then="wait")
    old = await started(fleet, "child:a task:long")
    await shown(old, lambda outcome: outcome.artifacts)
    await old.cancel(keep=True)
    assert (await old.outcome()).clean
    agent.behaviour = Behaviour()
    outcome = await (await old.resume(words)).outcome()
    assert (outcome.state, outcome.clean) == ("completed", True), outcome.error
    assert book.log[:3] == ["+a", "-long", "-a"] and len(book.log) == 4


async def test_spend_carries_over_so_the_budget_must_be_larger(fleet, book):
    words = ("a", "spend", "b", "spend", "c")
    old = await started(
        fleet, *words, delegation=thrifty, budget=Budget(usd="1.5", tokens=9), labels={"k": "v"}
    )
    assert (await old.outcome()).reason.code == "budget-exceeded"
    with pytest.raises(UsageError, match="has spent 2 usd, which carries over"):
        await old.resume()
    outcome = await (await old.resume([*words, "spend"], budget=5)).outcome()
    assert book.log == ["+a", "+b", "+c"] and (outcome.spend.usd, outcome.labels) == (3, {"k": "v"})
    assert outcome.spend.budget == Budget(usd=5, tokens=9)


async def test_it_can_be_stopped_and_resumed_again_through_new_histories(fleet, book):
    run = await stopped(fleet, "a", "read:r", "again", "plain:p", "wait", "b", "yes?", "c")
    # The first of these stops before it has claimed all.
    for words in (["a", "yes?"], ["a", "read:r", "again", "plain:p", "wait"]):
        run = await asking(await run.resume(words))
        await run.cancel(keep=True)
        assert (await run.outcome()).clean
    outcome = await finished(await run.resume())
    assert book.log == ["+a", "+r", "+p"] and reused(outcome) == {"a", "r", "p"}


async def test_a_run_is_resumed_once_whoever_races_for_it(fleet, book):
    old = await stopped(fleet, "a", "b", "wait")
    results = await asyncio.gather(
        old.resume(id=f"{old.id}-x"), old.undo("b"), old.resume(), return_exceptions=True
    )
    assert results[0].id == results[2].id == (await old.resume()).id
    await finished(results[0])
    is_refused = isinstance(results[1], UsageError)
    assert book.log == ["+a", "+b"] + ["-b", "+b"] * (not is_refused)


@pytest.mark.parametrize("end", ["cancel", "terminate"])
async def test_what_it_inherits_has_an_owner_before_it_has_run_any_code(
    fleet, book, monkeypatch, end
):
    old, may_read, inherit = (
        await stopped(fleet, "a", "child:b wait"),
        asyncio.Event(),
        worker._inherit,
    )

    async def late(*arguments):
        await may_read.wait()
        return await inherit(*arguments)

    monkeypatch.setattr(worker, "_inherit", late)
    new = await old.resume()
    await getattr(await fleet.handle(new), end)()
    may_read.set()
    if end == "terminate":
        await new.wind_down()
    await shown(new, lambda outcome: outcome.clean)
    assert book.log == ["+a", "+b", "-b", "-a"]


async def test_a_block_stops_the_new_run_and_leaves_what_was_kept(fleet, book):
    old = await stopped(fleet, "a", "wait", labels={"shop": fleet.queue})
    await (await fleet.client()).cancel_all("abuse", labels={"shop": fleet.queue}, block=True)
    outcome = await (await old.resume()).outcome()
    assert (outcome.reason.code, outcome.clean, book.log) == ("abuse", True, ["+a"])


async def test_it_does_not_go_on_past_an_undo_that_failed(fleet, book):
    old = await stopped(fleet, "a", "wait")
    book.failing.add("-a")
    outcome = await (await old.resume(["a=x"])).outcome()
    assert (outcome.state, outcome.clean, book.log) == ("failed", False, ["+a"])


async def test_a_resumed_run_is_replayed_as_it_ran(fleet, book):
    async with fleet.serving(*SERVED):
        old = await stopped(fleet, *ALL, "x", "wait")
        new = await asking(await old.resume([*ALL, "x=y", "wait"]))
    await fleet.serve(*SERVED)
    await new.cancel()
    assert (await new.outcome()).clean and book.standing == set("bcdei")


async def test_reused_work_keeps_the_undo_that_it_was_done_with(fleet, book, monkeypatch):
    @activity.defn
    async def elsewhere(undo: Undo) -> None:
        await book.write("-elsewhere")

    await fleet.serve(*SERVED, elsewhere)
    old = await asking(await started(fleet, "a", "tool:b", "wait"))
    await old.cancel(keep=True)
    await old.outcome()
    monkeypatch.setattr(script, "revert", elsewhere)
    new = await asking(await old.resume())
    await new.cancel()
    outcome = await new.outcome()
    assert outcome.clean and reused(outcome) == {"a", "b"}
    assert book.log == ["+a", "+b", "-b", "-a"]


async def test_nor_does_an_undo_in_new_code_reverse_what_was_irreversible(fleet, book, monkeypatch):
    old = await stopped(fleet, "mail:a", "wait")
    perform = script.perform
    monkeypatch.setattr(script, "perform", lambda saga, word: perform(saga, word.split(":")[-1]))
    new = await asking(await old.resume())
    await new.cancel()
    assert effects(await new.outcome())["a"] == "irreversible" and book.log == ["+a"]


async def test_it_rescues_a_stranded_run(fleet, book, monkeypatch):
    async with fleet.serving(*SERVED):
        old = await asking(await started(fleet, "a", "b", "wait"))
    each = script.each
    monkeypatch.setattr(script, "each", lambda saga, words: each(saga, ["yes?", *words]))
    await fleet.serve(*SERVED)
    await (await fleet.handle(old)).signal("anything")
    await shown(old, lambda outcome: outcome.stranded)
    new = await old.resume()
    await (await asking(new)).answer("yes")
    await shown(new, lambda outcome: reused(outcome) == {"a", "b"})
    await finished(new)
    assert book.log == ["+a", "+b"]


async def test_a_stranded_run_is_not_resumed_while_a_step_of_it_may_be_at_work(
    fleet, book, monkeypatch
):
    monkeypatch.setattr(decisions, "_PATIENCE", 0.5)
    book.hold("+b")
    await fleet.serve(*SERVED, max_cached_workflows=0)
    old = await started(fleet, "a", "b", "wait")
    await book.reached("+b")
    each = script.each
    monkeypatch.setattr(script, "each", lambda saga, words: each(saga, ["yes?", *words]))
    await (await fleet.handle(old)).signal("anything")
    await shown(old, lambda outcome: outcome.stranded)
    with pytest.raises(UsageError, match="until it is clean; see to b"):
        await old.resume()
    assert book.log == ["+a"] and (await old.show()).resumed_by is None
    book.release()
    await shown(old, lambda outcome: outcome.clean)
    assert book.standing == {"a"} and (await old.resume()).id != old.id


@pytest.mark.parametrize("which", ["old", "new"])
async def test_a_reset_gives_nothing_a_second_owner(fleet, book, which):
    old = await stopped(fleet, "a", "mail:m", "wait")
    new = await asking(await old.resume())
    run, temporal = old if which == "old" else new, (await fleet.client()).temporal
    await reset(temporal, run.id, lambda e: e.HasField("activity_task_scheduled_event_attributes"))
    await eventually(lambda: run.outcome())
    assert book.log.count("+m") == 1 and (which == "new") == ("-a" in book.log)


async def test_what_it_refuses_it_leaves_as_it_is(fleet, book):
    done, open = await started(fleet, "a"), await asking(await started(fleet, "b", "wait"))
    failed, old = await started(fleet, "c", "commit", "fail"), await stopped(fleet, "child:d wait")
    await asyncio.gather(done.outcome(), failed.outcome())
    for resuming, why in [
        (done.resume(), "it has completed"),
        (open.resume(), "while it is open"),
        (failed.resume(), "it has committed"),
        (old.resume(id=done.id), "is in use"),
        (old.resume(7), "invalid input"),
        (old.resume(budget="lots"), "cannot resume"),
        ((await fleet.client()).run(f"{old.id}/child").resume(), "is a child delegation"),
    ]:
        with pytest.raises(UsageError, match=why):
            await resuming
    assert (await old.show()).resumed_by is None and "d" in book.standing
