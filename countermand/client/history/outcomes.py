"""Reads a run's Outcome: the stored one if nothing can have changed since, or else from history."""

from collections.abc import Awaitable
from typing import Any

from pydantic_core import to_jsonable_python
from temporalio.client import (
    Client,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
)
from temporalio.service import RPCError

from countermand.client.history import artifacts, delays, earlier_runs, follow_ups, memos
from countermand.client.history.tree import RunTree, read_tree
from countermand.client.rpc import is_gone
from countermand.model import names
from countermand.model.errors import Lost, UnknownRun, clip
from countermand.model.outcome import Outcome, faults, outcome_of
from countermand.settings.converter import store_failure

_UNREAD = object()
_PAST_RETENTION = "its result is not known: the run has passed Temporal's retention"


async def find(client: Client, id: str) -> WorkflowExecutionDescription | RunTree:
    """The latest run with this id. Of one that is past retention, only the tree is left."""
    try:
        return await client.get_workflow_handle(id).describe()
    except RPCError as error:
        if is_gone(error) and (left := await earlier_runs.latest(client, id)):
            return left
        raise


async def read(client: Client, run: WorkflowExecutionDescription | RunTree) -> Outcome:
    id = run.execution.run if isinstance(run, RunTree) else run.id
    if isinstance(run, RunTree):
        outcome, execution = outcome_of(run.ledger), run.execution.execution
        ids = await follow_ups.listed(client, id)
    else:
        ids, execution = await follow_ups.indexed(client, id), run.run_id
        outcome = await _so_far(client, run, bool(ids))
    earlier = await earlier_runs.in_debt(client, id, execution, ids)
    outcome = earlier_runs.add_to(outcome, earlier)
    if not isinstance(run, RunTree):
        if outcome.result is _UNREAD:
            rest = outcome.model_copy(update={"result": None})
            outcome.result = await _returned(client, run, rest)
    elif outcome.state == "completed" and outcome.result is None:
        outcome.warnings = [*(outcome.warnings or ()), _PAST_RETENTION]
    return outcome


async def _so_far(
    client: Client, run: WorkflowExecutionDescription, has_follow_up: bool = False
) -> Outcome:
    memo = run.raw_info.memo.fields
    ended_itself = run.status in (
        WorkflowExecutionStatus.COMPLETED,
        WorkflowExecutionStatus.CANCELED,
    )
    if ended_itself and names.JOURNAL not in memo and names.OUTCOME not in memo:
        raise UnknownRun(f"{run.id} is a {run.workflow_type} workflow, and not a delegation")
    settled = await _stored_outcome(client, run) if is_stored(run) else None
    if settled is not None and settled.clean and not has_follow_up:
        return settled
    ledger = (tree := await read_tree(client, run.id, run.run_id)).ledger
    if not is_stored(run) and ledger.root.settled_at is not None:
        run = await client.get_workflow_handle(run.id).describe()
        if is_stored(run):
            return await _so_far(client, run)
    outcome = outcome_of(ledger)
    if not outcome.settled and (held_up := await delays.in_tree(client, tree, run)):
        outcome.warnings = [*(outcome.warnings or ()), *held_up]
    if settled is not None:
        outcome.result, outcome.timing = settled.result, settled.timing
        outcome.artifacts = artifacts.keep_references(outcome.artifacts, settled.artifacts)
    elif is_stored(run) and outcome.state == "completed":
        outcome.result = _UNREAD
    return outcome


async def _returned(client: Client, run: WorkflowExecutionDescription, rest: Outcome) -> Any:
    """The workflow's own result, which is kept apart from the Outcome."""
    try:
        handle = client.get_workflow_handle(run.id, run_id=run.run_id)
        return to_jsonable_python(await handle.result(follow_runs=False))
    except Exception as error:
        if isinstance(lost := store_failure(error), Lost):
            raise ResultLost(rest, lost) from None
        raise


class ResultLost(Lost):
    """An Outcome with no result would read as that of a run which returned None."""

    def __init__(self, rest: Outcome, cause: Lost) -> None:
        unclean = ", ".join(f"{path} is {fault}" for path, fault in faults(rest))
        verdict = "is clean" if rest.clean else f"is not clean ({clip(unclean, 500)})"
        super().__init__(f"{rest.id} completed and {verdict}, but its result is lost: {cause}")
        self.rest = rest


async def but_for_its_result(reading: Awaitable[Outcome]) -> Outcome:
    """For a caller that has no use for the result."""
    try:
        return await reading
    except ResultLost as lost:
        return lost.rest


async def _stored_outcome(client: Client, run: WorkflowExecutionDescription) -> Outcome | None:
    """None if the store has lost it. The run's history says the same."""
    try:
        return Outcome.model_validate(await memos.final(client, run, names.OUTCOME))
    except Exception as error:
        if isinstance(store_failure(error), Lost):
            return None
        raise


def is_stored(run: WorkflowExecutionDescription) -> bool:
    return names.OUTCOME in run.raw_info.memo.fields
