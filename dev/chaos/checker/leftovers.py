"""Once all is calm, a run may stay unclean only for a cause that needs a person."""

from collections.abc import Iterator

from dev.chaos.checker.evidence import ANSWER, FILES, SESSION, STREAM, UNDONE, Json, items, node_at

_UNCLEAN = ("running", "unknown", "undo-due", "undoing", "undo-failed", "undo-held")
_HUNG_UP = "MCP does not say whether a cancelled tool has stopped"
_CAUSES = {
    "send lost": "a send was lost, and no look-up found it",
    "its message was sent again": "a message was sent twice",
    "its answer": "the reply to an answer was lost",
    "it was terminated, so": "a plain child workflow was terminated",
    "was not seen to end": "an attempt was not seen to end",
}


def causes(outcome: Json, lost: set[str], is_old: bool) -> set[str]:
    found = {cause for path, item in items(outcome) if (cause := _cause(path, item, lost, is_old))}
    if _has_lost_its_follow_up(outcome, lost):
        return {"the store lost the ledger of its follow-up"}
    effects = {item.get("effect") for _, item in items(outcome)}
    # Its letter is the one step that comes after a commit.
    return found | (
        {"it failed after its commit"} if {"irreversible", "undo-held"} <= effects else set()
    )


def _has_lost_its_follow_up(outcome: Json, lost: set[str]) -> bool:
    return FILES in lost and any("the follow-up of" in w for w in outcome.get("warnings") or ())


def _cause(path: str, item: Json, lost: set[str], is_old: bool) -> str | None:
    if item.get("clean"):
        return None
    if item.get("stop") == "unconfirmed" and item["task_id"] in lost:
        return "an agent forgot its task"
    name = node_at(path)
    # An agent's step is overdue for as long as one of its calls is.
    is_agents = name.endswith(".act") and any(each.startswith(name[:-3]) for each in lost)
    detail = item.get("detail") or ""
    if FILES in lost and (name == "lost-ledger" or "the store has lost its input" in detail):
        return "the store lost a value that an undo needs"
    if item.get("kind") == "mcp" and (cause := _of_an_mcp_call(name, item, lost)):
        return cause
    has_died = name in lost or is_agents or detail.startswith("WorkerShutdown")
    if has_died and "still running past its time" in detail:
        return "a worker died while its thread was overdue"
    # Its history does not say whether the error was one to retry.
    if is_old and item.get("effect") == "undo-failed" and "tries it again" not in detail:
        return "an undo failed before the upgrade"
    # The config under which it was made had no `undo_after_error`, so its id does not say it.
    is_unmarked = is_old and not (item.get("task_id") or "").startswith("undoable")
    if is_unmarked and item.get("effect") == "unknown" and "undo_after_error" in detail:
        return "an MCP call that was made before the upgrade gave no result"
    if item.get("effect") == "unknown" and item["name"].startswith(("letter", "mail")):
        return "an irreversible step failed"
    if item.get("kind") not in ("branch", "delegation"):
        return next((c for words, c in _CAUSES.items() if words in detail), None)
    return None


def _of_an_mcp_call(name: str, item: Json, lost: set[str]) -> str | None:
    detail = item["detail"] or ""
    # In the new era, to cancel is to hang up, even on an answer that is on its way.
    is_unanswered = ANSWER + name in lost or (STREAM + name in lost and _HUNG_UP in detail)
    if item["stop"] == "unconfirmed" and is_unanswered and "ConnectError" not in detail:
        return "an MCP call over HTTP got no answer"
    if item.get("effect") == "undo-failed" and SESSION + name in lost:
        return "an MCP session was lost before its undo"
    return None


def unfinished(outcome: Json, lost: set[str], is_old: bool) -> Iterator[str]:
    """What the follow-up should have finished by itself."""
    if outcome["clean"] or _has_lost_its_follow_up(outcome, lost):
        return
    excused = bool(causes(outcome, lost, is_old))
    has_gap = any(node_at(path) == "lost-ledger" for path, _ in items(outcome))
    for path, item in items(outcome):
        is_task = item.get("kind") not in (None, "branch", "delegation")
        is_forgotten = item.get("effect") == "undo-due" and UNDONE + node_at(path) in lost
        if _cause(path, item, lost, is_old) or (has_gap and is_forgotten):
            continue
        if is_task and item["stop"] == "unconfirmed":
            yield f"{path} is still unconfirmed: {item['detail']}"
        elif item.get("effect") in _UNCLEAN and item["effect"] != "undo-held":
            yield f"{path} is still {item['effect']}: {item.get('detail')}"
    if not excused:
        yield "it is still not clean, and nothing in it needs a person"
