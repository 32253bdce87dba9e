"""The approval of one call: whether to ask, what a person may change, and what they decided."""

import contextlib
import copy
import json
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from countermand.model import names
from countermand.model.effect_calls import digest
from countermand.model.errors import UsageError, clip
from countermand.model.questions import APPROVAL, RecordedAnswer, check_names
from countermand.model.values import portable
from countermand.saga.run import RunState
from countermand.saga.work.question import QuestionWork, declined
from countermand.step import conditions
from countermand.step.declarations import Declared, Effect
from countermand.step.parameters import Parameters

_covered: ContextVar[list[str]] = ContextVar("countermand.approved")


class Declined(str):
    """What a call gives in place of its result after a no, with `on_decline="continue"`.

    It is the text for a model.
    """

    note: str | None = None
    """The person's own words."""


@dataclass(frozen=True)
class Approval:
    """What came of `approve_call`."""

    arguments: Any
    """As JSON, those that the call is to run with."""
    changes: dict[str, Any] = field(default_factory=dict)
    """The ones that a person has changed, of the types that the function takes."""
    declined: Declined | None = None
    was_asked: bool = False
    parameters: Parameters | None = field(default=None, compare=False, repr=False)

    @property
    def notice(self) -> str:
        """For a model, whose own call still shows the old arguments."""
        shown = json.dumps(_recorded(self.parameters, self.arguments), ensure_ascii=False)
        return f"A person changed this call's arguments, so it ran with {shown}."

    def for_a_model(self, result: Any) -> Any:
        """The call's result. After a change it is text, which begins with the notice."""
        if not self.changes:
            return result
        text = result if isinstance(result, str) else to_json(result, fallback=str).decode()
        return f"{self.notice}\n\n{text}"

    @contextlib.contextmanager
    def covering(self, function: object) -> Iterator[None]:
        """The next call of this `@effect` function within the block does not ask for itself."""
        declared = getattr(function, names.EFFECT_MARK, None)
        token = _covered.set([declared.id] if isinstance(declared, Declared) else [])
        try:
            yield
        finally:
            _covered.reset(token)


def _recorded(parameters: Parameters | None, arguments: Any) -> Any:
    return parameters.recorded(arguments) if parameters else arguments


def is_covered(declared: Declared) -> bool:
    with contextlib.suppress(ValueError):
        _covered.get([]).remove(declared.id)
        return True
    return False


class Request:
    """A call that may need a yes. With no `parameters` and no `schema`, it cannot be changed."""

    def __init__(
        self,
        tool: str,
        effect: Effect,
        arguments: Any,
        parameters: Parameters | None = None,
        schema: Mapping[str, Any] | None = None,
    ) -> None:
        self.tool, self.effect, self.arguments = tool, effect, arguments
        self._parameters, self._given_schema = parameters, schema
        self._is_by_name = isinstance(arguments, dict)

    def is_needed(self, given: Mapping[str, Any] | None = None) -> bool:
        """`given` has the very values, where the call came with them."""
        if not self.effect.approve or self.effect.approve is True:
            return bool(self.effect.approve)
        values, known = copy.deepcopy(self.arguments), []
        if self._is_by_name:
            listed = (self._given_schema or {}).get("properties", {})
            defaults = {
                k: v["default"] for k, v in listed.items() if v is not True and v and "default" in v
            }
            values = defaults | values
            values = self._parameters.values(values) if self._parameters else values
            values |= {name: each for name, each in (given or {}).items() if name in self.arguments}
            # A model must not turn the dict of `lambda args: ...` into a value of its own choice.
            known = [*listed, *(self._parameters.names if self._parameters else ())] or [*values]
        return conditions.is_met(self.tool, self.effect.approve, values, known)

    def _schema(self) -> dict[str, Any] | None:
        if not self._is_by_name:
            return None
        if self._given_schema is not None:
            schema = {key: each for key, each in self._given_schema.items() if key != "required"}
            if "properties" in schema:
                schema["properties"] = _recorded(self._parameters, schema["properties"])
            return schema
        return self._parameters.schema() if self._parameters else None

    def question(self, objection: str | None = None) -> dict[str, Any]:
        """The fields of its entry."""
        shown = _recorded(self._parameters, self.arguments)
        text = self.effect.question(self.tool, shown)
        text += f"\n\nThe last answer would not do: {objection}" if objection else ""
        fields: dict[str, Any] = {"question": clip(text, 20_000), "choices": APPROVAL}
        fields["tool"] = clip(self.tool)
        if shown != self.arguments:  # A resume must not give its yes to a call that looks alike.
            fields["fingerprint"] = digest(text, self.arguments)
        with contextlib.suppress(ValueError):  # No record could hold them.
            fields |= portable({"arguments": shown, "answer_schema": self._schema()})
        return fields | ({"continues": True} if self.effect.on_decline == "continue" else {})

    def decided(self, answer: RecordedAnswer) -> Approval:
        """Raises UsageError if its changes do not fit."""
        if answer.value != "yes":
            said = f" Their note: {answer.note}" if answer.note else ""
            text = Declined(f"A person declined this call of {self.tool}, so it did not run.{said}")
            text.note = answer.note
            return Approval(self.arguments, declined=text, was_asked=True)
        if not answer.changes:
            return Approval(self.arguments, was_asked=True)
        check_names(self.tool, self._schema(), answer.changes)
        changes = dict(answer.changes)
        if self._parameters is not None:
            changes = {name: self._parameters.value(name, each) for name, each in changes.items()}
        arguments = self.arguments | to_jsonable_python(changes, fallback=str)
        if why := self.effect.undo_misfit(_recorded(self._parameters, arguments)):
            raise UsageError(f"the undo of {self.tool} could not take them: {why}")
        return Approval(arguments, changes, was_asked=True)


async def ask_in_workflow(
    run: RunState, request: Request, given: Mapping[str, Any] | None = None
) -> Approval:
    if not request.effect.approve:
        return Approval(request.arguments)
    await run.enter()
    run.gated_calls[request.tool] += 1
    number = run.gated_calls[request.tool]
    was_asked = run.scheduler.recorded.was_asked(run.scopes.next_key, clip(request.tool), number)
    if not (request.is_needed(given) if was_asked is None else was_asked):
        return Approval(request.arguments)
    objection = None
    while True:
        fields: dict[str, Any] = {**request.question(objection), "call_number": number}
        text = fields.pop("question")
        answer = await QuestionWork(run, text, check=request.decided, **fields)
        if answer.value != "yes" and request.effect.on_decline == "cancel":
            raise declined(run, text, answer)
        try:
            return request.decided(answer)
        except UsageError as error:  # It was given before a resume, to other code.
            objection = str(error)
