"""One caller's conversation: which run a request is about, and what the request does to it.

A run's id is made from the id of its user message, so a request that comes twice, at any gateways,
starts one run. A message that is tried again has a run for each try, and these are numbered.
"""

import asyncio
import contextlib
import time
from dataclasses import replace
from itertools import count
from typing import Any

from temporalio.client import WorkflowExecutionDescription as Described
from temporalio.client import WorkflowExecutionStatus

from countermand.addons.conversations import queues
from countermand.addons.conversations.client import latest_runs
from countermand.addons.conversations.rules import Key, Place
from countermand.addons.viewers import client as viewers
from countermand.client import cancels, rpc
from countermand.client.client import Client, OtherOptions
from countermand.client.history.outcomes import but_for_its_result
from countermand.client.history.tree import read_tree
from countermand.gateway.callers import Caller, HttpError
from countermand.gateway.chat import requests, story
from countermand.gateway.chat.requests import ChatRequest, PageAnswer, Stop, UserMessage
from countermand.gateway.chat.tickets import digest
from countermand.gateway.chat.writers import Json, Turn
from countermand.gateway.delegations import input_of_prompt, unknown_agent
from countermand.gateway.runs import Runs
from countermand.model import names
from countermand.model.entry import Askable
from countermand.model.errors import Busy, TooLate, UsageError, clip
from countermand.model.messages import CLIENT_REQUESTED, WhenBusy
from countermand.model.outcome import Question
from countermand.model.questions import APPROVAL
from countermand.model.values import Reason, Record
from countermand.saga.delegation import Delegation

_NO_ANSWER = object()
_OF_AN_APPROVAL = ("approved", "editedArgs", "reason")


class Origin(Record):
    """The memo of a run that a page has started."""

    text: str = ""
    """A digest."""
    request: str | None = None

    @classmethod
    async def of(cls, run: Described) -> "Origin":
        return cls.model_validate(await run.memo_value(names.CHAT_ORIGIN, {}))


class Conversation:
    def __init__(
        self, client: Client, door: str, delegation: Delegation[Any, Any], caller: Caller, name: str
    ) -> None:
        self._client, self._runs = client, Runs(client, door)
        self._delegation, self._caller = delegation, caller
        self._key = Key(delegation=delegation.name, principal=caller.principal, name=name)

    # Finding runs.

    async def find(self, id: str) -> Described | None:
        """None, too, for a run of any other conversation, caller or task queue."""
        try:
            run = await self._runs.describe(id)
        except UsageError:
            return None
        if run is None or run.task_queue != self._client.task_queue:
            return None
        is_a_turn = run.workflow_type == self._delegation.name
        return run if is_a_turn and await queues.key_of(run) == self._key else None

    async def need(self, id: str) -> Described:
        if (run := await self.find(id)) is None:
            raise HttpError(404, f"this conversation has no run {clip(id, 200)!r}")
        return run

    async def _latest(self) -> list[Described]:
        found = await latest_runs(self._client.temporal, self._key)
        return [run for run in found if run.task_queue == self._client.task_queue]

    async def _open(self) -> list[Described]:
        return [run for run in await self._latest() if run.close_time is None]

    async def newest(self) -> Described | None:
        return next(reversed(await self._latest()), None)

    async def in_turn(self) -> list[Described]:
        """The open runs in their order, but for any that is being cancelled and is not the last."""
        runs = await self._open()
        return [run for run in runs if await _is_wanted(run)] or runs[-1:]

    async def is_asking(self, id: str) -> bool:
        with rpc.translated(self._client.temporal):
            return await is_asking(await self.need(id))

    async def turn_of(self, run: Described) -> Turn:
        return Turn(run.id, self._key.name, (await Origin.of(run)).request or run.id)

    # A POST.

    async def send(self, request: ChatRequest, when_busy: WhenBusy) -> Turn:
        if request.answers:
            return await self._carry_on(request, when_busy)
        if request.message is None:
            raise UsageError("messages: there is no message with the role user")
        run = await self._run_for(request, request.message, when_busy)
        return Turn(run, self._key.name, request.id or run)

    async def _run_for(
        self, request: ChatRequest, message: UserMessage, when_busy: WhenBusy
    ) -> str:
        input, tries = self._input_of(message), await self._tries_at(message)
        origin = Origin(text=digest(message.text), request=request.id)
        if repeated := await self._repeated(request, origin, tries):
            return repeated.id
        if tries and request.replaces:
            await self._take_back(tries[-1].id)
        elif request.kept is not None:
            await self._refuse_if_turns_were_dropped([*request.kept, message.id])
        for run in reversed(await self._open()):
            if cancel := await viewers.pending_cancel(self._client.temporal, run.id):
                await self._runs.cancel(self._client.run(run.id), cancel.reason)  # It was a Stop.
            elif when_busy == "queue" and await is_asking(run):
                when_busy = "keep"  # The person has moved on, so this would wait for ever.
        id = self._run_id(message.id, len(tries))
        try:
            with contextlib.suppress(OtherOptions):  # A twin of this request has just started it.
                await self._client.start(
                    self._delegation,
                    input,
                    id=id,
                    conversation=self._key.name,
                    when_busy=when_busy,
                    principal=self._caller.principal,
                    memo={names.CHAT_ORIGIN: origin.plain(), names.PASSES_QUESTIONS: True},
                )
        except Busy as error:
            raise HttpError(409, str(error)) from None
        return (await self.need(id)).id

    def _input_of(self, message: UserMessage) -> Any:
        if message.has_files:
            raise UsageError("messages: the last user message has a file, and only text is taken")
        if not message.text.strip():
            raise UsageError("messages: the last user message has no text")
        input = input_of_prompt(self._delegation, message.text)
        if fault := unknown_agent(self._delegation, input, self._client.config.agents):
            raise UsageError(": ".join(fault))
        return input

    def _run_id(self, message: str, earlier_tries: int) -> str:
        stem = digest(self._client.task_queue, self._key.plain(), message)
        return names.fitted(f"{self._delegation.name}-{stem}-{earlier_tries + 1}")

    async def _tries_at(self, message: UserMessage) -> list[Described]:
        tries: list[Described] = []
        for number in count():
            if (run := await self.find(self._run_id(message.id, number))) is None:
                break
            tries.append(run)
        return tries

    async def _repeated(
        self, request: ChatRequest, origin: Origin, tries: list[Described]
    ) -> Described | None:
        """The run that this request has had already."""
        origins = [await Origin.of(run) for run in tries]
        if request.id is not None and origin in origins:
            return tries[origins.index(origin)]
        if not tries or origins[-1].text != origin.text:
            return None
        last = tries[-1]
        if request.replaces == "answer":
            # With no id, it is a repeat only while the try that it has started is at work.
            is_at_work = await _is_wanted(last) and not await is_asking(last)
            return last if request.id is None and len(tries) > 1 and is_at_work else None
        if request.replaces == "message":
            newest = await self.newest()
            return last if newest is None or newest.id == last.id else None
        has_completed = last.status == WorkflowExecutionStatus.COMPLETED
        return last if request.id is None or has_completed or await _is_wanted(last) else None

    async def _refuse_if_turns_were_dropped(self, kept: list[str]) -> None:
        """A message that never came has no run to rewind to."""
        if (newest := await self.newest()) is None:
            return
        number = newest.id.rpartition("-")[2]
        tries = int(number) - 1 if number.isdecimal() else 0
        if not any(self._run_id(message, tries) == newest.id for message in kept):
            raise HttpError(
                409,
                "this message never arrived, so the turns after it cannot be taken back; "
                "edit the first of those, or send a new message",
            )

    async def _take_back(self, run: str) -> None:
        """A new try must not do again what the old one has left standing."""
        name, refusal = self._key.name, "this turn cannot be taken back"
        try:
            if left := (await self._client.rewind(name, to=run, dry_run=True)).leave:
                work = f"{left[0].name.removeprefix(f'{run}/')} ({left[0].why})"
                raise HttpError(409, f"{refusal}: {work} would stand; send a new message instead")
            done = await self._client.rewind(name, to=run, by=self._caller.by())
        except UsageError as error:
            raise HttpError(409, f"{refusal}: {error}") from None
        if not done.clean:
            raise HttpError(409, f"{refusal} yet: {done.stopped_at or run} is not clean")

    # Answers.

    async def _carry_on(self, request: ChatRequest, when_busy: WhenBusy) -> Turn:
        tickets = [each.ticket for each in request.answers]
        if len({each.run for each in tickets}) > 1:
            raise UsageError("these answers are for more than one run")
        run = await self.need(tickets[0].run)
        told = max((each.told for each in tickets), key=lambda counts: sum(counts.values()))
        if request.message is None or not await self._has_a_new_message(request, run):
            return replace(await self._answer(request, run.id), told=told)
        # AG-UI's client sends no new message unless it says what became of each question.
        self._input_of(request.message)
        answers = [each for each in request.answers if not each.is_dismissed]
        if answers:
            await self._refuse_if_no_room(request, request.message, when_busy)
        answered = await self._answer(replace(request, answers=answers), run.id)
        try:
            turn = await self.send(replace(request, answers=[]), when_busy)
        except (HttpError, UsageError) as error:  # As when the last place has gone meanwhile.
            if not answered.answered:
                raise
            why = f"the answers were given, but the message was not taken: {error}"
            raise HttpError(409, why) from None
        return replace(turn, after=replace(answered, told=told))

    async def _refuse_if_no_room(
        self, request: ChatRequest, message: UserMessage, when_busy: WhenBusy
    ) -> None:
        tries = await self._tries_at(message)
        origin = Origin(text=digest(message.text), request=request.id)
        if await self._repeated(request, origin, tries):
            return
        temporal, id = self._client.temporal, self._run_id(message.id, len(tries))
        place = Place(run=id, time=time.time(), when_busy=when_busy)
        try:
            await queues.check_room(temporal, (await queues.read(temporal, self._key)).queue, place)
        except Busy as error:
            why = f"neither the answers nor the message was taken, so send them apart: {error}"
            raise HttpError(409, why) from None

    async def _has_a_new_message(self, request: ChatRequest, run: Described) -> bool:
        """Beside its answers. A page that has kept none of the reply ends in the run's own."""
        if (message := request.message) is None or not message.is_last:
            return False
        if all(each.is_dismissed for each in request.answers):
            return run.id not in [each.id for each in await self._tries_at(message)]
        return (await Origin.of(run)).text not in ("", digest(message.text))

    async def _answer(self, request: ChatRequest, id: str) -> Turn:
        """One that comes too late changes nothing, and the stream shows what did happen."""
        run, answered, declined = self._client.run(id), dict[str, bool](), set[str]()
        questions = (await but_for_its_result(run.show())).questions
        given = [
            (a, q, _value(a, q)) for a in request.answers for q in questions if a.ticket.is_for(q)
        ]
        for _, question, value in given if len(given) > 1 else ():  # A refusal must give none.
            if value is not _NO_ANSWER:
                with contextlib.suppress(TooLate):
                    await run.answer(value, to=question.name, question=question.text, dry_run=True)
        for answer, question, value in given:
            if value is _NO_ANSWER:
                await self._runs.cancel(run, self._reason("its question was dismissed"))
                break
            key = f"{digest(request.id)}.{digest(answer.ticket.id, value)}"
            with contextlib.suppress(TooLate):
                by = self._caller.by()
                await run.answer(value, to=question.name, by=by, key=key, question=question.text)
                answered[answer.ticket.id] = is_yes = not _is_no(value)
                declined |= {question.name} if question.tool and not is_yes else set()
        return Turn(id, self._key.name, request.id or id, None, answered, frozenset(declined))

    # Stopping, and what came of it.

    async def stop(self, stop: Stop) -> Json:
        runs = await self._open()
        if stop.run is not None:
            runs = [run for run in runs if await self._goes_by(run, stop.run)]
        if not runs:
            return {"run": None, "answer": "too-late"}
        first, *waiting = (self._client.run(run.id) for run in runs)
        if waiting and isinstance(stop.keep, list):
            await first.forecast(keep=stop.keep)  # A wrong name must cancel nothing.
        for run in reversed(waiting):  # Or one of them would begin.
            await self._runs.cancel(run, self._reason(), keep=stop.keep is True)
        receipt = await self._runs.cancel(first, self._reason(), keep=stop.keep)
        return {"run": first.id, "answer": receipt.answer}

    async def _goes_by(self, run: Described, name: str) -> bool:
        """To AG-UI, the request that starts a run and each that answers it are runs with ids."""
        if name in (run.id, (await Origin.of(run)).request):
            return True
        ledger = (await read_tree(self._client.temporal, run.id)).ledger
        keys = (key for entry in ledger.every(Askable) for key in entry.answer_keys)
        return any(key.startswith(f"{digest(name)}.") for key in keys)

    def _reason(self, note: str | None = None) -> Reason:
        return Reason(code=CLIENT_REQUESTED, by=self._caller.by(), note=note)

    async def outcome(self, described: Described, wait: float) -> Json:
        """To wait here is not to view the run, so it does not take back a Stop."""
        run, call_of = self._client.run(described.id), dict[str, str]()
        if described.close_time is not None or wait:
            with contextlib.suppress(TimeoutError):
                async with (
                    asyncio.timeout(None if described.close_time else wait),
                    contextlib.aclosing(run.events()) as events,
                ):
                    async for event in events:
                        if call := story.call_id(run.id, event):
                            call_of[event.source] = call
                        if event.outcome is not None:
                            return story.summary(event.outcome, call_of)
        return story.summary(await self._runs.read(run), call_of)


async def is_asking(run: Described) -> bool:
    return run.close_time is None and (await cancels.status_of(run)).state == "input-required"


async def _is_wanted(run: Described) -> bool:
    return run.close_time is None and await cancels.standing(run) != "already-canceling"


def _value(answer: PageAnswer, question: Question) -> Any:
    """As `Run.answer` takes it. With _NO_ANSWER the run cannot go on."""
    value, is_approval = answer.value, question.choices == APPROVAL
    if value is None and not answer.is_dismissed and (is_approval or not question.answer_schema):
        raise UsageError(f"the answer to {question.name} has no value")
    if not is_approval:
        return _NO_ANSWER if answer.is_dismissed else value
    if answer.is_dismissed or isinstance(value, bool):
        return requests.approval(value is True and not answer.is_dismissed)
    if not (isinstance(value, dict) and "approved" in value):
        return value
    if unknown := value.keys() - _OF_AN_APPROVAL:  # A misspelt edit would approve the old call.
        known = ", ".join(_OF_AN_APPROVAL)
        raise UsageError(f"an approval has no key {clip(min(unknown), 80)!r} (it has: {known})")
    if not isinstance(value["approved"], bool):
        raise UsageError("approved: must be true or false")
    return requests.approval(value["approved"], value.get("editedArgs"), value.get("reason"))


def _is_no(value: Any) -> bool:
    return bool((value.get("answer") if isinstance(value, dict) else value) == "no")
