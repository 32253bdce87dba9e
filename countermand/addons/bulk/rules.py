"""Bulk cancels and blocks, and the runs that they select."""

from collections.abc import Iterable
from typing import Annotated, Self

from pydantic import Field, model_validator

from countermand.model import limits
from countermand.model.inputs.labels import Labels
from countermand.model.lineage import RootRun
from countermand.model.values import Reason, Record

Name = Annotated[str, Field(min_length=1, max_length=200)]


class Selector(Record):
    """Selects the root runs that meet all of its conditions."""

    labels: Labels = Field(default_factory=dict)
    delegation: Name | None = None
    principal: Name | None = None
    agent: Name | None = None
    """The tree has a live task on this agent. Only its ledger can say."""

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not (self.labels or self.delegation or self.principal or self.agent):
            raise ValueError("give a label, a delegation, a principal or an agent")
        return self

    def matches(self, run: RootRun) -> bool:
        """All its conditions but `agent`."""
        return (
            self.labels.items() <= run.labels.items()
            and self.delegation in (None, run.delegation)
            and self.principal in (None, run.principal)
        )

    def __str__(self) -> str:
        named = [f"{name} {value}" for name, value in self if value and name != "labels"]
        return " and ".join([*(f"{key}={value}" for key, value in self.labels.items()), *named])


class Reach(Record):
    """The runs that a gateway's caller may touch: its own, of the delegations that are served."""

    principal: str | None = None
    delegations: list[str]

    def includes(self, run: RootRun) -> bool:
        return run.principal == self.principal and run.delegation in self.delegations


class BulkCancel(Record):
    selector: Selector
    reason: Reason
    door: str
    task_queue: str
    reach: Reach | None = None
    time: float = 0
    """When Temporal recorded it. It covers the runs that had started by then."""
    blocks: bool = False
    """A block was set with it."""
    keep: bool = False

    @property
    def is_for_feed(self) -> bool:
        """A worker cannot tell whether a tree has a task on some agent, or say what to keep."""
        return self.selector.agent is None and not self.keep

    @property
    def window(self) -> float:
        """It also covers the runs that start this much later, which a block may not yet stop."""
        return limits.BLOCK_DELAY if self.blocks else 0

    def covers(self, run: RootRun) -> bool:
        in_reach = self.reach is None or self.reach.includes(run)
        return run.started <= self.time + self.window and self.selector.matches(run) and in_reach


class Block(Record):
    """With no `reason`, this lifts the block that has the same selector."""

    selector: Selector
    reason: Reason | None = None


def in_force(changes: Iterable[Block]) -> list[Block]:
    blocks: list[Block] = []
    for change in changes:
        blocks = [each for each in blocks if each.selector != change.selector]
        blocks += [change] if change.reason else []
    return blocks


def blocking(blocks: Iterable[Block], run: RootRun, agent: str | None = None) -> Block | None:
    """The block on a run's start, or with `agent`, on its sends to that agent."""
    return next((b for b in blocks if b.selector.agent == agent and b.selector.matches(run)), None)
