"""The feed of cancels: what an entry says, and how a worker knows which work it is about."""

from pydantic import Field

from countermand.model.bulk import BulkCancel, RootRun
from countermand.model.values import Reason, Record


class Ancestor(Record):
    run: str
    execution: str
    grace: float


class Lineage(Record):
    """Where a task or a step stands in its tree."""

    root: RootRun
    runs: list[Ancestor] = Field(default_factory=list)
    """The runs whose cancel is sure to reach it, outermost first. The last is its own.

    The list begins below any run that has committed, been detached or is let finish. A commit
    needs all earlier work to have ended, so a list never comes to cross one.
    """

    @property
    def reaches_root(self) -> bool:
        return bool(self.runs) and self.runs[0].run == self.root.id


class FeedEntry(Record):
    """A cancel that Temporal has already recorded."""

    reason: Reason
    execution: str | None = None
    """That of the run which was cancelled."""
    steps: list[str] = Field(default_factory=list)
    """If there are any keys here, the run stops only these steps."""
    bulk: BulkCancel | None = None
    stop_by: float | None = Field(default=None, allow_inf_nan=False)
