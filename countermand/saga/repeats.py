"""Keeps a tool's call that failed, and may have acted, from being made again before its undo."""

from typing import Any

from countermand.model import effect_calls, entry_status
from countermand.model.entry import Entry
from countermand.model.errors import UsageError
from countermand.model.ledger import Ledger


class Repeats:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self._calls: dict[str, list[Entry]] = {}
        self._seen = 0

    def admit(self, name: str, arguments: Any) -> str:
        """The digest for the entry of this call. Raises if it may not be made."""
        for entry in list(self._ledger.entries.values())[self._seen :]:
            if entry.digest is not None:
                self._calls.setdefault(entry.digest, []).append(entry)
        self._seen = len(self._ledger.entries)
        digest = effect_calls.digest(name, arguments)
        for earlier in self._calls.get(digest, ()):
            if earlier.error is not None and effect_calls.may_have_acted(earlier):
                left = f"{earlier.name} reads {entry_status.effect(earlier)}"
                raise UsageError(effect_calls.refusal(name, left))
        return digest
