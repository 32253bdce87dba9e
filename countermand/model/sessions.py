"""The sessions of a run: which one a call or an undo uses, and for how long one is needed.

A server may keep state between calls, as a browser does. A run then has a session of its own with
it, which one worker holds. Each call's entry names its session, and so does the run's.
"""

from countermand.model import names
from countermand.model.entry import Entry
from countermand.model.ledger import Ledger
from countermand.model.values import Session


def slot(agent: str, host: str | None) -> str:
    """A run has one session at a time for each of these."""
    return agent if host is None else f"{agent}/{host}"


def note(ledger: Ledger, entry: Entry, session: Session) -> None:
    """Take in what a worker says of the session of this call."""
    home, name = _home(ledger, entry), slot(entry.target, entry.host)
    known = home.sessions.get(name)
    if known is None or known.lost != (known.id == session.id):
        ledger.change(home, sessions=home.sessions | {name: session})
    if not session.lost:
        ledger.change(entry, session=session)


def for_undo(ledger: Ledger, entry: Entry) -> dict[str, Session]:
    """By slot: the call's own session, and the others of the run that made it."""
    own = {slot(entry.target, entry.host): entry.session} if entry.session else {}
    if entry.protocol == "mcp" and not own:  # If it had a session, nobody can find it.
        own = {slot(entry.target, entry.host): Session(id=entry.key, lost=True)}
    latest = _home(ledger, entry).sessions
    return {name: _as_of(ledger, entry, name, each) for name, each in latest.items()} | own


def _as_of(ledger: Ledger, entry: Entry, name: str, latest: Session) -> Session:
    """Work from before the latest session belongs to an earlier one, if there was one."""
    ids = [
        (each.order, each.session.id)
        for each in ledger.entries.values()
        if each.session and each.owner == entry.owner and slot(each.target, each.host) == name
    ]
    is_reopened = any(id != latest.id for _, id in ids)
    is_later = all(order > entry.order for order, id in ids if id == latest.id)
    return Session(id=entry.key, lost=True) if is_reopened and is_later else latest


def users(ledger: Ledger, session: Session) -> list[Entry]:
    """The calls in a session that would suffer if it were ended now."""
    root = ledger.root
    goes_on = root.live and root.reason is None
    may_undo = goes_on or (session.is_adoptable and root.committed is None)

    def is_user(call: Entry) -> bool:
        if call.live:
            is_let_be = call.reason is None or call.on_cancel != "cancel"
            return is_let_be or (call.undo is not None and not call.overdue)
        if call.reason is None:
            return goes_on or (may_undo and _lacks_undo(call))
        if call.undo_state == "held":  # An orphan's are, until its follow-up comes to them.
            stays_so = call.wait_for_clean or call.behind_commit or root.committed is not None
            return _lacks_undo(call) and not (stays_so or root.superseded_by)
        return _lacks_undo(call) and (call.undo_state in (None, "running") or call.undo_retry)

    return [each for each in _calls(ledger, session.id) if is_user(each)]


def not_undone(ledger: Ledger, id: str) -> list[Entry]:
    """The entries whose undo may yet use the session. An activity can, through `send_undo`."""
    calls = _calls(ledger, id)
    beside = ledger.subtree(_home(ledger, calls[0])) if calls else []
    activities = [each for each in beside if each.undo != names.FANOUT_UNDO]
    return list(filter(_lacks_undo, calls + activities))


def _lacks_undo(entry: Entry) -> bool:
    is_moot = entry.refused or entry.phase == "unsent" or entry.resolved is not None
    return entry.undo is not None and entry.undo_state != "done" and not is_moot


def _calls(ledger: Ledger, id: str) -> list[Entry]:
    return [each for each in ledger.entries.values() if each.session and each.session.id == id]


def _home(ledger: Ledger, entry: Entry) -> Entry:
    return next(above for above in ledger.ancestors(entry) if above.kind == "delegation")
