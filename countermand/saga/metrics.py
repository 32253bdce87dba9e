"""Metrics, and the objective for cancel latency. Temporal's meter records nothing in a replay."""

from collections import deque
from datetime import timedelta

from temporalio import workflow

from countermand.model import entry_status, messages
from countermand.model.entry import Entry
from countermand.model.ledger import Ledger
from countermand.model.messages import Objective
from countermand.model.outcome import Timing
from countermand.model.values import Spend

objectives: dict[str, Objective] = {}
"""By task queue. Only the content of a run's last commands may depend on one: replay ignores it."""

# A caller's own word would make a new series each time.
_REASONS = {
    messages.CLIENT_REQUESTED,
    messages.BUDGET_EXCEEDED,
    messages.DEADLINE_EXCEEDED,
    messages.SUPERSEDED,
    messages.DEPENDENCY_FAILED,
    messages.DECLINED,
    messages.ORPHANED,
    messages.LIMIT_EXCEEDED,
}


_settled: deque[str] = deque(maxlen=1000)
"""The latest to settle. A run's last workflow task is done again if a signal came during it."""


def count(name: str, amount: int = 1, **labels: str) -> None:
    workflow.metric_meter().create_counter(f"countermand_{name}").add(amount, labels)


def time(name: str, seconds: float, **labels: str) -> None:
    histogram = workflow.metric_meter().create_histogram_timedelta(
        f"countermand_{name}", unit="duration"
    )
    histogram.record(timedelta(seconds=max(seconds, 0)), labels)


def missed(timing: Timing) -> list[str]:
    """The parts of the objective that a wind-down missed. They are logged and counted."""
    objective = objectives.get(workflow.info().task_queue) or Objective()
    pairs = {
        "stop": (timing.stop_ms, objective.stop),
        "settle": (timing.settle_ms, objective.settle),
    }
    parts = []
    for part, (took, target) in pairs.items():
        if took is not None and target is not None and took > target * 1000:
            fields = {"objective": part, "took_ms": took, "target_ms": round(target * 1000)}
            if workflow.info().run_id not in _settled:
                workflow.logger.warning("the wind-down was too slow", extra={"fields": fields})
                count("objective_missed", objective=part)
            parts.append(part)
    return parts


def settled(ledger: Ledger, clean: bool, is_root: bool, spent_before: dict[str, Spend]) -> None:
    """Each workflow counts its own children, and only a root counts as a run."""
    if workflow.unsafe.is_replaying() or workflow.info().run_id in _settled:
        return
    _settled.append(workflow.info().run_id)
    root = ledger.root
    if is_root:
        count("runs_settled", state=str(root.verdict), clean=str(clean).lower())
    if is_root and root.reason and root.canceled_at and root.stopped_at and root.settled_at:
        if root.verdict == "canceled":
            count("cancels", reason=root.reason.code if root.reason.code in _REASONS else "other")
        time("stop_latency", root.stopped_at - root.canceled_at)
        time("settle_latency", root.settled_at - root.canceled_at)
    for entry in filter(ledger.owns, ledger.entries.values()):
        if entry.kind in ("agent", "delegation") and entry is not root:
            if entry_status.stop(entry) == "unconfirmed":
                count("unconfirmed_children", agent=entry.target)
            if entry.key in spent_before:
                _spent_since(entry, spent_before[entry.key])


def _spent_since(entry: Entry, before: Spend) -> None:
    now = entry.spend or Spend()
    if tokens := (now.tokens or 0) - (before.tokens or 0):
        count("tokens_after_cancel", tokens, agent=entry.target)
    if micro := round(((now.usd or 0) - (before.usd or 0)) * 1_000_000):
        count("microdollars_after_cancel", min(micro, 2**63 - 1), agent=entry.target)
