"""A call runs only as a person allowed it, in a delegation's own code and inside a step."""

import asyncio
from datetime import date
from decimal import Decimal
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, field_validator
from temporalio import activity
from temporalio.client import WorkflowUpdateFailedError

from countermand import Declined, Effect, Saga, Undo, UsageError, delegation, effect
from countermand.model import names
from countermand.model.entry import Askable
from countermand.model.questions import APPROVAL, read
from countermand.ops.replay import ReplayCheck
from countermand.step.approvals import Request
from countermand.step.parameters import Parameters
from tests.support import steps
from tests.support.fleet import shown

ROUTES = pytest.mark.parametrize(
    "route", ["workflow", "step", pytest.param("thread", marks=pytest.mark.heavy)]
)
limit = {"amount": 50}


@pytest.fixture(autouse=True)
def usual_limit():
    limit["amount"] = 50


class Address(BaseModel):
    city: str

    @field_validator("city")
    @classmethod
    def is_served(cls, city):
        if city == "Atlantis":
            raise ValueError("we do not ship there")
        return city


@activity.defn
async def take_back(undo: Undo[dict, str]) -> None:
    steps.current.log.append("-{order} {amount}".format(**undo.input))


def is_large(amount):
    return amount > limit["amount"]


@effect(undo=take_back, approve=is_large, on_decline="continue")
async def refund(order: str, amount: Annotated[int, Field(gt=0)], to: Address | None = None) -> str:
    steps.current.log.append(f"+{order} {amount}" + (f" {to.city}" if to else ""))
    return f"refunded {amount}"


@effect(undo=take_back, approve=is_large, on_decline="continue")
def refund_sync(order: str, amount: Annotated[int, Field(gt=0)], to: Address | None = None) -> str:
    steps.current.log.append(f"+{order} {amount}" + (f" {to.city}" if to else ""))
    return f"refunded {amount}"


@effect(undo=take_back, approve=True)
async def wire(order: str, amount: int) -> str:
    steps.current.log.append(f"+{order} {amount}")
    return "wired"


def told(result):
    return f"declined: {result.note}" if isinstance(result, Declined) else result


@activity.defn
async def refund_all(amounts: list[int]) -> list[str]:
    return [told(await (refund if each else wire)("A", each)) for each in amounts]


@activity.defn
async def refund_in_threads(amounts: list[int]) -> list[str]:
    return [told(await asyncio.to_thread(refund_sync, "A", each)) for each in amounts]


@delegation
async def refunds(saga: Saga, plan: tuple[str, list[int]]) -> list[str]:
    route, amounts = plan
    if route == "workflow":
        results = [told(await (refund if each else wire)("A", each)) for each in amounts]
    else:
        step = refund_all if route == "step" else refund_in_threads
        results = await saga.step(step, amounts, read_only=True, on_cancel="interrupt")
    await saga.ask(f"Done: {results}")
    return results


async def asked(run, containing):
    def found(outcome):
        return [each for each in outcome.questions if containing in each.text]

    outcome = await shown(run, lambda outcome: found(outcome) or outcome.settled)
    assert found(outcome), outcome
    return found(outcome)[0]


async def cancelled(run, **options):
    await run.cancel(**options)
    return await run.outcome()


@ROUTES
async def test_only_a_large_call_is_asked_about_and_it_runs_as_edited(fleet, book, route):
    run = await fleet.start(refunds, (route, [10, 80]))
    question = await asked(run, "80")
    assert (question.arguments["amount"], book.log) == (80, ["+A 10"])
    assert question.tool.startswith("refund") and "amount" in question.answer_schema["properties"]
    for misfit in ({"amount": "lots"}, {"amount": -1}, {"amout": 5}, {"to": {}}, {}, "{", [1]):
        with pytest.raises(UsageError):
            await run.answer(misfit)
    await run.answer('{"amount": 60, "to": {"city": "Oslo"}}')
    await asked(run, "Done: ['refunded 10', 'refunded 60']")
    assert (await cancelled(run)).clean
    assert book.log == ["+A 10", "+A 60 Oslo", "-A 60", "-A 10"]


@ROUTES
async def test_after_a_no_the_call_has_not_run_and_the_run_goes_on(fleet, book, route):
    run = await fleet.start(refunds, (route, [80, 10]))
    await asked(run, "80")
    await run.answer({"answer": "no", "note": "too much"})
    await asked(run, "Done")
    await run.answer("yes")
    outcome = await run.outcome()
    assert outcome.result == ["declined: too much", "refunded 10"] and outcome.clean
    assert book.log == ["+A 10"]


@pytest.mark.heavy
@pytest.mark.parametrize("route", ["workflow", "step"])
async def test_by_default_a_no_cancels_the_run_and_its_note_is_in_the_reason(fleet, book, route):
    run = await fleet.start(refunds, (route, [10, 0]))
    await asked(run, "wire")
    await run.answer({"answer": "no", "note": "not today"})
    outcome = await run.outcome()
    assert outcome.reason.code == "declined" and "not today" in outcome.reason.note
    assert outcome.clean and book.log == ["+A 10", "-A 10"]


@pytest.mark.heavy
@pytest.mark.parametrize("route", ["workflow", "step"])
async def test_an_edit_that_only_a_validator_refuses_never_runs(fleet, book, route):
    run = await fleet.start(refunds, (route, [80]))
    await asked(run, "80")
    if route == "step":
        await run.answer({"to": {"city": "Atlantis"}})
        await asked(run, "we do not ship there")
    else:
        with pytest.raises(UsageError, match="we do not ship there"):
            await run.answer({"to": {"city": "Atlantis"}})
        with pytest.raises(WorkflowUpdateFailedError):  # With no client of ours to check it first.
            await (await fleet.handle(run)).execute_update(names.ANSWER, {"value": {"amount": 0}})
    await run.answer("yes")
    await asked(run, "Done")
    assert book.log == ["+A 80"]


@pytest.mark.heavy
@pytest.mark.parametrize("route", ["workflow", pytest.param("step", marks=pytest.mark.rare)])
async def test_a_resume_reuses_an_edit_and_asks_again_after_a_no(fleet, book, route):
    run = await fleet.start(refunds, (route, [80, 90, 70]))
    await asked(run, "80")
    await run.answer({"arguments": {"amount": 60}})
    await asked(run, "90")
    await run.answer("no")
    await asked(run, "70")
    await cancelled(run, keep=True)
    new = await run.resume()
    assert (await asked(new, "Run")).arguments["amount"] == 90
    await new.answer("no")
    await asked(new, "70")
    await new.answer("yes")
    await asked(new, "Done: ['refunded 60', 'declined: None', 'refunded 70']")
    assert (await cancelled(new)).clean and book.log == ["+A 60", "+A 70", "-A 70", "-A 60"]


@pytest.mark.heavy
async def test_a_replay_holds_to_what_was_asked_though_the_condition_has_changed(fleet, book):
    run = await fleet.start(refunds, ("workflow", [10, 80, 20]))
    await asked(run, "80")
    await run.answer("no")
    await asked(run, "Done")
    await cancelled(run)
    history, config = await (await fleet.handle(run)).fetch_history(), (await fleet.client()).config
    for limit["amount"] in (0, 1000):
        assert (await ReplayCheck([refunds], config, "default").check(history)).problem is None


@pytest.mark.heavy
@pytest.mark.rare
async def test_the_command_line_takes_an_edit_as_json(fleet, book):
    run = await fleet.start(refunds, ("workflow", [80]))
    await asked(run, "80")
    refused = await fleet.cli("answer", run.id, '{"amount": "lots"}')
    assert refused.code == 2 and "amount" in refused.err
    assert (await fleet.cli("answer", run.id, '{"amount": 5}')).code == 0
    await asked(run, "Done")
    assert book.log == ["+A 5"]


@delegation
async def interview(saga: Saga) -> list[str]:
    kinds = (int, date, Address, str)
    found = [await saga.ask(f"Give a {kind.__name__}", type=kind) for kind in kinds]
    return [*map(repr, [*found, await saga.approve("Go on?", on_decline="continue")])]


async def test_a_typed_question_refuses_a_misfit_and_converts_text(fleet):
    run = await fleet.start(interview)
    for kind, misfit, fit in [
        ("int", "three", "3"),
        ("date", "soon", date(2030, 1, 31)),
        ("Address", {"city": "Atlantis"}, '{"city": "Oslo"}'),
        ("str", 3, "3"),
    ]:
        assert (await asked(run, kind)).answer_schema
        with pytest.raises(UsageError, match="does not fit"):
            await run.answer(misfit)
        await run.answer(fit)
    await asked(run, "Go on?")
    with pytest.raises(UsageError, match="no arguments"):
        await run.answer({"amount": 1})
    await run.answer("no")
    expected = [3, date(2030, 1, 31), Address(city="Oslo"), "3", False]
    assert (await run.outcome()).result == [*map(repr, expected)]


# With no run.


def pay(order: str, amount: Decimal, express: bool = False) -> None: ...


async def later():
    return False


@pytest.mark.parametrize(
    ("condition", "expected"),
    [
        (lambda amount, **_: amount > 50, [False, True]),
        (lambda order, amount: amount > 50, [False, True]),
        (lambda amount, /: amount > 50, [False, True]),
        (lambda amount, most=50: amount > most, [False, True]),
        (lambda args: args["amount"] > 50, [False, True]),
        (lambda **given: given["amount"] > 50, [False, True]),
        (lambda express: express, [False, False]),
        (lambda args: args["amont"] > 50, [True, True]),
        (lambda amount: later(), [True, True]),
    ],
)
def test_a_condition_takes_names_or_a_dict_and_one_that_fails_asks(condition, expected):
    calls = [{"order": "A", "amount": amount} for amount in ("9.50", "50.01")]
    requests = [Request("pay", Effect(approve=condition), each, Parameters(pay)) for each in calls]
    assert [each.is_needed() for each in requests] == expected


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"approve": later}, "must not be async"),
        ({"approve": "always"}, "True, False or a function"),
        ({"approve": lambda order, total: True}, "takes 'total'"),
        ({"approve": True, "on_decline": "skip"}, "'cancel' or 'continue'"),
    ],
)
def test_a_bad_declaration_names_its_function(options, said):
    with pytest.raises(UsageError, match=f"the effect of pay: .*{said}"):
        effect(irreversible=True, **options)(pay)


@pytest.mark.parametrize(
    ("given", "word", "changes"),
    [
        ({"answer": "no"}, "no", {}),
        ({"answer": False, "size": 2}, "no", {}),
        ({"answer": "42"}, "yes", {"answer": "42"}),
        ({"arguments": {"a": 1}}, "yes", {"arguments": {"a": 1}}),
        ({"answer": "yes", "arguments": {"answer": "no"}}, "yes", {"answer": "no"}),
        ({"answer": "41", "size": 2}, "yes", {"size": 2}),
    ],
)
def test_arguments_called_answer_or_arguments_never_make_a_yes_of_a_no(given, word, changes):
    schema = {"properties": {"answer": {}, "arguments": {}, "size": {}}}
    about = {"arguments": {"answer": "41"}, "answer_schema": schema, "choices": APPROVAL}
    taken = read(Askable(key="k", kind="question", **about), given)
    assert (taken.value, taken.changes) == (word, changes)
