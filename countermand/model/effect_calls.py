"""Calls of `@effect` functions inside a step, as the step's worker tells its run of them.

Each call is an entry below the step. Its signal is in history before the function runs, so even a
run that is terminated at that moment has it.
"""

import hashlib
import json
from typing import Any, Literal

from pydantic import Field

from countermand.model import entry_status
from countermand.model.entry import ActionEntry, Entry, StepEntry, entry_of, only
from countermand.model.ledger import Ledger
from countermand.model.reports import note_overruns
from countermand.model.transcript import Chunk
from countermand.model.values import Part, Record, with_sorted_sets

_LEAVES_NOTHING = ("none", "undone", "resolved")


class End(Record):
    phase: Literal["completed", "failed", "unsent"]
    result: Any = None
    error: str | None = None
    """With `completed`: why its caller never got the result."""
    error_at: str | None = None
    is_exact: bool = False
    """The function's return type makes of `result` just what it returned, so it can be reused."""


class EffectCall(Record):
    """With no `key`, this says only that the attempt has begun."""

    step: str
    attempt: float
    """When the attempt began, by Temporal's clock. A reset repeats an attempt's number."""
    key: str | None = None
    entry: dict[str, Any] = Field(default_factory=dict)
    """The fields of the call's entry, or of its question's, if it is about to begin."""
    end: End | None = None
    asks_first: bool = False
    """In a query: may this call run?"""


class Standing(Record):
    """The run's answer to a worker that waits for an undo, or for a person."""

    is_cancelled: bool = False
    is_busy: bool = False
    left: str | None = None
    """What may have acted, and has not been undone."""
    is_queued: bool = False
    """The call has asked first, and must wait."""
    end: End | None = None
    """It must not run, for this is how it ends."""
    answer: dict[str, Any] | None = None
    """Of a question."""


def fields_of(ledger: Ledger, call: EffectCall) -> tuple[Entry, dict[str, Any]] | None:
    """The parent and the fields of the entry that this call begins, if it begins one."""
    step = ledger.get(StepEntry, call.step)
    if step is None or not call.entry or call.key in ledger.entries:
        return None
    fields = {**call.entry, "key": call.key, "attempt": call.attempt, "host": step.host}
    if fields["kind"] == "step":
        fields["timeout"] = step.timeout
    return ledger.entries.get(fields.pop("parent", None), step), fields


def take_end(ledger: Ledger, call: EffectCall) -> None:
    if (end := call.end) is None or (entry := ledger.entries.get(call.key or "")) is None:
        return
    if ledger.move(entry, end.phase, error=end.error, error_at=end.error_at):
        if end.phase == "completed" and isinstance(entry, StepEntry):
            keep_result(ledger, entry, end.result)
    elif entry.phase == "completed":  # Its caller has given it up since.
        ledger.change(entry, error=entry.error or end.error)
    elif (
        isinstance(entry, StepEntry)
        and (entry.unseen or entry.phase == "canceled")
        and end.phase != "unsent"
    ):
        # It was taken for lost, so its undo may have come first.
        note_overruns(ledger, entry, {"late": True})
        ledger.change(entry, result=end.result if entry.undo else None)


def keep_result(ledger: Ledger, step: StepEntry, result: Any) -> None:
    """For its undo, or as the record of what cannot be undone."""
    if step.undo is not None:
        ledger.change(step, result=result)
    elif step.is_irreversible:
        ledger.publish(step, Chunk(id=step.name, parts=[Part(data=result)], complete=True))


def take_unseen(ledger: Ledger, call: EffectCall) -> None:
    """Apply a call that is in a run's history, and that the run closed without seeing."""
    if found := fields_of(ledger, call):
        parent, fields = found
        entry, others = (
            entry_of({**fields, "parent": parent.key, "owner": parent.owner}),
            ledger.entries,
        )
        entry.order = (max(each.order[0] for each in others.values() if each.order) + 1,)
        taken, number = {each.name for each in others.values()}, 1
        while entry.name in taken:
            entry.name = f"{fields['name']}-{(number := number + 1)}"
        ledger.add(entry)
    take_end(ledger, call)


def standing(ledger: Ledger, call: EffectCall) -> Standing:
    """Of the call with this key, or else of all the calls of earlier attempts."""
    step, entry = ledger.entries.get(call.step), ledger.entries.get(call.key or call.step)
    if step is None or entry is None:
        return Standing(is_cancelled=True)
    is_cancelled = step.reason is not None or not step.live
    if entry.kind == "question":
        is_open = entry.live or entry.phase == "queued"
        is_cancelled |= entry.reason is not None
        return Standing(is_cancelled=is_cancelled, is_busy=is_open, answer=entry.result)
    if call.key is not None and call.asks_first:
        end = None
        if entry.reused or entry.phase == "unsent":
            phase: Literal["completed", "unsent"] = "completed" if entry.reused else "unsent"
            end = End(phase=phase, result=entry.result, error=entry.error)
        return Standing(is_cancelled=is_cancelled, is_queued=entry.phase == "queued", end=end)
    entries = ledger.subtree(entry)
    if call.key is None:
        entries = [each for each in entries[1:] if (each.attempt or 0) < call.attempt]
    left = next(filter(may_have_acted, only(StepEntry, entries)), None)
    effect = left and entry_status.effect(left)
    if left and left.declared == "undeclared" and left is not entry:
        effect = "unknown"  # As it will, once what is around it has failed.
    return Standing(
        is_cancelled=is_cancelled,
        is_busy=any(each.reason is None or ledger.is_unwinding(each) for each in entries),
        left=f"{left.name} reads {effect}" if left else None,
    )


def may_have_acted(entry: ActionEntry) -> bool:
    return entry_status.effect(entry) not in _LEAVES_NOTHING


def digest(name: str, arguments: Any) -> str:
    return hashlib.sha256(json.dumps([name, arguments], sort_keys=True).encode()).hexdigest()[:16]


def fingerprint_if_unordered(argument: Any) -> dict[str, str]:
    """For an entry whose argument history would show in an order that a resume may not repeat."""
    ordered = with_sorted_sets(argument)
    return {} if ordered is None else {"fingerprint": digest("", ordered)}


def refusal(name: str, left: str) -> str:
    return (
        f"{name} was not run: an earlier call with the same arguments failed, and may have acted "
        f"({left})"
    )
