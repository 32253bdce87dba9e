"""Lists runs from Temporal's visibility store, with their follow-ups laid over them."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal, get_args

from pydantic import Field
from temporalio.client import (
    Client,
    WorkflowExecution,
    WorkflowExecutionDescription,
    WorkflowExecutionStatus,
)

from countermand.client import namespace, versions
from countermand.client.cancels import status_of
from countermand.client.history import delays, executions, follow_ups
from countermand.client.history.executions import was_reset
from countermand.client.history.tree import read_past_retention, read_tree
from countermand.client.queries import can_match, quoted
from countermand.client.repairs import orphans
from countermand.client.rpc import describe, in_parallel
from countermand.model import names
from countermand.model.entry_status import State
from countermand.model.errors import UsageError
from countermand.model.inputs import labels as label_rules
from countermand.model.lineage import RootRun
from countermand.model.messages import ORPHANED, Status
from countermand.model.outcome import SETTLED, state_of, unclean
from countermand.model.values import Open, Record
from countermand.saga import visibility
from countermand.settings import visibility_reads
from countermand.settings.temporal_errors import is_encoded

STATES = get_args(State)
_AT_ONCE = 16
_RUNS = f"(WorkflowType NOT STARTS_WITH '{names.PREFIX}' OR WorkflowType = '{names.WITHDRAWN}')"
_UNFINISHED = (
    f"WorkflowType = '{names.FOLLOW_UP}' "
    "AND ExecutionStatus IN ('Running', 'Terminated', 'Canceled')"
)


class Listed(Record):
    id: str
    delegation: str
    state: Open[State | Literal["unknown"]]
    """It is `unknown` for a run behind another fleet's codec, unless Temporal lists its state."""
    clean: bool | None
    reason: str | None
    started: datetime
    """For a run that has passed retention, this is when its follow-up started."""
    canceling_since: datetime | None = None
    labels: dict[str, str] = Field(default_factory=dict)
    trouble: str | None = None
    """Why an open run needs attention. It is looked for only when that is asked."""


@dataclass(frozen=True)
class Filter:
    state: str | None = None
    reason: str | None = None
    delegation: str | None = None
    needs_attention: bool = False
    canceling_over: float | None = None
    children: bool = False
    labels: dict[str, str] = field(default_factory=dict)

    def admits(self, run: Listed) -> bool:
        since = run.canceling_since.timestamp() if run.canceling_since else float("inf")
        return (
            self.state in (None, run.state)
            and self.reason in (None, run.reason)
            and self.delegation in (None, run.delegation)
            and (not self.needs_attention or run.clean is False or run.trouble is not None)
            and self.labels.items() <= run.labels.items()
            and (self.canceling_over is None or time.time() - since >= self.canceling_over)
        )


async def runs(client: Client, wanted: Filter) -> AsyncIterator[Listed]:
    """Open runs first, then the latest closed. The query narrows, and `wanted` decides."""
    if wanted.state not in (None, *STATES):
        raise UsageError(f"there is no state {wanted.state!r}; use one of {', '.join(STATES)}")
    for listed in await stuck(client) if wanted.needs_attention else ():
        if wanted.admits(listed):
            yield listed
    seen: set[str] = set()
    # A child that is stuck or orphaned may be so while its root looks well.
    with_children = wanted.children or wanted.needs_attention or wanted.canceling_over is not None

    async def row(run: WorkflowExecution) -> Listed | None:
        if not orphans.is_ours(run) or executions.has_continued(run):
            return None
        if run.parent_id is not None and not with_children:
            return None
        listed = await _listed(client, run)
        if listed.clean and wanted.admits(listed):
            listed.clean = await _is_still_clean(client, run)
        if listed.clean is False:
            seen.update((run.raw_info.first_run_id, run.run_id))
        if not wanted.admits(listed):
            return None
        is_replaced = listed.clean is False and await was_reset(client, run.id, run.run_id)
        return None if is_replaced else listed

    listing = client.list_workflows(await _query(client, wanted), page_size=200)
    async for page in visibility_reads.pages(listing):
        for start in range(0, len(page), _AT_ONCE):
            for listed in filter(None, await in_parallel(row, page[start : start + _AT_ONCE])):
                yield listed
    if wanted.needs_attention:
        async for listed in _past_retention(client, seen):
            if wanted.admits(listed):
                yield listed


async def stuck(client: Client, task_queue: str | None = None) -> list[Listed]:
    """The open runs that are not getting on. Temporal can say so only of one run at a time."""

    routings: dict[str, versions.Routing] = {}

    async def has_lost_its_version(run: WorkflowExecutionDescription) -> bool:
        if versions.pinned_to(run) is None:
            return False
        if run.task_queue not in routings:
            routings[run.task_queue] = await versions.routing(client, run.task_queue)
        return routings[run.task_queue].strands(run) is not None

    async def check(run: WorkflowExecution) -> Listed | None:
        now = await describe(client, run.id, run.run_id)
        if now is None or not (delays.may_need_attention(now) or await has_lost_its_version(now)):
            return None
        ledger = (await read_tree(client, run.id, run.run_id)).ledger
        found = await delays.delays(client, now, ledger)
        troubles = ledger.root.warnings if run.id in ledger.root.stranded else []
        if not (troubles := troubles + [each.text for each in found if each.needs_attention]):
            return None
        listed, reason = await _listed(client, run), ledger.root.reason
        listed.state, listed.reason = state_of(ledger), reason.code if reason else None
        listed.trouble = "; ".join(troubles)
        return listed

    query = f"{_RUNS} AND ExecutionStatus = 'Running'"
    query += f" AND TaskQueue = {quoted(task_queue)}" if task_queue else ""
    runs = [run async for run in visibility_reads.workflows(client, query) if orphans.is_ours(run)]
    return [listed for listed in await in_parallel(check, runs) if listed]


async def _query(client: Client, wanted: Filter) -> str:
    conditions = [_RUNS, *await label_conditions(client, wanted.labels)]
    if wanted.delegation is not None and can_match(wanted.delegation):
        conditions.append(f"WorkflowType = {quoted(wanted.delegation)}")
    if wanted.canceling_over is not None or wanted.state not in (None, *SETTLED):
        conditions.append("ExecutionStatus = 'Running'")
    if await namespace.is_searchable(client):
        # An orphan's attributes are those that it had when it was cut off.
        # A run that began before they were registered has none.
        unsure = f"{orphans.query(searchable=True)} OR {names.STATE} IS NULL"
        state = "canceling" if wanted.canceling_over is not None else wanted.state
        if state not in (None, "working"):
            conditions.append(f"({names.STATE} = '{state}' OR {unsure})")
        if wanted.reason is not None and can_match(wanted.reason):
            withdrawn = f"WorkflowType = '{names.WITHDRAWN}'"
            conditions.append(
                f"({names.REASON} = {quoted(wanted.reason)} OR {withdrawn} OR {unsure})"
            )
        if wanted.needs_attention:
            conditions.append(f"({names.CLEAN} = false OR {unsure})")
    return " AND ".join(conditions)


async def _listed(client: Client, run: WorkflowExecution) -> Listed:
    try:
        status, labels = await status_of(run), (await root_of(run)).labels
    except KeyError as error:
        if not is_encoded(error):
            raise
        # Another fleet's, in the same namespace. No codec touches search attributes.
        known, labels = run.typed_search_attributes, {}
        status = Status.model_validate(
            {
                "state": known.get(visibility.STATE, "unknown"),
                "reason": known.get(visibility.REASON),
                "clean": known.get(visibility.CLEAN),
            }
        )
    listed = Listed(
        id=run.id,
        delegation="" if run.workflow_type == names.WITHDRAWN else run.workflow_type,
        state=status.state,
        clean=status.clean,
        reason=status.reason,
        started=await executions.first_start(run),
        labels=labels,
    )
    if orphans.is_orphan(run):
        listed.state, listed.reason, listed.clean = "failed", ORPHANED, False
    elif status.state == "canceling" and status.canceled_at is not None:
        listed.canceling_since = datetime.fromtimestamp(status.canceled_at, UTC)
    if listed.clean is False:
        listed.clean = await orphans.is_clean_now(client, run)
    return listed


async def _is_still_clean(client: Client, run: WorkflowExecution) -> bool:
    """An undo may have failed since the run closed, and the listing may not have that yet."""
    found = await follow_ups.after(client, run.id, run.run_id)
    if not found or found[-1].status == WorkflowExecutionStatus.COMPLETED:
        return True
    ledger = (await read_tree(client, run.id, run.run_id)).ledger
    return not unclean(ledger, ledger.root)


async def _past_retention(client: Client, seen: set[str]) -> AsyncIterator[Listed]:
    """The runs that only a follow-up knows to be unclean, even one that someone has ended."""
    async for follow_up in visibility_reads.workflows(client, _UNFINISHED):
        if (execution := follow_ups.execution_of(follow_up.id)) in seen:
            continue
        seen.add(execution)
        tree = await read_past_retention(client, follow_up.id)
        if tree is None or tree.ledger.root.execution in seen - {execution}:
            continue
        if unclean(tree.ledger, root := tree.ledger.root):
            yield Listed(
                id=root.owner,
                delegation=root.target,
                state=root.verdict or "failed",
                clean=False,
                reason=root.reason.code if root.reason else None,
                started=follow_up.start_time,
                labels=root.labels,
            )


async def root_of(run: WorkflowExecution) -> RootRun:
    """Options that make no sense say nothing. Such a run fails as it starts."""
    options = await run.memo_value(names.OPTIONS, {})
    started = (await executions.first_start(run)).timestamp()
    known = {"id": run.id, "delegation": run.workflow_type, "started": started}
    if names.LINK in run.raw_info.memo.fields:
        options = (await run.memo_value(names.LINK)).get("lineage", {}).get("root", options)
    try:
        return RootRun.model_validate({**options, **known})
    except (TypeError, ValueError):
        return RootRun.model_validate(known)


async def label_conditions(client: Client, wanted: dict[str, str]) -> list[str]:
    """They only narrow a query. A run that came through another door has no such attribute."""
    if not wanted or not await namespace.has_labels(client):
        return []
    terms = " AND ".join(f"{names.LABELS} = '{term}'" for term in label_rules.search_terms(wanted))
    return [f"(({terms}) OR {names.LABELS} IS NULL)"]
