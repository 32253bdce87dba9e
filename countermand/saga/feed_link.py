"""A run's side of the feed: whose cancel reaches its work, and when it writes an entry itself."""

from typing import TYPE_CHECKING

from temporalio import workflow

from countermand.model import names
from countermand.model.bulk import RootRun
from countermand.model.entry import Entry
from countermand.model.feed import Ancestor, FeedEntry, Lineage
from countermand.saga import legacy

if TYPE_CHECKING:
    from countermand.saga.state import RunState


def lineage(run: "RunState", work: Entry | None = None) -> Lineage:
    """That of work which the run starts now."""
    info, options = workflow.info(), run.options
    above = (run.link and run.link.lineage) or Lineage(
        root=RootRun(
            id="" if run.link else info.workflow_id,  # A parent under 0.1.0 did not name the root.
            delegation=info.workflow_type,
            started=info.workflow_start_time.timestamp(),
            principal=options.principal,
            labels=options.labels,
        )
    )
    if run.root.committed is not None or (work is not None and work.on_cancel != "cancel"):
        return Lineage(root=above.root)
    own = Ancestor(run=info.workflow_id, execution=info.run_id, grace=run.grace)
    return Lineage(root=above.root, runs=[*above.runs, own])


def write_to_feed(run: "RunState") -> int:
    """The signal leaves in the transaction that records the wind-down. Nothing waits for it.

    The run's own agents are told as quickly by its stop, so only a tree needs an entry.
    """
    root = run.root
    has_tree = any(
        entry.kind == "delegation" and entry.live and entry.on_cancel == "cancel"
        for entry in run.ledger.subtree(root)[1:]
    )
    if run.in_feed or not has_tree or not legacy.is_current():
        return 0
    assert root.reason is not None
    run.in_feed = True
    entry = FeedEntry(reason=root.reason, execution=workflow.info().run_id, stop_by=root.stop_by)
    feed = workflow.get_external_workflow_handle(names.feed_id(run.task_queue))
    run.follow(feed.signal(names.FEED_ENTRY, entry.plain()))
    return 1000
