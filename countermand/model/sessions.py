"""The sessions of a run: which one a call or an undo uses, and for how long one is needed.

A server may keep state between calls, as a browser does. A run then has a session of its own with
it, which one worker holds. Each call's entry names its session, and so does the run's.
"""

from typing import TypeGuard

from countermand.model import names
from countermand.model.entry import ActionEntry, Entry, TaskEntry, only
from countermand.model.ledger import Ledger
from countermand.model.values import Session


def slot(agent: str, host: str | None) -> str:
    """A run has one session at a time for each of these."""
    return agent if host is None else f"{agent}/{host}"


def note(ledger: Ledger, entry: TaskEntry, session: Session) -> None:
    """Take in what a worker says of the session of this call."""
    home, name = ledger.home(entry), slot(entry.target, entry.host)
    known = home.sessions.get(name)
    if known is None or known.lost != (known.id == session.id):
        ledger.change(home, sessions=home.sessions | {name: session})
    if not session.lost:
        ledger.change(entry, session=session)


def inherit(ledger: Ledger, call: TaskEntry) -> None:
    """For a call that is reused. The next may count on what it left in a session that has ended."""
    if call.session is None or call.session.is_only_read or call.declared == "read_only":
        return
    if slot(call.target, call.host) not in ledger.root.sessions:
        note(ledger, call, call.session)


def for_undo(ledger: Ledger, entry: ActionEntry) -> dict[str, Session]:
    """By slot, the session that the undo of `entry` may use with each agent that needs one.

    A call's undo has the call's. Nothing says which calls another undo reverses, so it has the one
    session of its delegation and all below that. It opens one only where the tree has had none.
    """
    own = {slot(entry.target, entry.host): _session_of(entry)} if _is_a_call(entry) else {}
    if entry.undo == names.FANOUT_UNDO or not (agents := agents_called(ledger)):
        return own
    calls = list(filter(_may_hold_work, ledger.subtree(ledger.home(entry))))
    return {slot(agent, entry.host): _only(agent, entry.host, calls) for agent in agents} | own


def agents_called(ledger: Ledger) -> list[str]:
    """Those that may hold work of the run's tree in a session, as far as the run knows."""
    around = {agent for agent, each in ledger.root.sessions.items() if each.is_unclear}
    return sorted(around | {e.target for e in ledger.every(TaskEntry) if _may_hold_work(e)})


def unclear(agent: str) -> Session:
    return Session(id=agent, lost=True, is_unclear=True)


def _only(agent: str, host: str | None, calls: list[TaskEntry]) -> Session:
    made = [each for each in calls if each.target == agent and host in (None, each.host)]
    found = list({session.id: session for session in map(_session_of, made)}.values())
    return found[0] if len(found) == 1 else unclear(agent)


def _is_a_call(entry: Entry) -> TypeGuard[TaskEntry]:
    return isinstance(entry, TaskEntry) and entry.protocol == "mcp"


def _may_hold_work(entry: Entry) -> TypeGuard[TaskEntry]:
    return _is_a_call(entry) and entry.phase not in ("queued", "unsent")


def _session_of(call: TaskEntry) -> Session:
    """If it had one that was never named, nobody can find it."""
    return call.session or Session(id=call.key, lost=True)


def users(ledger: Ledger, session: Session) -> list[TaskEntry]:
    """The calls in a session that would suffer if it were ended now."""
    root = ledger.root
    goes_on = root.live and root.reason is None
    may_undo = goes_on or (session.is_adoptable and root.committed is None)

    def is_user(call: TaskEntry) -> bool:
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


def not_undone(ledger: Ledger, id: str) -> list[ActionEntry]:
    """The entries whose undo may yet use the session. An activity can, through `send_undo`."""
    calls = _calls(ledger, id)
    beside = ledger.subtree(ledger.home(calls[0])) if calls else []
    activities = [each for each in only(ActionEntry, beside) if each.undo != names.FANOUT_UNDO]
    return list(filter(_lacks_undo, [*calls, *activities]))


def _lacks_undo(entry: ActionEntry) -> bool:
    is_moot = (
        entry.refused or entry.is_kept or entry.phase == "unsent" or entry.resolved is not None
    )
    return entry.undo is not None and entry.undo_state != "done" and not is_moot


def _calls(ledger: Ledger, id: str) -> list[TaskEntry]:
    tasks = only(TaskEntry, ledger.entries.values())
    return [each for each in tasks if each.session and each.session.id == id]
