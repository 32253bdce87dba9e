"""Once all is calm, a run may stay unclean only for a cause that needs a person."""

from collections.abc import Iterator

from dev.chaos.checker.evidence import Json, items, node_at

_UNCLEAN = ("running", "unknown", "undo-due", "undoing", "undo-failed", "undo-held")
_CAUSES = {
    "send lost": "a send was lost, and no look-up found it",
    "its message was sent again": "a message was sent twice",
    "its answer": "the reply to an answer was lost",
    "it was terminated, so": "a plain child workflow was terminated",
    "was not seen to end": "an attempt was not seen to end",
}


def causes(outcome: Json, lost: set[str], is_old: bool) -> set[str]:
    found = {cause for path, item in items(outcome) if (cause := _cause(path, item, lost, is_old))}
    effects = {item.get("effect") for _, item in items(outcome)}
    # Its letter is the one step that comes after a commit.
    return found | (
        {"it failed after its commit"} if {"irreversible", "undo-held"} <= effects else set()
    )


def _cause(path: str, item: Json, lost: set[str], is_old: bool) -> str | None:
    if item.get("clean"):
        return None
    if item.get("stop") == "unconfirmed" and item["task_id"] in lost:
        return "an agent forgot its task"
    name = node_at(path)
    # An agent's step is overdue for as long as one of its calls is.
    is_agents = name.endswith(".act") and any(each.startswith(name[:-3]) for each in lost)
    detail = item.get("detail") or ""
    has_died = name in lost or is_agents or detail.startswith("WorkerShutdown")
    if has_died and "still running past its time" in detail:
        return "a worker died while its thread was overdue"
    # Its history does not say whether the error was one to retry.
    if is_old and item.get("effect") == "undo-failed" and "tries it again" not in detail:
        return "an undo failed before the upgrade"
    if item.get("effect") == "unknown" and item["name"].startswith(("letter", "mail")):
        return "an irreversible step failed"
    if item.get("kind") not in ("branch", "delegation"):
        return next((c for words, c in _CAUSES.items() if words in detail), None)
    return None


def unfinished(outcome: Json, lost: set[str], is_old: bool) -> Iterator[str]:
    """What the follow-up should have finished by itself."""
    if outcome["clean"]:
        return
    excused = bool(causes(outcome, lost, is_old))
    for path, item in items(outcome):
        is_task = item.get("kind") not in (None, "branch", "delegation")
        if _cause(path, item, lost, is_old):
            continue
        if is_task and item["stop"] == "unconfirmed":
            yield f"{path} is still unconfirmed: {item['detail']}"
        elif item.get("effect") in _UNCLEAN and item["effect"] != "undo-held":
            yield f"{path} is still {item['effect']}: {item.get('detail')}"
    if not excused:
        yield "it is still not clean, and nothing in it needs a person"
