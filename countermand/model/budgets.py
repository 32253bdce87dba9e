"""Says where a run's budget cannot do its job.

Nothing in ACP obliges an agent to say what it spends while it works. Claude gives its cost as its
turn ends, and Codex gives only tokens, and only then.
"""

from countermand.model.entry import TaskEntry
from countermand.model.ledger import Ledger


def budget_warning(ledger: Ledger, entry: TaskEntry) -> str | None:
    budget = ledger.root.budget
    if budget is None or entry.protocol != "acp" or entry.phase in ("queued", "unsent"):
        return None
    reported = entry.spend.plain() if entry.spend else {}
    missing = " or ".join(unit for unit in budget.plain() if unit not in reported)
    name = ledger.path(entry)
    if missing and entry.live:
        return (
            f"the budget may not stop {name}: an ACP agent may report its spend only when its "
            "turn ends; a timeout or a deadline does limit it"
        )
    if missing:
        return f"the budget did not cover {name}: it reported no spend in {missing}"
    if entry.phase == "completed" and entry.spend and budget.overshoot(entry.spend):
        return f"the budget did not stop {name}: its turn had ended when its spend was known"
    return None
