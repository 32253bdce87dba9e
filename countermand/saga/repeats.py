"""Keeps a tool's call that failed, and may have acted, from being made again before its undo."""

from itertools import islice
from typing import Any

from countermand.model import effect_calls, entry_status
from countermand.model.entry import ActionEntry, only
from countermand.model.errors import UsageError
from countermand.model.ledger import Ledger


class Repeats:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._calls: list[ActionEntry] = []
        """Those that have failed, or may yet."""
        self._seen = 0

    def standing(self) -> dict[str, str]:
        """By digest, what is left of each such call."""
        entries = self._ledger.entries
        new = islice(reversed(entries.values()), len(entries) - self._seen)
        calls, self._seen = [*self._calls, *only(ActionEntry, new)], len(entries)
        self._calls = [
            call
            for call in calls
            if call.digest
            and (not call.decided or (call.error and effect_calls.may_have_acted(call)))
        ]
        return {
            str(call.digest): f"{call.name} reads {entry_status.effect(call)}"
            for call in self._calls
            if call.error is not None and not _is_undone_by_itself(call)
        }

    def admit(self, name: str, arguments: Any) -> str:
        """The digest for the entry of this call. Raises if it may not be made."""
        digest = effect_calls.digest(name, arguments)
        if left := self.standing().get(digest):
            raise UsageError(effect_calls.refusal(name, left))
        return digest


def _is_undone_by_itself(call: ActionEntry) -> bool:
    """An MCP call with an undo is barred only by an error that leaves its effect unknown."""
    return call.kind == "agent" and call.undo is not None and not (call.refused and call.unclean)
