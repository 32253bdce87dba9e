"""A run's side of the feed: whose cancel reaches its work, and when it writes an entry itself."""

from temporalio import workflow

from countermand.model import names
from countermand.model.bulk import RootRun
from countermand.model.entry import Entry
from countermand.model.feed import Ancestor, FeedEntry, Lineage
from countermand.model.messages import Link, Options
from countermand.saga import continuation, patches
from countermand.saga.scheduler import Scheduler


class FeedLink:
    def __init__(self, loop: Scheduler, link: Link | None, options: Options) -> None:
        info = workflow.info()
        self._loop = loop
        self._above = (link and link.lineage) or Lineage(
            root=RootRun(
                id="" if link else info.workflow_id,  # A parent under 0.1.0 did not name the root.
                delegation=info.workflow_type,
                started=continuation.first_start(),
                principal=options.principal,
                labels=options.labels,
            )
        )
        self.root = self._above.root
        self.has_entry = False
        """The feed has an entry that covers all the run's work."""
        self._interrupted: list[Entry] = []

    def lineage(self, work: Entry | None) -> Lineage:
        info, committed = workflow.info(), self._loop.ledger.root.committed is not None
        if committed or (work is not None and work.on_cancel != "cancel"):
            return Lineage(root=self.root)
        own = Ancestor(run=info.workflow_id, execution=info.run_id, grace=self._loop.grace)
        return Lineage(root=self.root, runs=[*self._above.runs, own])

    def write(self) -> int:
        """The signal leaves in the transaction that records the wind-down. Nothing waits for it.

        The run's own agents are told as quickly by its stop, so only a tree needs an entry.
        """
        root = self._loop.ledger.root
        has_tree = any(
            entry.kind == "delegation" and entry.live and entry.on_cancel == "cancel"
            for entry in self._loop.ledger.subtree(root)[1:]
        )
        if self.has_entry or not has_tree or not patches.is_on(names.FEED_PATCH):
            return 0
        assert root.reason is not None
        self.has_entry = True
        return self._signal(FeedEntry(reason=root.reason, stop_by=root.stop_by))

    def interrupt(self, step: Entry) -> None:
        """Temporal's own cancel would reach the step's worker only with a heartbeat."""
        if not self._interrupted:
            self._loop.urgent.append(self._write_steps)
        self._interrupted.append(step)

    def _write_steps(self) -> int:
        steps, self._interrupted = self._interrupted, []
        if self.has_entry and self._loop.ledger.root.committed is None:
            return 0
        assert steps[0].reason is not None
        return self._signal(FeedEntry(reason=steps[0].reason, steps=[step.key for step in steps]))

    def _signal(self, entry: FeedEntry) -> int:
        entry.execution = workflow.info().run_id
        feed = workflow.get_external_workflow_handle(names.feed_id(self._loop.task_queue))
        self._loop.follow(feed.signal(names.FEED_ENTRY, entry.plain()))
        return 1000
