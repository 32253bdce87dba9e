"""Which question an answer is for, and whether it is an answer that the question takes."""

from typing import Any, Literal, get_args

from pydantic import Field
from pydantic_core import from_json

from countermand.model.entry import Askable, TaskEntry, only
from countermand.model.errors import UsageError, clip
from countermand.model.ledger import Ledger
from countermand.model.messages import Answer
from countermand.model.outcome import open_questions
from countermand.model.values import portable

OnDecline = Literal["cancel", "continue"]

APPROVAL = ["yes", "no"]
_SYNONYMS = {
    **dict.fromkeys(("y", "true", "ok", "approve", "approved"), "yes"),
    **dict.fromkeys(("n", "false", "deny", "decline", "declined", "reject"), "no"),
}
_FULL_FORM = {"answer", "note", "arguments"}


class RecordedAnswer(Answer):
    """A question's result."""

    note: str | None = None
    changes: dict[str, Any] = Field(default_factory=dict)
    """With a yes: the arguments that differ from those of the call."""


def check_on_decline(given: object) -> None:
    if given not in get_args(OnDecline):
        raise UsageError(f"on_decline is 'cancel' or 'continue', not {clip(repr(given), 80)}")


def addressee(ledger: Ledger, to: str | None) -> Askable | None:
    """The open question called `to`, or the only one. None if an answer comes too late for it."""
    questions = open_questions(ledger)
    waiting = ", ".join(ledger.path(entry) for entry in questions)
    if ledger.root.reason is not None or ledger.root.verdict is not None:
        return None
    if to is not None:
        entry = ledger.find(to)
        if not isinstance(entry, Askable):
            raise UsageError(f"there is no question called {to!r}; open: {waiting or 'none'}")
        return entry if any(entry is question for question in questions) else None
    if len(questions) > 1:
        raise UsageError(f"several questions are open, so say which one this answers: {waiting}")
    if questions:
        return questions[0]
    asked = only(Askable, ledger.entries.values())
    if any(not isinstance(each, TaskEntry) or each.question or each.answered for each in asked):
        return None
    raise UsageError(f"{ledger.root.owner} has not asked anything yet")


def read(entry: Askable, value: Any, by: str | None = None) -> RecordedAnswer:
    """What `value` says to this question. Raises UsageError if that is nothing it takes."""
    if entry.kind != "question" or entry.choices != APPROVAL:
        return RecordedAnswer(value=_choose(entry, value), by=by)
    if isinstance(value, str) and value.lstrip().startswith("{"):
        try:
            value = portable(from_json(value, allow_inf_nan=False))
        except ValueError as error:
            raise UsageError(f"the answer to {entry.name} is not JSON: {error}") from None
    if not isinstance(value, dict):
        return RecordedAnswer(value=_choose(entry, value), by=by)
    full = _in_full(entry, value)
    word, note, changes = _choose(entry, full["answer"]), full.get("note"), full.get("arguments")
    if not isinstance(note, str | None) or not isinstance(changes, dict | None):
        raise UsageError('in an answer, "note" is text and "arguments" is an object')
    if word == "no" or changes is None:
        return RecordedAnswer(value=word, by=by, note=clip(note) if note else None)
    old = entry.arguments if isinstance(entry.arguments, dict) else {}
    changes = {k: v for k, v in changes.items() if k not in old or repr(old[k]) != repr(v)}
    if changes:
        check_names(entry.tool or entry.name, entry.answer_schema, changes)
    return RecordedAnswer(value=word, by=by, changes=changes)


def _in_full(entry: Askable, value: dict[str, Any]) -> dict[str, Any]:
    """A tool may have an argument called `answer` or `arguments`. Even then a no is a no."""
    own = (entry.answer_schema or {}).get("properties", {})
    if not value or value == {"arguments": {}}:
        raise UsageError(f"an empty object does not answer {entry.name}; give yes or no")
    if "answer" in value:
        word = str(value["answer"]).strip().casefold()
        is_meant = "answer" not in own or isinstance(value.get("arguments"), dict)
        if _SYNONYMS.get(word, word) == "no" or (is_meant and value.keys() <= _FULL_FORM):
            return value
    elif value.keys() == {"arguments"} and "arguments" not in own and value["arguments"]:
        return {"answer": "yes", **value}
    return {"answer": "yes", "arguments": value}


def check_names(tool: str, schema: dict[str, Any] | None, changes: dict[str, Any]) -> None:
    """A misspelt name would approve the old value, so a schema must say that it takes any."""
    if schema is None:
        raise UsageError(f"{tool} has no arguments that an answer can change; give yes or no")
    known = schema.get("properties", {})
    if (unknown := changes.keys() - known) and not schema.get("additionalProperties"):
        raise UsageError(
            f"{tool} has no argument {clip(repr(min(unknown, key=str)), 80)} "
            f"(it has: {', '.join(known) or 'none'})"
        )


def _choose(entry: Askable, value: Any) -> Any:
    """The answer, spelled as the question's choices spell it."""
    if not entry.choices or value in entry.choices:
        return value
    word = str(value).strip().casefold()
    for wanted in (word, _SYNONYMS.get(word)):
        for choice in entry.choices:
            if choice.casefold() == wanted:
                return choice
    raise UsageError(
        f"{clip(repr(value), 80)} does not answer {entry.name}; give one of: "
        + ", ".join(entry.choices)
    )
