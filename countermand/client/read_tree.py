"""A run's tree as it stands: its history, with its follow-up's and its children's laid over."""

import asyncio
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

from temporalio.client import Client
from temporalio.service import RPCError

from countermand.client.history import History
from countermand.client.queries import executions
from countermand.client.rpc import follow_up_id, is_gone
from countermand.model import recovery
from countermand.model.entry import Entry
from countermand.model.errors import Unavailable
from countermand.model.ledger import Ledger
from countermand.model.messages import ChildSnapshot, Execution
from countermand.model.outcome import unclean

_AT_ONCE = 8


@dataclass
class RunTree:
    ledger: Ledger
    history: History
    executions: dict[str, str] = field(default_factory=dict)
    """Temporal's run id, for each workflow of the tree that was read."""
    outage: Unavailable | None = None
    """Set if any of their histories left out something that the store may yet give."""

    @property
    def closed(self) -> bool:
        return self.history.closed_at is not None

    @property
    def execution(self) -> Execution:
        return Execution(run=self.history.run, execution=self.executions[self.history.run])


async def read_tree(client: Client, run: str, execution: str | None = None) -> RunTree:
    history = await History(client, run, execution).read()
    assert history.execution is not None
    tree = RunTree(history.ledger, history, {run: history.execution}, history.outage)
    if history.failure is not None and not tree.closed:
        recovery.strand(tree.ledger, history.failure, history.cancels)
    if tree.closed and unclean(tree.ledger, tree.ledger.root):
        follow_up = History(client, await follow_up_id(client, run, history.execution))
        tree.ledger = await read_follow_up(follow_up) or tree.ledger
        tree.outage = tree.outage or follow_up.outage
    children = recovery.unsettled_children(tree.ledger)
    for start in range(0, len(children), _AT_ONCE):
        some = children[start : start + _AT_ONCE]
        found = await asyncio.gather(*(read_child(client, child) for child in some))
        for child, below in zip(some, found, strict=True):
            recovery.apply_snapshot(tree.ledger, snapshot_of(child, below))
            if below is None:
                continue
            tree.executions |= below.executions
            tree.outage = tree.outage or below.outage
            if below.ledger.root.stranded:
                tree.ledger.root.stranded += below.ledger.root.stranded
                tree.ledger.root.warnings += below.ledger.root.warnings
    return tree


def snapshot_of(child: Entry, below: RunTree | None) -> ChildSnapshot:
    if below is None:
        return ChildSnapshot(key=child.key)
    return ChildSnapshot(key=child.key, ledger=below.ledger.snapshot(), closed=below.closed)


async def read_follow_up(follow_up: History) -> Ledger | None:
    try:
        return (await follow_up.read()).builder.ledger
    except Unavailable:
        return None  # The store lacks what it inherited, so the run's own ledger is all there is.
    except RPCError as error:
        if is_gone(error):
            return None
        raise


async def read_child(client: Client, child: Entry) -> RunTree | None:
    """None if it never started, or Temporal no longer has it."""
    assert child.run_id is not None
    async for execution in _candidates(client, child.run_id, child.execution):
        try:
            below = await read_tree(client, child.run_id, execution)
        except RPCError as error:
            if is_gone(error):
                return None
            raise
        if below.ledger.root.key == child.key:
            return below
    return None


async def _candidates(client: Client, run: str, known: str | None) -> AsyncIterator[str | None]:
    """The latest carries on from a reset. But it may be another, which has used the id since."""
    yield None
    if known is not None:
        yield known
        return
    # Its parent closed before it had heard that the child had started.
    listed = [each async for each in executions(client, run)]
    for each in sorted(listed, key=lambda each: each.start_time, reverse=True):
        yield each.run_id
