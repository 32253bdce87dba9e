"""The present truth about a run: its history, with its follow-up's and its children's laid over."""

import asyncio
from dataclasses import dataclass, field

from temporalio.client import Client
from temporalio.service import RPCError

from countermand.client.history import History
from countermand.client.rpc import follow_up_id, is_gone
from countermand.model import aftermath
from countermand.model.entry import Entry
from countermand.model.errors import Unavailable
from countermand.model.ledger import Ledger
from countermand.model.messages import Execution, Sighting
from countermand.model.outcome import unclean

_AT_ONCE = 8


@dataclass
class Truth:
    ledger: Ledger
    history: History
    executions: dict[str, str] = field(default_factory=dict)
    """Temporal's run id, for each workflow of the tree that was read."""

    @property
    def closed(self) -> bool:
        return self.history.closed_at is not None

    @property
    def execution(self) -> Execution:
        return Execution(run=self.history.run, execution=self.executions[self.history.run])


async def read(client: Client, run: str, execution: str | None = None) -> Truth:
    history = await History(client, run, execution).read()
    assert history.execution is not None
    truth = Truth(history.ledger, history, executions={run: history.execution})
    if history.failure is not None and not truth.closed:
        aftermath.strand(truth.ledger, history.failure, history.cancels)
    if truth.closed and unclean(truth.ledger, truth.ledger.root):
        later = await read_follow_up(client, await follow_up_id(client, run, history.execution))
        if later is not None:
            truth.ledger = later
    children = aftermath.unsettled_children(truth.ledger)
    for start in range(0, len(children), _AT_ONCE):
        some = children[start : start + _AT_ONCE]
        found = await asyncio.gather(*(read_child(client, child) for child in some))
        for child, below in zip(some, found, strict=True):
            aftermath.learn(truth.ledger, sighting(child, below))
            truth.executions |= below.executions if below else {}
            if below and below.ledger.root.stranded:
                truth.ledger.root.stranded += below.ledger.root.stranded
                truth.ledger.root.warnings += below.ledger.root.warnings
    return truth


def sighting(child: Entry, below: Truth | None) -> Sighting:
    if below is None:
        return Sighting(key=child.key)
    return Sighting(key=child.key, ledger=below.ledger.snapshot(), closed=below.closed)


async def read_follow_up(client: Client, follow_up: str) -> Ledger | None:
    try:
        return (await History(client, follow_up).read()).narrator.ledger
    except Unavailable:
        return None  # The store lacks what it inherited, so the run's own ledger is all there is.
    except RPCError as error:
        if is_gone(error):
            return None
        raise


async def read_child(client: Client, child: Entry) -> Truth | None:
    """None if it never started, or Temporal no longer has it."""
    assert child.run_id is not None
    # The latest run carries on from a reset. But it may be another, which has used the id since.
    for execution in dict.fromkeys((None, child.execution)):
        try:
            below = await read(client, child.run_id, execution)
        except RPCError as error:
            if is_gone(error):
                return None
            raise
        if below.ledger.root.key == child.key:
            return below
    return None
