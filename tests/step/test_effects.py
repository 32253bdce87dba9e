"""A call of an `@effect` function is in the ledger before it acts, by whatever route it is made."""

import asyncio
import contextlib
import contextvars
import inspect
import multiprocessing
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from datetime import timedelta
from functools import partial
from pathlib import Path
from unittest import mock

import pytest
from pydantic import BaseModel, SecretStr
from temporalio import activity, workflow
from temporalio.client import WorkflowHandle, WorkflowQueryFailedError
from temporalio.common import RetryPolicy
from temporalio.service import RPCError, RPCStatusCode

from countermand import NoEffect, Saga, Undo, UsageError, current_step, delegation, effect, step_key
from countermand.worker.steps.effect_calls import EffectCalls
from tests.support import steps
from tests.support.fleet import effects, eventually, reset, shown

AT_ONCE = RetryPolicy(timedelta(milliseconds=1), maximum_attempts=2)
may_end = threading.Event()
agents = {}
"""What the step `agent` runs. A test puts its own here."""


@pytest.fixture(autouse=True)
async def threads_end(fleet):
    may_end.clear()
    yield
    may_end.set()


class Stay(BaseModel):
    city: str
    nights: int


@activity.defn
async def unbook_hotel(undo: Undo[Stay, str]) -> None:
    steps.current.undos[undo.input.city] = undo
    await steps.current.write(f"-{undo.input.city}")


@effect(undo=unbook_hotel)
async def hotel(city: str, nights: int = 1) -> str:
    """Book a hotel."""
    if city == "full":
        raise NoEffect("there is no room")
    await steps.current.write(f"+{city}")
    if city.startswith("bad"):
        raise ValueError("the reply was lost")
    return f"room in {city}"


@effect(undo=unbook_hotel)
def inn(city: str, nights: int = 1) -> str:
    steps.current.begun.append(f"+{city}")
    steps.current.keys[f"+{city}"].append(step_key())
    if city == "slow":
        may_end.wait(60)
    steps.current.log.append(f"+{city}")
    if city.startswith("bad"):
        raise ValueError("the reply was lost")
    return f"room in {city}"


@effect(irreversible=True)
async def mail(to: str) -> None:
    steps.current.log.append(f"mail {to}")
    if to == "bad":
        raise ValueError("the reply was lost")


@effect(read_only=True)
async def search(city: str) -> str:
    return city


@effect(undo=unbook_hotel, approve=True)
async def suite(city: str, nights: int = 1) -> str:
    await steps.current.write(f"+{city}")
    return city


@effect(undo=unbook_hotel, on_cancel="interrupt", timeout=30)
async def tent(city: str, nights: int = 1) -> str:
    await steps.current.write(f"+{city}")
    return city


@activity.defn
async def agent(name: str) -> None:
    await agents[name]()


@activity.defn
def sync_agent(name: str) -> None:
    agents[name]()


@delegation
async def plan(saga: Saga, options: dict) -> None:
    name = options.pop("agent")
    step = agent if inspect.iscoroutinefunction(agents[name]) else sync_agent
    await saga.step(step, name, name="agent", retry_policy=AT_ONCE, **options)
    await saga.ask("Go on?")


async def start(fleet, code, grace=None, **options):
    agents[fleet.queue] = code
    return await fleet.start(plan, {"agent": fleet.queue, **options}, grace=grace)


async def asking(run):
    outcome = await shown(run, lambda outcome: outcome.questions or outcome.settled)
    assert not outcome.settled, outcome.error
    return outcome


async def cancelled(run):
    await run.cancel()
    return await run.outcome()


async def rooms(city):
    await steps.current.write(f"+{city}")
    yield city


@effect(undo=unbook_hotel)
async def gives_generator(city: str, nights: int = 1):
    return rooms(city)


@effect(undo=unbook_hotel)
def gives_manager(city: str, nights: int = 1):
    return contextlib.asynccontextmanager(rooms)(city)


@effect(undo=unbook_hotel)
async def gives_coroutine(city: str, nights: int = 1):
    return steps.current.write(f"+{city}")


@pytest.mark.parametrize("how", ["generator", "manager", "coroutine"])
async def test_a_call_whose_work_would_come_after_its_end_is_refused(fleet, book, how):
    async def code():
        if how == "generator":
            await anext(await gives_generator("rome"))
        elif how == "coroutine":
            await (await gives_coroutine("rome"))
        else:
            async with gives_manager("rome"):
                pass

    outcome = await shown(await start(fleet, code), lambda now: now.settled or now.questions)
    assert "+rome" not in book.log and "whose work would come after" in outcome.error


def test_a_generator_behind_a_decorator_is_refused_as_it_is_defined():
    with pytest.raises(UsageError, match="a generator has no one result"):
        effect(irreversible=True)(contextlib.asynccontextmanager(rooms))


async def in_a_task(city):
    return await asyncio.create_task(hotel(city))


async def in_a_thread(city):
    return await asyncio.to_thread(inn, city)


async def on_another_loop(city):
    return await asyncio.to_thread(asyncio.run, hotel(city))


async def straight_from_async_code(city):
    return inn(city)


async def straight_from_a_task(city):
    return await asyncio.create_task(straight_from_async_code(city))


ROUTES = [
    *(hotel, in_a_task, in_a_thread, on_another_loop),
    *(straight_from_async_code, straight_from_a_task),
]


@pytest.mark.parametrize("route", ROUTES)
async def test_each_call_is_undone_and_one_that_raises_before_its_caller_hears(fleet, book, route):
    async def code():
        await route("Lisbon")
        with pytest.raises(ValueError, match="reply was lost"):
            await route("bad")
        book.log.append("heard")

    await asking(run := await start(fleet, code))
    outcome = await cancelled(run)
    assert book.log == ["+Lisbon", "+bad", "-bad", "heard", "-Lisbon"]
    assert outcome.clean and list(effects(outcome).values()) == ["kept", "undone", "undone"]
    assert list(effects(outcome))[1:] in (["hotel", "hotel-2"], ["inn", "inn-2"])
    undo = book.undos["Lisbon"]
    assert (undo.input, undo.result) == (Stay(city="Lisbon", nights=1), "room in Lisbon")
    assert [undo.step_key] == book.keys["+Lisbon"] != book.keys["+bad"]


async def test_a_call_begins_and_ends_though_its_caller_blocks_the_workers_loop(fleet, book):
    async def code():
        with ThreadPoolExecutor() as pool:
            pool.submit(contextvars.copy_context().run, inn, "Lisbon").result()

    await asking(run := await start(fleet, code))
    assert (await cancelled(run)).clean and book.log == ["+Lisbon", "-Lisbon"]


async def test_a_call_that_has_lost_its_context_does_not_act(fleet, book):
    async def code():
        await asyncio.get_running_loop().run_in_executor(None, inn, "Lisbon")

    outcome = await (await start(fleet, code)).outcome()
    assert "inn was not run" in outcome.error and book.begun == []


async def test_outside_any_run_each_call_has_a_key_of_its_own():
    @effect(irreversible=True)
    def blocking() -> tuple[str, str]:
        return step_key(), current_step().key

    @effect(irreversible=True)
    async def waiting() -> str:
        return step_key()

    first, second = blocking(), blocking()
    assert first[0] == first[1] and len({first[0], second[0], await waiting()}) == 3
    with pytest.raises(UsageError):
        step_key()


async def test_outside_any_run_it_is_the_plain_function():
    assert await search("Lisbon") == "Lisbon"
    assert str(inspect.signature(hotel)) == "(city: str, nights: int = 1) -> str"
    assert hotel.__doc__ == "Book a hotel." and not inspect.iscoroutinefunction(inn)


@pytest.mark.parametrize("feed_fault", ["sound", "dead"])
async def test_after_a_cancel_it_does_not_run_even_if_that_is_swallowed(fleet, book):
    async def code():
        await hotel("Lisbon")
        await book.write("thinks")
        for _ in range(2):
            with contextlib.suppress(asyncio.CancelledError):
                await mail("ann")

    book.hold("thinks")
    run = await start(fleet, code)
    await book.reached("thinks")
    await run.cancel()
    book.release()
    assert (await run.outcome()).clean and book.log == ["+Lisbon", "thinks", "-Lisbon"]


@pytest.mark.parametrize("route", ["async", "thread", "sync step"])
async def test_a_cancel_that_interrupts_the_step_waits_for_its_call(fleet, book, route):
    async def code():
        await (hotel("slow") if route == "async" else asyncio.to_thread(inn, "slow"))
        await asyncio.Future()

    def sync_code():
        inn("slow")
        inn("next")

    book.hold("+slow")
    run = await start(fleet, sync_code if route == "sync step" else code, on_cancel="interrupt")
    await book.reached("+slow")
    await run.cancel()
    await shown(run, lambda outcome: outcome.state == "canceling")
    book.release(), may_end.set()
    assert (await run.outcome()).clean and book.log == ["+slow", "-slow"]
    assert book.undos["slow"].result == "room in slow"


@pytest.mark.parametrize("is_sync_step", [False, True])
async def test_an_interrupted_loop_in_a_thread_takes_no_cancel_for_a_tools_error(
    fleet, book, is_sync_step
):
    contexts = []

    def loop():
        contexts.append(contextvars.copy_context())
        for city in ("slow", "next"):
            with contextlib.suppress(Exception):
                inn(city)
            book.log.append("asks the model")

    async def code():
        await asyncio.to_thread(loop)

    run = await start(fleet, loop if is_sync_step else code, on_cancel="interrupt")
    await book.reached("+slow")
    await run.cancel()
    await eventually(lambda: contexts[-1].copy().run(activity.is_cancelled))
    may_end.set()
    assert (await run.outcome()).clean and book.log == ["+slow", "-slow"]


@effect(undo=unbook_hotel)
async def hostel(city: str, nights: int = 1) -> str:
    return await asyncio.to_thread(inn.__wrapped__, city)


@pytest.mark.parametrize(
    "work",
    [partial(inn, "slow"), lambda: inn("slow"), lambda: asyncio.run(hostel("slow"))],
    ids=["the call itself", "a function", "an event loop"],
)
async def test_a_call_in_a_thread_that_nobody_waits_for_any_more_is_undone(fleet, book, work):
    async def code():
        assert activity.info().attempt == 1
        waiting = asyncio.create_task(asyncio.to_thread(work))
        await book.reached("+slow")
        waiting.cancel()
        await asyncio.wait([waiting])
        may_end.set()
        await hotel("Porto")

    outcome = await asking(await start(fleet, code))
    assert book.log == ["+slow", "-slow", "+Porto"] and outcome.steps[1].effect == "undone"


@pytest.mark.parametrize(
    "route",
    [
        lambda: hotel("Lisbon"),
        lambda: asyncio.to_thread(inn, "Lisbon"),
        lambda: asyncio.to_thread(lambda: inn("Lisbon")),
        lambda: asyncio.to_thread(asyncio.run, hotel("Lisbon")),
    ],
    ids=["async", "in a thread", "through a function", "through an event loop"],
)
async def test_a_call_is_undone_if_its_caller_gives_up_as_the_result_comes(fleet, book, route):
    class Loop:
        """Cancels the caller at the last moment: when it is about to be woken."""

        def call_soon(self, callback, *args, **options):
            is_caller = getattr(callback, "__self__", None) is self.caller
            if is_caller and book.log == ["+Lisbon"] and not self.caller.cancelling():
                self.caller.cancel()
            return self.original(callback, *args, **options)

    async def code():
        loop, late = asyncio.get_running_loop(), Loop()
        late.caller, late.original = asyncio.create_task(route()), loop.call_soon
        with mock.patch.object(loop, "call_soon", late.call_soon):
            await asyncio.wait([late.caller])
        assert late.caller.cancelled()
        await hotel("Porto")

    await asking(await start(fleet, code))
    assert book.log == ["+Lisbon", "-Lisbon", "+Porto"]


async def test_so_is_one_that_a_resumed_run_had_reused_for_it(fleet, book, monkeypatch):
    async def before():
        await hotel("Lisbon")
        book.log.append("waits")
        await asyncio.Event().wait()

    async def after():
        async def give_up_on_hearing(*arguments):
            monkeypatch.undo()
            reused = await ask_first(*arguments)
            caller.cancel()
            return reused

        monkeypatch.setattr(EffectCalls, "_ask_first", give_up_on_hearing)
        await asyncio.wait([caller := asyncio.create_task(hotel("Lisbon"))])
        await hotel("Porto")

    ask_first = EffectCalls._ask_first
    run = await start(fleet, before, on_cancel="interrupt")
    await eventually(lambda: "waits" in book.log)
    await run.cancel(keep=True)
    await run.outcome()
    agents[fleet.queue] = after
    await asking(await run.resume())
    assert book.log == ["+Lisbon", "waits", "-Lisbon", "+Porto"]


async def test_a_thread_gives_its_own_result_and_needs_no_event_loop_to_end(fleet, book):
    async def code():
        run, loop = contextvars.copy_context().run, asyncio.get_running_loop()
        with ThreadPoolExecutor() as pool:  # Its exit blocks the loop.
            rooms = loop.run_in_executor(pool, run, list, map(inn, "ab"))
        book.log.append(await rooms)

    await asking(await start(fleet, code))
    assert book.log == ["+a", "+b", ["room in a", "room in b"]]


async def test_an_error_that_is_its_own_cause_is_reported_as_it_is(fleet, book):
    """CrewAI raises its model's errors so."""

    async def code():
        await hotel("Lisbon")
        error = ValueError("the model refused")
        raise error from error

    outcome = await (await start(fleet, code)).outcome()
    assert outcome.error == "agent failed: ValueError: the model refused" and not book.standing


async def test_a_tools_private_method_goes_by_the_name_of_its_class(fleet, book):
    class Search:
        @effect(read_only=True)
        async def _run(self): ...

    assert "Search" in effects(await asking(await start(fleet, Search()._run)))


async def test_a_call_that_says_interrupt_is_not_waited_for(fleet, book):
    async def code():
        await tent("slow")

    book.hold("+slow")
    run = await start(fleet, code)
    await book.reached("+slow")
    assert (await cancelled(run)).clean and book.log == ["-slow"]


async def test_a_call_that_its_caller_gives_up_is_undone_first(fleet, book):
    async def code():
        waiting = asyncio.create_task(hotel("slow"))
        await book.reached("+slow")
        waiting.cancel()
        await asyncio.wait([waiting])
        book.log.append("heard")

    book.hold("+slow")
    await asking(await start(fleet, code))
    assert book.log == ["-slow", "heard"]


@pytest.mark.parametrize("how", ["raises", "times out"])
async def test_an_attempts_calls_are_undone_before_the_next_begins(fleet, book, how):
    async def code():
        book.log.append(activity.info().attempt)
        await hotel("Lisbon")
        await search("Porto")
        if activity.info().attempt == 1:
            await (asyncio.Future() if how == "times out" else asyncio.sleep(1 / 0))

    outcome = await asking(await start(fleet, code, timeout=3))
    assert book.log == [1, "+Lisbon", "-Lisbon", 2, "+Lisbon"]
    assert len(set(book.keys["+Lisbon"])) == 2
    assert (effects(outcome)["hotel"], effects(outcome)["hotel-2"]) == ("undone", "kept")


@pytest.mark.parametrize("left", ["irreversible", "undo-failed"])
async def test_a_call_that_stands_bars_the_retry(fleet, book, left):
    async def code():
        await (mail("ann") if left == "irreversible" else hotel("Lisbon"))
        raise ValueError("no")

    book.failing.add("-Lisbon")
    outcome = await (await start(fleet, code)).outcome()
    assert len(book.log) == 1 and f"reads {left}" in outcome.error
    assert outcome.clean == (left == "irreversible")


@pytest.fixture(params=["is slow", "does not replay"])
def unanswered(request, monkeypatch):
    """The first query that a step sends its run fails. The list is empty once it has."""
    query, slow = WorkflowHandle.query, RPCError("late", RPCStatusCode.CANCELLED, b"")
    failures = [slow if request.param == "is slow" else WorkflowQueryFailedError("nondeterminism")]

    async def fail_once(*arguments, **options):
        if activity.in_activity() and failures:
            raise failures.pop()
        return await query(*arguments, **options)

    monkeypatch.setattr(WorkflowHandle, "query", fail_once)
    return failures


async def test_a_retry_is_not_spent_on_a_run_that_does_not_answer(fleet, book, unanswered):
    async def code():
        await hotel("Rome")
        if activity.info().attempt == 1:
            raise ValueError("the model is down")

    await shown(await start(fleet, code), lambda now: now.questions or now.state == "failed")
    assert (book.log, unanswered) == (["+Rome", "-Rome", "+Rome"], [])


async def test_a_failed_call_waits_for_its_undo_though_its_run_does_not_answer(
    fleet, book, unanswered
):
    async def code():
        try:
            await hotel("bad")
        except Exception as error:
            book.log.append(type(error))

    await asking(await start(fleet, code))
    assert (book.log, unanswered) == (["+bad", "-bad", ValueError], [])


async def test_a_call_that_failed_and_stands_is_not_made_again(fleet, book):
    async def code():
        with pytest.raises(ValueError):
            await mail("bad")
        with pytest.raises(UsageError, match="may have acted"):
            await mail("bad")
        await mail("ann")

    await asking(run := await start(fleet, code))
    assert book.log == ["mail bad", "mail ann"] and (await cancelled(run)).clean is False


async def test_no_effect_speaks_only_for_its_own_call(fleet, book):
    async def code():
        await hotel("Lisbon")
        await hotel("full")

    outcome = await (await start(fleet, code)).outcome()
    assert book.log == ["+Lisbon", "-Lisbon"] and outcome.clean
    assert effects(outcome) == {"agent": "attempted", "hotel": "undone", "hotel-2": "none"}


@pytest.mark.parametrize("answer", ["yes", "no"])
async def test_a_call_waits_for_a_persons_yes(fleet, book, answer):
    async def code():
        await hotel("Lisbon")
        await suite("Porto")

    [question] = (await asking(run := await start(fleet, code))).questions
    assert question.text == 'Run suite with {"city": "Porto", "nights": 1}?'
    assert book.log == ["+Lisbon"]
    await run.answer(answer)
    if answer == "yes":
        await eventually(lambda: book.log == ["+Lisbon", "+Porto"])
    else:
        outcome = await run.outcome()
        assert outcome.reason.code == "declined" and book.log == ["+Lisbon", "-Lisbon"]


async def test_a_thread_that_outlasts_its_attempt_is_undone_after_it(fleet, book):
    async def code():
        await asyncio.to_thread(inn, "slow")

    run = await start(fleet, code, grace=0.3, timeout=1)
    assert (await run.outcome()).clean is False
    may_end.set()
    await shown(run, lambda outcome: outcome.clean)
    assert book.log.count("+slow") == 1 and book.log[-1] == "-slow"


async def test_a_terminated_runs_calls_are_undone(fleet, book):
    async def code():
        await hotel("Lisbon")
        await hotel("slow")
        await hotel("next")

    book.hold("+slow")
    run = await start(fleet, code, grace=0.3, timeout=5)
    await book.reached("+slow")
    await (await fleet.handle(run)).terminate()
    book.release()
    await shown(run, lambda outcome: outcome.clean)
    assert book.log[0] == "+Lisbon" and not book.standing
    assert "+next" not in book.begun and book.undos["slow"].result == "room in slow"


async def test_a_call_that_the_run_never_saw_is_undone(fleet, book):
    """With its loop blocked, the worker takes no workflow task between the call and the end."""

    async def code():
        with ThreadPoolExecutor() as pool:
            pool.submit(contextvars.copy_context().run, inn, "Lisbon").result()
            own = activity.client().get_workflow_handle(activity.info().workflow_id)
            pool.submit(asyncio.run, own.terminate()).result()

    run = await start(fleet, code, grace=0.3, timeout=3)
    assert effects(await run.outcome())["inn"] == "undo-held"
    await run.wind_down()
    await eventually(lambda: book.log == ["+Lisbon", "-Lisbon"])


async def test_a_reset_undoes_the_calls_of_the_step_that_it_hands_out_again(fleet, book):
    async def code():
        await hotel("Lisbon")

    await asking(run := await start(fleet, code))
    temporal = (await fleet.client()).temporal
    await reset(
        temporal, run.id, lambda e: e.HasField("workflow_execution_signaled_event_attributes")
    )
    await eventually(lambda: len(book.log) == 3)
    assert book.log == ["+Lisbon", "-Lisbon", "+Lisbon"]


@delegation
async def racing(saga: Saga, name: str) -> None:
    await saga.race(saga.step(agent, name, retry_policy=AT_ONCE))


async def test_an_irreversible_call_is_refused_in_a_race(fleet, book):
    agents[fleet.queue] = lambda: mail("ann")
    outcome = await (await fleet.start(racing, fleet.queue)).outcome()
    assert "cannot be part of a race" in outcome.error and book.log == []


@delegation
async def direct(saga: Saga) -> None:
    rooms = [await hotel("Lisbon", nights=2), await inn("Porto"), await search("Faro")]
    with contextlib.suppress(Exception):
        await hotel("bad")
    await workflow.execute_activity(agent, "raw", start_to_close_timeout=timedelta(minutes=1))
    await saga.ask(", ".join(rooms))


async def test_in_workflow_code_it_is_one_step(fleet, book):
    agents["raw"] = lambda: hotel("Braga")
    [question] = (await asking(run := await fleet.start(direct))).questions
    assert question.text == "room in Lisbon, room in Porto, Faro"
    outcome = await cancelled(run)
    assert book.log[:5] == ["+Lisbon", "+Porto", "+bad", "-bad", "+Braga"] and not book.standing
    assert list(effects(outcome)) == ["hotel", "inn", "search", "hotel-2", "agent", "hotel-3"]
    assert book.undos["Lisbon"].input.nights == 2 and book.undos["Porto"].result == "room in Porto"
    assert [book.undos["Porto"].step_key] == book.keys["+Porto"]


@activity.defn
async def takes_text(text: str) -> None: ...


@pytest.mark.parametrize(
    ("declaration", "complaint"),
    [
        ({}, "give undo="),
        ({"undo": unbook_hotel, "irreversible": True}, "cannot both"),
        ({"read_only": True, "irreversible": True}, "is read_only"),
        ({"undo": takes_text}, "must take an Undo"),
        ({"undo": print}, "not an activity"),
        ({"read_only": True, "timeout": "soon"}, "not a duration"),
        ({"read_only": True, "omit": ["db"]}, "no argument 'db'"),
    ],
)
def test_a_bad_declaration_names_its_function(declaration, complaint):
    with pytest.raises(UsageError, match=f"the effect of refund: .*{complaint}"):

        @effect(**declaration)
        async def refund(amount: int) -> None: ...


@effect(undo=unbook_hotel, omit=["db"])
async def with_a_connection(db: object, city: object, nights: int = 1) -> None:
    steps.current.log.append("acted")


async def test_arguments_that_cannot_be_kept_are_refused_before_it_acts(fleet, book):
    async def code():
        with pytest.raises(UsageError, match=r"with_a_connection was not run.*'city'.*not JSON"):
            await with_a_connection(object(), object())
        with pytest.raises(UsageError, match="its undo cannot take its arguments"):
            await with_a_connection(object(), 7)
        await with_a_connection(object(), "Lisbon")

    await asking(await start(fleet, code))
    assert book.log == ["acted"]


@delegation
async def with_a_tool(saga: Saga, given: tuple[str, bool]) -> None:
    how, is_child = given
    if is_child:
        await saga.delegate(with_a_tool, (how, False))
    else:
        for _ in range(2 if how == "bad" else 1):
            with contextlib.suppress(Exception), saga.as_step("tool", undeclared=True, input=[how]):
                minute = timedelta(minutes=1)
                await workflow.execute_activity(agent, how, start_to_close_timeout=minute)
    if not workflow.info().parent and await saga.ask("Go on?") == "no":
        raise ValueError("no")


@pytest.mark.parametrize("is_child", [False, True])
@pytest.mark.parametrize(("how", "answer"), [("ann", "yes"), ("ann", "no"), ("bad", "no")])
async def test_a_tool_that_declares_nothing_runs_once_and_is_unknown_after_a_wind_down(
    fleet, book, how, answer, is_child
):
    agents[how] = lambda: mail.__wrapped__(how)
    await asking(run := await fleet.start(with_a_tool, (how, is_child)))
    await run.answer(answer)
    outcome = await run.outcome()
    [tool] = (outcome.children[0] if is_child else outcome).steps
    assert book.log == [f"mail {how}"] and outcome.clean == (answer == "yes")
    assert tool.effect == "kept" if answer == "yes" else "declares no effect" in tool.detail


async def test_a_retry_waits_for_the_undo_of_a_thread_that_its_caller_gave_up(fleet, book):
    async def code():
        waiting = asyncio.create_task(asyncio.to_thread(inn, "slow"))
        await book.reached("+slow")
        waiting.cancel()
        await asyncio.wait([waiting])
        again = asyncio.create_task(hotel("again"))
        await asyncio.wait([again], timeout=1)
        may_end.set()
        await again

    await asking(await start(fleet, code))
    assert book.log == ["+slow", "-slow", "+again"]


@effect(undo=unbook_hotel)
async def odd_result(city: str, cls: str, nights: int = 1) -> object:
    return {"id": 7, "raw": Exception("an object")} if cls == "mixed" else Exception("an object")


@pytest.mark.parametrize(("cls", "effect"), [("mixed", "undo-failed"), ("whole", "undone")])
async def test_an_undo_never_gets_no_result_for_one_that_is_known(fleet, book, cls, effect):
    async def code():
        await odd_result("Lisbon", cls)

    await asking(run := await start(fleet, code))
    await run.cancel()
    if effect == "undone":
        assert (await run.outcome()).clean and book.undos["Lisbon"].result == "an object"
    else:
        await shown(run, lambda outcome: outcome.settled or outcome.warnings)
        assert book.undos == {}


async def test_a_call_that_fails_once_its_run_has_completed_is_undone(fleet, book):
    async def code():
        agents["left"] = asyncio.create_task(hotel("bad"))
        await book.reached("+bad")

    book.hold("+bad")
    await asking(run := await start(fleet, code))
    await run.answer("yes")
    assert (await run.outcome()).clean is False
    book.release()
    await shown(run, lambda outcome: outcome.clean)
    assert book.log == ["+bad", "-bad"]
    await asyncio.wait([agents["left"]])


@delegation
async def turns(saga: Saga, name: str) -> None:
    for _ in range(2):
        await saga.step(agent, name)


async def test_a_failed_call_that_stands_is_not_made_again_by_a_later_step(fleet, book):
    async def code():
        with contextlib.suppress(Exception):
            await mail("bad")

    agents[fleet.queue] = code
    await (await fleet.start(turns, fleet.queue)).outcome()
    assert book.log == ["mail bad"]


@workflow.defn(sandboxed=False)
class Plain:
    @workflow.run
    async def run(self, name: str) -> None:
        await workflow.execute_activity(agent, name, start_to_close_timeout=timedelta(minutes=1))


@delegation
async def above_plain(saga: Saga, name: str) -> None:
    await workflow.execute_child_workflow(Plain.run, name)


async def test_it_acts_in_a_plain_workflow_unless_that_is_below_a_run(fleet, book):
    agents[fleet.queue] = lambda: hotel("Lisbon")
    assert (await (await fleet.start(above_plain, fleet.queue)).outcome()).state == "failed"
    assert book.log == []
    temporal = (await fleet.client()).temporal
    for id in ("a", "b"):
        await temporal.execute_workflow(
            Plain.run, fleet.queue, id=fleet.queue + id, task_queue=fleet.queue
        )
    assert book.log == ["+Lisbon"] * 2 and len(set(book.keys["+Lisbon"])) == 2


@effect(irreversible=True)
def touch(path: str) -> None:
    Path(path).touch()


@pytest.mark.heavy
async def test_it_does_not_act_in_a_steps_process_pool(fleet, tmp_path):
    async def code():
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            await asyncio.wrap_future(pool.submit(touch, str(tmp_path / "acted")))

    outcome = await (await start(fleet, code)).outcome()
    assert "touch was not run" in outcome.error and not (tmp_path / "acted").exists()


@effect(read_only=True)
async def sign_in(password: SecretStr) -> None:
    steps.current.log.append(password.get_secret_value())


@delegation
async def signing_in(saga: Saga) -> None:
    await sign_in(SecretStr("open sesame"))


async def test_a_secret_that_history_would_mask_is_refused(fleet, book):
    outcome = await (await fleet.start(signing_in)).outcome()
    assert "sign_in was not run" in outcome.error and book.log == []
