"""A run's tree as it stands: its history, with its follow-up's and its children's laid over."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, field

from temporalio.client import Client
from temporalio.service import RPCError

from countermand.client import versions
from countermand.client.history import follow_ups
from countermand.client.history.reader import History
from countermand.client.queries import executions
from countermand.client.rpc import describe, follow_up_id, is_gone
from countermand.model import journal, recovery
from countermand.model.entry import Entry, RunEntry
from countermand.model.errors import Unavailable
from countermand.model.ledger import Ledger
from countermand.model.messages import ChildSnapshot, Execution, Followed
from countermand.model.outcome import unclean

_AT_ONCE = 8
WAS_RESET = "its run was reset"
"""Why a follow-up is terminated whose work another execution of its run has taken over."""


@dataclass
class RunTree:
    ledger: Ledger
    history: History
    """The run's own, or its follow-up's if the run is past retention."""
    executions: dict[str, str] = field(default_factory=dict)
    """Temporal's run id, for each workflow of the tree that was read."""
    outage: Unavailable | None = None
    """Set if any of their histories left out something that the store may yet give."""

    is_past_retention: bool = False
    is_stranded: bool = False
    """Its own workflow is open, and cannot act."""
    follow_ups: list[str] = field(default_factory=list)
    """The ids of those of its own that were read, in order."""
    followed: dict[str, Followed] = field(default_factory=dict)
    """For each run of the tree: whose follow-up is open, or would be started for an order."""
    unread: dict[str, str] = field(default_factory=dict)
    """A warning for each run of the tree whose follow-up's ledger the store cannot give."""

    @property
    def closed(self) -> bool:
        return self.is_past_retention or self.history.closed_at is not None

    @property
    def execution(self) -> Execution:
        run = self.ledger.root.owner if self.is_past_retention else self.history.run
        return Execution(run=run, execution=self.executions[run])


async def read_run(client: Client, run: str, first: str) -> RunTree | None:
    """The run whose first execution is `first`, whether or not it is past retention.

    None if Temporal has neither the run nor a follow-up of it.
    """

    def is_it(tree: RunTree) -> bool:
        if not tree.is_past_retention:
            return tree.history.first_execution == first
        root = tree.ledger.root  # Under 0.2.0, a follow-up was not told the first execution.
        return first in (root.execution, tree.execution.execution, root.key.removesuffix(".0"))

    return await _find(client, run, first, is_it)


async def read_child(client: Client, child: RunEntry) -> RunTree | None:
    """None if it never started, or Temporal has neither it nor a follow-up of it."""
    assert child.run_id is not None
    return await _find(
        client, child.run_id, child.execution, lambda tree: tree.ledger.root.key == child.key
    )


async def read_tree(client: Client, run: str, execution: str | None = None) -> RunTree:
    """That of an execution which Temporal has: by default, the latest."""
    history = await History(client, run, execution).read()
    assert history.execution is not None
    tree = RunTree(history.ledger, history, {run: history.execution}, history.outage)
    if not tree.closed and (why := await _why_stranded(client, history)):
        tree.is_stranded = True
        recovery.strand(tree.ledger, why, history.cancels)
    if tree.closed:  # Even a clean run has a follow-up, if a worker had late news of it.
        await _with_follow_ups(client, tree, Followed(run=run, execution=history.execution))
    return await _with_children(client, tree)


async def _why_stranded(client: Client, history: History) -> str | None:
    if history.failure is not None:
        return f"its workflow task fails: {history.failure}"
    run = await describe(client, history.run, history.execution) if history.is_versioned else None
    if run is None or run.close_time is not None:
        return None
    if (gone := await versions.lost_by(client, run)) is None:
        return None
    return f"it is pinned to the version {versions.name_of(gone)}, which has no worker"


async def stranded_children(client: Client, tree: RunTree) -> list[RunTree]:
    """Those of the run's own child delegations that a cancel of it would cancel."""
    found = [
        await read_child(client, child)
        for child in recovery.unsettled_children(tree.ledger)
        if child.run_id in tree.ledger.root.stranded and child.on_cancel == "cancel"
    ]
    return [each for each in found if each and each.is_stranded]


async def _with_follow_ups(client: Client, tree: RunTree, followed: Followed) -> None:
    while True:
        tree.followed[followed.run] = followed
        follow_up = History(client, await follow_up_id(client, followed.run, followed.execution))
        if ledger := await read_follow_up(follow_up):
            tree.ledger = ledger
            tree.follow_ups.append(follow_up.run)
        elif follow_up.outage or follow_up.has_lost:
            tree.history.has_lost |= follow_up.has_lost
            _note_unread(tree, followed.run)
        tree.outage = tree.outage or follow_up.outage
        if not follow_up.has_completed:
            return
        assert follow_up.execution is not None
        followed = Followed(
            run=followed.run, execution=follow_up.execution, follow_up=follow_up.run
        )


def _note_unread(tree: RunTree, run: str) -> None:
    """The follow-up may have begun an undo, or heard of an attempt that still runs."""
    ledger, lacking = tree.ledger, f"the store lacks what the follow-up of {run} took over"
    tree.unread[run] = f"{lacking}, so this Outcome may be out of date; restore the store's files"
    journal.warn(ledger, tree.unread[run])
    if not unclean(ledger, ledger.root):
        journal.note_gap(ledger, lacking)


async def read_past_retention(client: Client, follow_up: str) -> RunTree | None:
    """The tree of a run, from its follow-up alone."""
    history = History(client, follow_up)
    if (ledger := await read_follow_up(history)) is None or history.termination == WAS_RESET:
        return None
    executions = {ledger.root.owner: follow_ups.execution_of(follow_up)}
    tree = RunTree(ledger, history, executions, history.outage, is_past_retention=True)
    run, tree.follow_ups = ledger.root.owner, [follow_up]
    tree.followed[run] = Followed(run=run, execution=executions[run])
    if history.has_completed:
        assert history.execution is not None
        after = Followed(run=run, execution=history.execution, follow_up=follow_up)
        await _with_follow_ups(client, tree, after)
    return await _with_children(client, tree)


async def _with_children(client: Client, tree: RunTree) -> RunTree:
    children = recovery.unsettled_children(tree.ledger)
    for start in range(0, len(children), _AT_ONCE):
        some = children[start : start + _AT_ONCE]
        found = await asyncio.gather(*(read_child(client, child) for child in some))
        for child, below in zip(some, found, strict=True):
            recovery.apply_snapshot(tree.ledger, snapshot_of(child, below))
            if below is None:
                continue
            tree.executions |= below.executions
            tree.followed |= below.followed
            tree.outage = tree.outage or below.outage
            tree.unread |= below.unread
            for warning in below.unread.values():
                journal.warn(tree.ledger, warning)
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


async def _find(
    client: Client, run: str, first: str | None, is_it: Callable[[RunTree], bool]
) -> RunTree | None:
    async for execution in _candidates(client, run, first):
        try:
            if is_it(tree := await read_tree(client, run, execution)):
                return tree
        except RPCError as error:
            if not is_gone(error):
                raise
            if execution is None:
                break
    # A child that is only just starting is not worth a listing.
    for search in (follow_ups.indexed, follow_ups.listed)[: 2 if first else 1]:
        for id in await search(client, run):
            kept = await describe(client, run, follow_ups.execution_of(id))
            found = await (
                read_tree(client, run, kept.run_id) if kept else read_past_retention(client, id)
            )
            if found is not None and is_it(found):
                return found
    return None


async def _candidates(client: Client, run: str, known: str | None) -> AsyncIterator[str | None]:
    """The latest carries on from a reset. But it may be another, which has used the id since."""
    yield None
    if known is not None:
        yield known
    # Its parent closed before it heard of the start, or the first execution is past retention.
    listed = [each async for each in executions(client, run)]
    for each in sorted(listed, key=lambda each: each.start_time, reverse=True):
        yield each.run_id
