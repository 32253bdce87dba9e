"""A run's questions as forms, and which of them only a person may answer."""

import shlex
from typing import Any

from countermand.model.outcome import Outcome, Question, walk

REFUSALS = ("decline", "deny", "reject", "no")
"""The surest first: in an agent's form, `no` may be a value, as to "Keep the backups?"."""
_ASSENTS = ("yes", "ok", "true", "accept", "allow", "approve", "confirm")


def form_schema(choices: list[str], **field: str) -> dict[str, Any]:
    """Even an approval has a field, because some hosts accept an empty form without asking."""
    answer = {"type": "string", **field} | ({"enum": choices} if choices else {})
    return {"type": "object", "properties": {"answer": answer}, "required": ["answer"]}


def answer_command(run: str, question: str) -> str:
    return shlex.join(["countermand", "answer", run, "ANSWER", "--to", question])


def refusal_of(question: Question) -> str | None:
    """The choice that refuses it, if it has one."""
    choices = {each.casefold(): each for each in question.choices}
    return next((choices[word] for word in REFUSALS if word in choices), None)


def is_for_a_person(question: Question, outcome: Outcome) -> bool:
    """Whether an answer could approve something. Any of an agent's could, whatever its shape."""
    is_an_agents = any(path == question.name for path, _ in walk(outcome))
    return is_an_agents or any(each.casefold() in REFUSALS + _ASSENTS for each in question.choices)
