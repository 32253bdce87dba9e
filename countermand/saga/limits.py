"""Keeps count of what a run has under way and owes, so that it winds down while it has room to."""

from temporalio import workflow

from countermand.model import limits, names
from countermand.model.entry import ActionEntry, Entry, only
from countermand.model.ledger import Ledger
from countermand.saga import patches


class Limits:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger = ledger
        self.signals = 0
        self.updates = 0
        self._live: list[Entry] = []
        self._undos = 0

    def make_room(self, entry: Entry) -> bool:
        """Count one more live entry, if there is room for it."""
        if len(self._live) >= limits.LIVE:
            self._live = [each for each in self._live if each.live]
        if has_room := len(self._live) < limits.LIVE:
            self._live.append(entry)
            self._undos += isinstance(entry, ActionEntry) and entry.undo is not None
        return has_room

    def count_adopted(self, child: Entry) -> None:
        below = filter(self._ledger.owns, self._ledger.subtree(child))
        self._undos += sum(entry.undo is not None for entry in only(ActionEntry, below))

    def passed(self) -> str | None:
        info = workflow.info()
        self._live = [each for each in self._live if each.live]
        split = "; split the work into child delegations"
        # What is kept back is what the wind-down would add.
        events = info.get_current_history_length() + 8 * self._undos + 12 * len(self._live)
        if events > limits.HISTORY_EVENTS:
            return f"its history, with room to undo, passed {limits.HISTORY_EVENTS:,} events{split}"
        if info.get_current_history_size() > limits.HISTORY_BYTES:
            return f"its history passed {limits.HISTORY_BYTES // limits.MIB} MiB{split}"
        if self.signals + 2 * len(self._live) > limits.SIGNALS:
            return f"it has been sent nearly {limits.SIGNALS:,} signals{split}"
        if (
            self.updates >= limits.UPDATES
            and self._is_asking()
            and patches.is_on(names.UPDATES_PATCH)
        ):
            return f"it asks again after {limits.UPDATES:,} answers{split}"
        if self._ledger.weight > limits.OUTPUT_BYTES:
            return f"its output passed {limits.OUTPUT_BYTES // limits.MIB} MiB{split}"
        if self._ledger.heaviest > limits.SOURCE_BYTES:
            return f"the output of one source passed {limits.SOURCE_BYTES // limits.MIB} MiB"
        return None

    def _is_asking(self) -> bool:
        return any(entry.phase == "waiting" for entry in self._live)
