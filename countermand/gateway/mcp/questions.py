"""A run's questions as elicitations, and what the user did with one as an answer."""

import hashlib
import hmac
import json
from collections.abc import Mapping
from contextlib import suppress

from mcp import types
from temporalio.client import WorkflowExecutionDescription

from countermand.client.run import Run
from countermand.gateway.mcp.host import Host
from countermand.gateway.questions import form_schema, refusal_of
from countermand.gateway.runs import Runs
from countermand.model.errors import TooLate, UsageError, clip, describe
from countermand.model.messages import DECLINED
from countermand.model.outcome import Outcome, Question

_AT_ONCE = 10


def form(question: Question) -> types.ElicitRequestFormParams:
    schema = form_schema(question.choices, title="Answer")
    if question.tool is not None:
        schema["properties"]["note"] = {"type": "string", "title": "With a no: why"}
    if question.tool is not None and question.answer_schema is not None:
        title = "With a yes: any arguments to change, as a JSON object"
        schema["properties"]["arguments"] = {"type": "string", "title": title}
    return types.ElicitRequestFormParams(message=question.text, requested_schema=schema)


def requests(outcome: Outcome) -> types.InputRequests:
    return {
        _key(each): types.ElicitRequest(params=form(each)) for each in outcome.questions[:_AT_ONCE]
    }


def request_state(run: WorkflowExecutionDescription, params: types.CallToolRequestParams) -> str:
    """What a host must send back with its answers. It is good for this run and this call alone.

    The id that Temporal made up for the run is the key, since every gateway can read it.
    """
    call = json.dumps([params.name, params.arguments or {}], sort_keys=True).encode()
    return f"{hmac.digest(run.raw_info.first_run_id.encode(), call, 'sha256').hex()}:{run.id}"


def run_of(state: str) -> str:
    return state.split(":", 1)[-1]


async def take_all(runs: Runs, run: Run, responses: Mapping[str, object], host: Host) -> bool:
    """Take the responses to `requests` that are still wanted. False if any decided nothing."""
    taken = [
        await take(runs, run, question, _filled_form(question, responses[_key(question)]), host)
        for question in (await run.show()).questions
        if _key(question) in responses
    ]
    return all(taken)


async def take(
    runs: Runs, run: Run, question: Question, response: types.ElicitResult, host: Host
) -> bool:
    """False if the response decided nothing, so that the question is still open."""
    value: object
    if response.action == "cancel":
        return False
    if response.action == "accept":
        value = _answer_in(response, question)
        if question.tool is not None and (more := _beside_the_answer(response, question)):
            value = {"answer": value, **more}
    elif (value := refusal_of(question)) is None:
        receipt = await runs.cancel(run, host.reason(clip(question.text, 500), DECLINED))
        return receipt.answer != "too-late"
    with suppress(TooLate):  # The Outcome says what came first.
        await run.answer(value, to=question.name, by=host.by, question=question.text)
    return True


def _answer_in(response: types.ElicitResult, question: Question) -> str:
    """It must fit the form. A `true` or an `ok` that a host filled in would be read as a yes."""
    value, problem = (response.content or {}).get("answer"), None
    if value is None:
        problem = "without its field 'answer'"
    elif question.choices and value not in question.choices:
        problem = f"with {clip(repr(value), 80)}; give one of: {', '.join(question.choices)}"
    elif isinstance(value, str):
        return value
    raise UsageError(f"the form for {question.name} came back {problem or 'with no text'}")


def _beside_the_answer(response: types.ElicitResult, question: Question) -> dict[str, object]:
    content = response.content or {}
    found: dict[str, object] = {"note": content["note"]} if content.get("note") else {}
    if content["answer"] == "yes" and (changes := str(content.get("arguments") or "").strip()):
        try:
            found["arguments"] = json.loads(changes)
        except (ValueError, RecursionError):
            raise UsageError(
                f"the form for {question.name} came back with arguments that are not JSON"
            ) from None
    return found


def _filled_form(question: Question, response: object) -> types.ElicitResult:
    try:
        return types.ElicitResult.model_validate(response)
    except ValueError as error:
        raise UsageError(f"invalid response to {question.name}: {describe(error)}") from None


def _key(question: Question) -> str:
    """An agent's questions all have its name, and an answer must not be taken for the next one."""
    digest = hashlib.sha256(ascii(question.text).encode()).hexdigest()[:12]
    return f"{question.name}:{question.earlier}:{digest}"
