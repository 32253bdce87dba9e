"""Which question an answer is for, and whether it is an answer that the question takes."""

from typing import Any

from countermand.model.entry import Askable, TaskEntry, only
from countermand.model.errors import UsageError, clip
from countermand.model.ledger import Ledger
from countermand.model.outcome import open_questions

APPROVAL = ["yes", "no"]
_SYNONYMS = {
    **dict.fromkeys(("y", "true", "ok", "approve", "approved"), "yes"),
    **dict.fromkeys(("n", "false", "deny", "decline", "declined", "reject"), "no"),
}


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


def choose(entry: Askable, value: Any) -> Any:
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
