"""A run writes to the feed itself when the cancel is its own, or is for some of its steps."""

from temporalio import workflow

from countermand.addons.feed.rules import FeedEntry
from countermand.model import names
from countermand.model.entry import Entry
from countermand.saga import patches
from countermand.saga.run import RunHooks, RunState


class FeedWriter(RunHooks):
    def __init__(self, run: RunState) -> None:
        super().__init__(run)
        self._interrupted: list[Entry] = []

    def on_wind_down(self) -> int:
        """The signal leaves in the transaction that records the wind-down. Nothing waits for it.

        The run's own agents are told as quickly by its stop, so only a tree needs an entry.
        """
        root = self.run.ledger.root
        has_tree = any(
            entry.kind == "delegation" and entry.live and entry.on_cancel == "cancel"
            for entry in self.run.ledger.subtree(root)[1:]
        )
        # The feed cannot say what to keep.
        is_of_use = has_tree and not (self.run.is_announced or root.to_keep)
        if not is_of_use or not patches.is_on(names.FEED_PATCH):
            return 0
        assert root.reason is not None
        self.run.is_announced = True
        return self._signal(FeedEntry(reason=root.reason, stop_by=root.stop_by))

    def on_interrupt(self, step: Entry) -> None:
        """Temporal's own cancel would reach the step's worker only with a heartbeat."""
        if not self._interrupted:
            self.run.scheduler.urgent.append(self._write_steps)
        self._interrupted.append(step)

    def _write_steps(self) -> int:
        steps, self._interrupted = self._interrupted, []
        if self.run.is_announced and self.run.ledger.root.committed is None:
            return 0
        assert steps[0].reason is not None
        return self._signal(FeedEntry(reason=steps[0].reason, steps=[step.key for step in steps]))

    def _signal(self, entry: FeedEntry) -> int:
        entry.execution = workflow.info().run_id
        feed = workflow.get_external_workflow_handle(names.feed_id(self.run.scheduler.task_queue))
        self.run.scheduler.follow(feed.signal(names.FEED_ENTRY, entry.plain()))
        return 1000
