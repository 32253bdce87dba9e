"""Gives each send of a run its session, and stops a call for good once its session can go.

The run cannot tell which agents keep sessions, so every send names one. An agent that keeps none
takes no notice, and reports none.
"""

from typing import Any

from temporalio import workflow

from countermand.model import names, sessions
from countermand.model.calls import SessionUse
from countermand.model.entry import TaskEntry
from countermand.model.values import Session
from countermand.saga.scheduler import Scheduler


class Sessions:
    def __init__(self, loop: Scheduler) -> None:
        self._loop = loop
        self._ledger = loop.ledger
        self._opening: dict[str, tuple[Session, list[TaskEntry]]] = {}
        """By slot: the latest session that was to be opened, and the sends that could open it."""
        self._deferred: dict[str, TaskEntry] = {}
        self._asked_again: set[str] = set()
        """Their own undos have no claim on the session, or two could keep each other going."""
        lent = workflow.memo_value(names.SESSIONS, None) or {}
        self._lent = {slot: Session.model_validate(each) for slot, each in lent.items()}
        link = workflow.memo_value(names.LINK, None) or {}
        self._is_adoptable = bool(link.get("adopt"))

    def for_sends(self, entries: list[TaskEntry]) -> dict[str, dict[str, Any]]:
        """By key, the fields of the calls. Those with one slot go to one worker together."""
        slots: dict[str, list[TaskEntry]] = {}
        for entry in entries:
            slots.setdefault(sessions.slot(entry.target, entry.host), []).append(entry)
        fields: dict[str, dict[str, Any]] = {}
        for slot, sends in slots.items():
            session, use = self._session(slot, sends)
            fields |= {each.key: {"session": session, "session_use": use} for each in sends}
        return fields

    def for_stops(self, entries: list[TaskEntry]) -> dict[str, dict[str, Any]]:
        users: dict[str, list[TaskEntry]] = {}
        fields = {}
        for entry in entries:
            latest = self._ledger.root.sessions.get(sessions.slot(entry.target, entry.host))
            if (session := entry.session or latest) is not None:
                if session.id not in users:
                    users[session.id] = self._users(session)
                is_needed = any(each is not entry for each in users[session.id])
                fields[entry.key] = {"keeps_session": is_needed}
        return fields

    def defer(self, entry: TaskEntry) -> None:
        """It has been told, and only the end of its session would show that it has stopped."""
        if entry.key not in self._asked_again:
            self._deferred[entry.key] = entry
        self._ledger.change(entry, overdue=True)

    def review(self) -> None:
        for entry in list(self._deferred.values()):
            if entry.live and entry.session and self._users(entry.session):
                continue
            del self._deferred[entry.key]
            if entry.live and entry.session:
                self._asked_again.add(entry.key)
                self._ledger.change(entry, told=False, stop_by=workflow.time() + self._loop.grace)

    def _users(self, session: Session) -> list[TaskEntry]:
        found = sessions.users(self._ledger, session)
        return [each for each in found if each.key not in self._asked_again]

    def _session(self, slot: str, sends: list[TaskEntry]) -> tuple[Session, SessionUse]:
        if slot in self._lent:
            return self._lent[slot], "undo"
        if (known := self._ledger.root.sessions.get(slot)) and not known.lost:
            return known, "continue"
        session, earlier = self._opening.get(slot, (None, []))
        ours = {each.key for each in sends}
        if session and any(_is_unheard(each) for each in earlier if each.key not in ours):
            return session, "join"
        session = Session(id=f"{sends[0].key}-{sends[0].turn}", is_adoptable=self._is_adoptable)
        self._opening[slot] = session, sends
        return session, "open"


def _is_unheard(send: TaskEntry) -> bool:
    return send.phase == "starting" and send.watched
