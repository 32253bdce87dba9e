"""Where a task or a step stands in its tree of runs, so that a worker knows whose cancel counts."""

from pydantic import Field

from countermand.model.values import Record


class RootRun(Record):
    """The run at the top of a tree."""

    id: str
    delegation: str
    started: float
    principal: str | None = None
    labels: dict[str, str] = Field(default_factory=dict)


class Ancestor(Record):
    run: str
    execution: str
    grace: float


class Lineage(Record):
    root: RootRun
    runs: list[Ancestor] = Field(default_factory=list)
    """The runs whose cancel is sure to reach it, outermost first. The last is its own.

    The list begins below any run that has committed, been detached or is let finish. A commit
    needs all earlier work to have ended, so a list never comes to cross one.
    """

    keep_on: list[str] = Field(default_factory=list)
    """One of them keeps its work for these reasons, so only its own cancel can say what to do."""

    @property
    def reaches_root(self) -> bool:
        return bool(self.runs) and self.runs[0].run == self.root.id
