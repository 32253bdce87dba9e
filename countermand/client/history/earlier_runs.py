"""An id can be used again. The runs that had it before are in its Outcome until they are clean."""

from temporalio.client import Client

from countermand.client.history import follow_ups
from countermand.client.history.executions import was_reset
from countermand.client.history.tree import RunTree, read_past_retention, read_tree
from countermand.client.rpc import describe
from countermand.model.outcome import Child, Outcome, outcome_of, unclean

_NAME = "earlier-run"


async def trees(client: Client, run: str, ids: list[str]) -> list[RunTree]:
    """The run of each of these follow-ups, the latest first, but for those that a reset ended."""

    async def read(follow_up: str) -> RunTree | None:
        execution = follow_ups.execution_of(follow_up)
        if await describe(client, run, execution) is None:
            return await read_past_retention(client, follow_up)
        if await was_reset(client, run, execution):
            return None
        return await read_tree(client, run, execution)

    found = [tree for id in ids if (tree := await read(id))]
    # A run may have had several, and the first leads to them all.
    found.sort(key=lambda tree: (not tree.is_past_retention, len(tree.follow_ups)))
    found = [*{tree.ledger.root.key: tree for tree in found}.values()]
    return sorted(found, key=lambda tree: tree.ledger.root.settled_at or 0, reverse=True)


async def latest(client: Client, run: str) -> RunTree | None:
    """For an id of which Temporal has no run: the last that had a follow-up."""
    return next(iter(await trees(client, run, await follow_ups.listed(client, run))), None)


async def in_debt(client: Client, run: str, but: str, ids: list[str]) -> dict[str, RunTree]:
    """By the names that an Outcome gives them, the unclean runs other than the execution `but`."""
    others = [id for id in ids if follow_ups.execution_of(id) != but]
    own = {each.id for each in await follow_ups.after(client, run, but)} if others else set()
    others = [id for id in others if id not in own]
    found = [t for t in await trees(client, run, others) if unclean(t.ledger, t.ledger.root)]
    return {f"{_NAME}-{n}" if n > 1 else _NAME: tree for n, tree in enumerate(found[::-1], 1)}


def add_to(outcome: Outcome, earlier: dict[str, RunTree]) -> Outcome:
    for name, tree in earlier.items():
        old = outcome_of(tree.ledger)
        outcome.children.append(
            Child(
                name=name,
                kind="delegation",
                task_id=None,
                state=old.state,
                stop=None,
                detail=f"a run of {old.delegation} had this id before, and is not clean",
                clean=False,
                steps=old.steps,
                children=old.children,
                reason=old.reason,
            )
        )
        outcome.clean = outcome.clean and False
    return outcome
