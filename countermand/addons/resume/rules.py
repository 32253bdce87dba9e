"""What a run inherits from the one that it resumes, and which of that a new call may claim.

The inherited work goes under a branch of its own, with new keys. A call that claims some of it gets
a copy, and the original then reads as never sent. The branch is an ordinary one, so whatever is
left in it is undone when it, or the whole run, is abandoned.
"""

import contextlib
import re
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from pydantic import Field

from countermand.model import journal, sessions
from countermand.model.comparisons import comparison_for
from countermand.model.decisions import is_reusable
from countermand.model.effect_calls import digest
from countermand.model.entry import (
    ActionEntry,
    AnyEntry,
    Askable,
    Entry,
    RunEntry,
    TaskEntry,
    entry_of,
    only,
)
from countermand.model.ledger import Ledger
from countermand.model.names import FANOUT_UNDO
from countermand.model.questions import APPROVAL
from countermand.model.transcript import Chunk
from countermand.model.values import Record, Spend

BRANCH = "before-resume"
_FROM_HISTORY = "arguments:"
_UNDO = {
    "undo",
    "undo_timeout",
    "undo_attempts",
    "wait_for_clean",
    "independent",
    "input",
    "result",
}
_OF_A_RESULT = {
    *("host", "cwd", "protocol", "task_id", "context_id", "session", "fingerprint", "origin"),
    *("verdict", "settled_at", "committed", "spend"),
}
_CARRIED = {
    *("kind", "name", "target", "phase", "error", "resolved", "attempt", "raw", "function"),
    *("declared", "digest", "result_key", "input_lost", "result_lost", "undo_state", "refused"),
    *("question", "choices", "conversation", "resumed_conversation", "adopt"),
    *("tool", "arguments", "answer_schema", "continues"),
    *_UNDO,
    *_OF_A_RESULT,
}


class Inheritance(Record):
    entries: list[AnyEntry] = Field(default_factory=list)
    """Parents first. One with no `parent` is at the top, and one with no `owner` is the heir's."""
    output: dict[str, list[Chunk]] = Field(default_factory=dict)
    results: dict[str, str] = Field(default_factory=dict)
    """By `origin`, in base64: the payloads that activities and child delegations returned."""
    elsewhere: list[AnyEntry] = Field(default_factory=list)
    """For a child delegation: the irreversible work of the rest of the tree."""
    spend: Spend | None = None
    said_spent: Spend = Field(default_factory=Spend)
    """The part of it that code gave to `saga.spend`, and will give again as it passes by."""
    lost: str | None = None


def fingerprint(entry: Entry, arguments: list[Any] | None) -> str | None:
    """The same for two calls with the same argument. None if that is not known."""
    if entry.kind == "question" and isinstance(entry, Askable):
        answer_type = [entry.answer_schema] if entry.answer_schema and not entry.tool else []
        return entry.fingerprint or digest("", [entry.question, entry.choices, *answer_type])
    if entry.attempt is not None and isinstance(entry, ActionEntry):
        return entry.digest
    if entry.fingerprint is not None or arguments is None:
        return entry.fingerprint
    if isinstance(entry, ActionEntry) and (comparison := comparison_for(entry.target)):
        with contextlib.suppress(Exception):  # Arguments of another shape are compared whole.
            occasion = None if entry.is_irreversible else comparison.occasion
            arguments = [comparison.by(arguments), occasion and occasion(arguments)]
    return _FROM_HISTORY + digest("", arguments)


def has_occasion(entry: Entry) -> bool:
    """Whether its fingerprint says which call it is, so that the number in its name need not."""
    comparison = comparison_for(entry.target) if entry.kind == "step" else None
    return comparison is not None and comparison.occasion is not None


# What is inherited.


def bequeath(old: Ledger, top: Entry) -> Inheritance:
    """All below `top` that a new call could want, or that has yet to be undone."""
    below = old.subtree(top)[1:]
    for entry in below if top.claimed else ():
        entry.phase, entry.claimed = entry.claimed or entry.phase, None
    wanted = set[str | None]()
    for entry in reversed(below):
        if entry.key in wanted or _counts(entry):
            wanted |= {entry.key, entry.parent}
    result = Inheritance()
    for entry in (each for each in below if each.key in wanted and each.kind != "group"):
        parent = next(above for above in old.ancestors(entry) if above.kind != "group")
        place = {"key": entry.key, "order": entry.order, "origin": entry.origin or entry.key}
        place |= {"parent": parent.key} if parent is not top else {}
        place |= {} if old.owns(entry) else {"owner": entry.owner}
        result.entries.append(entry_of(fields_of(entry) | place))
        if is_reusable(entry) and (chunks := old.transcript(entry).chunks()):
            result.output[entry.key] = chunks
    return result


def _counts(entry: Entry) -> bool:
    if entry.phase == "unsent" or entry.kind in ("branch", "group"):
        return False
    if entry.kind == "question" and entry.is_inherited:
        return False  # The person may have said otherwise since.
    is_final = isinstance(entry, ActionEntry) and entry.is_irreversible
    return is_final or is_reusable(entry) or is_cut_short(entry)


def is_cut_short(entry: Entry) -> bool:
    """Whether it is a task that its agent may be able to go on with."""
    return entry.kind == "agent" and entry.phase in ("canceled", "failed")


def is_whole(ledger: Ledger, entry: Entry) -> bool:
    """Whether its result still holds: nothing that it left standing has been undone.

    What a child delegation leaves standing passes to an owner above it, which need not be the root.
    """
    subtree = ledger.subtree(entry)
    within = {each.run_id for each in only(RunEntry, subtree)}
    below = [each for each in only(ActionEntry, subtree[1:]) if each.owner not in within]
    latest = {each.parent: each.attempt for each in sorted(below, key=lambda e: e.attempt or 0)}
    return not any(
        each.phase == "completed" and each.error is None and not is_reusable(each)
        for each in below
        if each.attempt == latest[each.parent] or each.attempt is None
    )


def fields_of(entry: Entry, names: set[str] = _CARRIED) -> dict[str, Any]:
    """For a copy. What it spent has been counted, so a copy says only whether that was known."""
    fields = entry.model_dump(include=names, exclude_defaults=True)
    return fields | ({"spend": Spend()} if "spend" in fields else {})


def branch_of(ledger: Ledger) -> Entry | None:
    return ledger.entries.get(f"{ledger.root.key}.{BRANCH}")


def take_over(ledger: Ledger, inheritance: Inheritance) -> Entry:
    root = ledger.root
    key = f"{root.key}.{BRANCH}"
    branch = Entry(key=key, parent=root.key, owner=root.owner, order=(0,), name=BRANCH, **holder())
    if inheritance.spend is not None:
        branch.spend = inheritance.spend
    ledger.add(branch)
    keys: dict[str | None, str] = {None: key}
    for number, entry in enumerate(inheritance.entries, 1):
        old_key, entry.key = entry.key, f"{root.key}.r{number}"
        keys[old_key], entry.parent = entry.key, keys[entry.parent]
        entry.owner, entry.order = entry.owner or root.owner, (0, *entry.order)
        ledger.add(entry)
        for chunk in inheritance.output.get(old_key, ()):
            ledger.publish(entry, chunk)
    if inheritance.lost is not None:
        journal.note_gap(ledger, inheritance.lost)
    return branch


def holder() -> dict[str, Any]:
    """The fields of a branch that holds inherited work."""
    return {"kind": "branch", "target": BRANCH, "phase": "completed", "origin": BRANCH}


# What may be claimed.


def path(ledger: Ledger, entry: Entry) -> str:
    """Where it was, or would have been, in a run that resumed nothing."""
    scopes = [each for each in ledger.ancestors(entry) if each.is_scope][:-1]
    found = "/".join(each.name for each in (*reversed(scopes), entry) if each.origin != BRANCH)
    return re.sub(r"-\d+$", "", found) if has_occasion(entry) else found


def is_same_work(old: Entry, new: Entry) -> bool:
    return not old.claimed and (old.kind, old.target) == (new.kind, new.target)


def may_be_reused(ledger: Ledger, old: Entry) -> bool:
    if isinstance(old, Askable) and old.kind == "question" and old.choices == APPROVAL:
        return is_reusable(old) and old.result["value"] == "yes"
    if isinstance(old, ActionEntry) and old.undo is not None and not ledger.owns(old):
        return False  # The new call's undo would be a second owner.
    return is_reusable(old) and (
        old.key not in ledger.entries or is_whole(ledger, ledger.entries[old.key])
    )


def irreversible(entries: Iterable[Entry]) -> list[ActionEntry]:
    """A copy of each, which stays as it is, whoever is handed the entry itself."""
    copies = {
        each.origin: entry_of(
            fields_of(each) | {"key": each.key, "phase": each.claimed or each.phase}
        )
        for each in only(ActionEntry, entries)
        if each.is_irreversible and (each.claimed or each.phase) != "unsent"
    }
    return only(ActionEntry, copies.values())


def is_spoken_for(ledger: Ledger, old: Entry) -> bool:
    """Whether a call has reused it, so that another with the same argument is a second one."""
    return any(each.reused and each.origin == old.origin for each in ledger.entries.values())


def said_spent(ledger: Ledger) -> Spend:
    scopes = (each for each in ledger.entries.values() if each.is_scope and not each.is_inherited)
    return Spend.total([each.spend for each in scopes if each.spend is not None])


def less(amount: Spend, part: Spend) -> Spend:
    usd, tokens = amount.usd, amount.tokens
    return Spend(
        usd=usd and max(usd - (part.usd or 0), Decimal(0)),
        tokens=tokens and max(tokens - (part.tokens or 0), 0),
    )


def may_repeat(old: ActionEntry, new: ActionEntry, mark: str | None) -> bool:
    """Whether `new`, whose fingerprint is `mark`, could do this irreversible thing again."""
    if old.digest is not None and old.digest == new.digest:
        return True
    if not is_same_work(old, new):
        return False
    was, now = old.fingerprint or "", mark or ""
    if was and was.startswith(_FROM_HISTORY) == now.startswith(_FROM_HISTORY):
        return was == now
    # Nothing says what it was given, as of a framework's tool under 0.2.0.
    return re.sub(r"-\d+$", "", old.name) == re.sub(r"-\d+$", "", new.name)


def reuse(ledger: Ledger, new: Entry, old: Entry) -> None:
    """It keeps its undo, for one that today's code names may fit only what today's code does."""
    names = _OF_A_RESULT
    if isinstance(old, ActionEntry) and isinstance(new, ActionEntry):
        is_a_message = old.undo == FANOUT_UNDO  # Its text is in the input.
        is_other = new.undo != old.undo or (is_a_message and new.input != old.input)
        if is_other and (old.undo is not None or old.is_irreversible):
            names = names | _UNDO | {"declared"}
        elif old.undo is not None:
            names = names | {"result"}
    fields = {name: getattr(old, name) for name in sorted(names & type(old).model_fields.keys())}
    # Undos go by the order in which things really happened.
    ledger.change(new, **fields, reused=True, order=old.order or new.order)
    if isinstance(new, TaskEntry):
        sessions.inherit(ledger, new)


def give_context(ledger: Ledger, new: TaskEntry, old: TaskEntry) -> None:
    if new.conversation in (None, old.conversation):
        conversation = old.conversation or old.resumed_conversation or old.step_key
        ledger.change(new, context_id=old.context_id, resumed_conversation=conversation)
    claim(ledger, [old])


def claim(ledger: Ledger, entries: Iterable[Entry]) -> None:
    for entry in entries:
        ledger.change(entry, claimed=entry.claimed or entry.phase, phase="unsent")


def hand_down(ledger: Ledger, child: RunEntry, old: RunEntry) -> None:
    """The child takes it over for itself. If it never starts, `Ledger.move` takes it back."""
    ledger.change(child, inherits=old.key)
    claim(ledger, ledger.subtree(old))
