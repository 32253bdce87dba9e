"""A run's questions as elicitations, and what the user did with one as an answer."""

import hashlib
import shlex
from collections.abc import Mapping
from contextlib import suppress

from mcp import types

from countermand.client.run import Run
from countermand.gateway.mcp.runs import DOOR
from countermand.model.errors import TooLate, UsageError, clip, describe
from countermand.model.messages import DECLINED
from countermand.model.outcome import Outcome, Question

_AT_ONCE = 10
_REFUSALS = ("no", "deny", "decline", "reject")


def refusal_of(question: Question) -> str | None:
    """The choice that refuses it. A question that has one asks for an approval."""
    return next((each for each in question.choices if each.casefold() in _REFUSALS), None)


def is_for_a_person(question: Question, value: object) -> bool:
    """Whether this answer would approve something. Anyone may refuse, as anyone may cancel."""
    refusal = refusal_of(question)
    return refusal is not None and str(value).strip().casefold() not in (*_REFUSALS, "false")


def how_to_approve(run: str, question: Question) -> str:
    command = shlex.join(["countermand", "answer", run, "ANSWER", "--to", question.name])
    return f"Only a person can approve {question.name!r}: ask the user to run `{command}`."


def form(question: Question) -> types.ElicitRequestFormParams:
    """Even an approval has a field, because some hosts accept an empty form without asking."""
    field = {"type": "string", "title": "Answer"}
    choices = {"enum": question.choices} if question.choices else {}
    schema = {"type": "object", "properties": {"answer": field | choices}, "required": ["answer"]}
    return types.ElicitRequestFormParams(message=question.text, requested_schema=schema)


def requests(outcome: Outcome) -> types.InputRequests:
    return {
        _key(each): types.ElicitRequest(params=form(each)) for each in outcome.questions[:_AT_ONCE]
    }


async def take_all(run: Run, responses: Mapping[str, object], by: str) -> bool:
    """Take the responses to `requests` that are still wanted. False if any decided nothing."""
    taken = [
        await take(run, question, _filled_form(question, responses[_key(question)]), by)
        for question in (await run.show()).questions
        if _key(question) in responses
    ]
    return all(taken)


async def take(run: Run, question: Question, response: types.ElicitResult, by: str) -> bool:
    """False if the response decided nothing, so that the question is still open."""
    if response.action == "cancel":
        return False
    if response.action == "accept":
        value = (response.content or {}).get("answer")
        if value is None:
            raise UsageError(f"the form for {question.name} came back without its field 'answer'")
    elif (value := refusal_of(question)) is None:
        receipt = await run.cancel(DECLINED, by=by, note=clip(question.text, 500), door=DOOR)
        return receipt.answer != "too-late"
    with suppress(TooLate):  # The Outcome says what came first.
        await run.answer(value, to=question.name, by=by, question=question.text)
    return True


def _filled_form(question: Question, response: object) -> types.ElicitResult:
    try:
        return types.ElicitResult.model_validate(response)
    except ValueError as error:
        raise UsageError(f"invalid response to {question.name}: {describe(error)}") from None


def _key(question: Question) -> str:
    """An agent's questions all have its name, and an answer must not be taken for the next one."""
    return f"{question.name}:{hashlib.sha256(ascii(question.text).encode()).hexdigest()[:12]}"
