"""An Outcome as a tool's result: a few lines for the model, and then the Outcome itself."""

from urllib.parse import quote

from mcp import types
from pydantic_core import from_json, to_json

from countermand.gateway import verdicts
from countermand.gateway.mcp.tools import DelegationTool, Json
from countermand.gateway.questions import answer_command, is_for_a_person
from countermand.model.outcome import Outcome, Question
from countermand.model.views.forecast import Forecast

RESOURCE = "countermand://runs/"
"""Followed by an id, the resource that holds a whole Outcome."""

_MOST_BYTES = 100_000
"""It is sent twice and escaped, and the official Python client drops an event over 1 MiB."""
_WHEN_LEFT_OUT: Json = {
    "result": None,
    "artifacts": [],
    "steps": [],
    "children": [],
    "questions": [],
    "spend": {},
}


def of(outcome: Outcome, tool: DelegationTool | None = None) -> types.CallToolResult:
    """A run that completed is no error even if it is unclean, or a model would run it again."""
    document = _fitted(outcome)
    data = to_json(document).decode()
    if tool is not None and not tool.declares(document):
        _warn(document, "the result is not of its declared type, so only the text has it")
        document["result"] = None
    warnings = [f"Warning: {each}" for each in document.get("warnings", ())]
    return types.CallToolResult(
        content=[
            _text("\n".join([verdicts.for_a_model(outcome), *warnings, *_next_step(outcome)])),
            _text(data),
        ],
        structured_content=document,
        is_error=outcome.state in ("canceled", "failed"),
    )


def of_cancel(outcome: Outcome, too_late: bool) -> types.CallToolResult:
    """Here a canceled run is what was asked for, unless it left something."""
    result = of(outcome)
    too_late = too_late or outcome.state == "completed"
    result.is_error = too_late or outcome.clean is False
    words = "The cancel came too late, and changed nothing."
    return prefaced(words, result) if too_late else result


def of_order(outcome: Outcome) -> types.CallToolResult:
    """However the run itself ended, the order has failed only if it left something."""
    result = of(outcome)
    result.is_error = outcome.clean is False
    return result


def of_dry_run(outcome: Outcome, forecast: Forecast) -> types.CallToolResult:
    foreseen = forecast.model_dump(mode="json")
    return types.CallToolResult(
        content=[
            _text("This was a dry run, and changed nothing."),
            _text(to_json(foreseen).decode()),
        ],
        structured_content=_fitted(outcome) | {"forecast": foreseen},
    )


def prefaced(words: str, result: types.CallToolResult) -> types.CallToolResult:
    result.content.insert(0, _text(words))
    return result


def error(message: str) -> types.CallToolResult:
    return types.CallToolResult(content=[_text(message)], is_error=True)


def how_to_approve(run: str, question: Question) -> str:
    command = answer_command(run, question.name)
    return f"Only a person can answer {question.name!r}: ask the user to run `{command}`."


def _next_step(outcome: Outcome) -> list[str]:
    if outcome.clean is False:
        return ["Tell the user: what is left may still be at work, or in force."]
    if approvals := [each for each in outcome.questions if is_for_a_person(each, outcome)]:
        return verdicts.at_most([how_to_approve(outcome.id, each) for each in approvals])
    if outcome.questions:
        return ["Ask the user, and then call `answer` with this id. `cancel` stops the run."]
    if not outcome.settled:
        return ["The run goes on: do not start it again. Call `status` or `cancel` with this id."]
    return []


def _fitted(outcome: Outcome) -> Json:
    """The Outcome as JSON, less its largest fields if it is too large for a host."""
    document: Json = from_json(to_json(outcome.model_dump(mode="json"), inf_nan_mode="null"))
    sizes = {name: len(to_json(document[name])) for name in _WHEN_LEFT_OUT}
    whole = f"the resource {RESOURCE}{quote(outcome.id, safe='')} has the whole Outcome"
    while sum(sizes.values()) > _MOST_BYTES:
        name = max(sizes, key=sizes.__getitem__)
        document[name] = _WHEN_LEFT_OUT[name]
        _warn(document, f"`{name}` is left out, as it takes {sizes.pop(name):,} bytes; {whole}")
    if any("ref" in part for each in document["artifacts"] for part in each["parts"]):
        _warn(document, f"large parts of artifacts are only references; {whole}")
    return document


def _warn(document: Json, warning: str) -> None:
    document.setdefault("warnings", []).append(warning)


def _text(text: str) -> types.TextContent:
    return types.TextContent(type="text", text=text)
