"""Small workflows of our own, which every worker serves."""

import asyncio
import contextlib
from collections.abc import Sequence
from datetime import timedelta
from typing import Any, ClassVar

from temporalio import workflow
from temporalio.common import RawValue, RetryPolicy, VersioningBehavior
from temporalio.exceptions import FailureError

from countermand.model import names
from countermand.model.errors import UsageError
from countermand.model.inputs.keys import unknown_key
from countermand.model.messages import SUPERSEDED, CancelRequest, Claim
from countermand.saga import patches
from countermand.saga.definition import define
from countermand.saga.delegation import Delegation
from countermand.saga.scheduler import has_closed, patiently
from countermand.saga.versioning import service_workflow
from countermand.saga.workflow import unknown_delegation

_SECOND_CALL = 5.0
_QUICK_RETRIES = RetryPolicy(
    initial_interval=timedelta(seconds=0.2), maximum_interval=timedelta(seconds=30)
)


class _Catalog:
    """Closes at once. A query on it is then answered by any worker of the current version."""

    delegations: ClassVar[dict[str, Delegation[Any, Any]]]

    @workflow.query(name=names.CHECK)
    def check(self, name: str, has_input: bool, value: RawValue) -> str | None:
        """What is wrong with starting `name` with this input, if anything."""
        if name not in self.delegations:
            known = ", ".join(sorted(self.delegations)) or "none"
            return f"{unknown_delegation(name, workflow.info().task_queue)} (they have: {known})"
        try:
            if has_input:
                self.delegations[name].read_input([value])
        except UsageError as error:
            return str(error)
        return None

    @workflow.query(name=names.CHECK_KEYS)
    def check_keys(self, name: str, value: Any) -> str | None:
        shape = name in self.delegations and self.delegations[name].input_type
        unknown = shape and unknown_key(shape, value)
        return f"{'.'.join(map(str, unknown[0]))}: {unknown[1]}" if unknown else None


def catalog(delegations: Sequence[Delegation[Any, Any]]) -> type:
    async def run(self: _Catalog) -> None:
        pass

    by_name = {each.name: each for each in delegations}
    return define(
        names.CATALOG, _Catalog, run, VersioningBehavior.AUTO_UPGRADE, delegations=by_name
    )


@service_workflow(names.WITHDRAWN)
class Withdrawn:
    """Holds the id of a run that was cancelled before it started. Its memo has the Outcome."""

    @workflow.run
    async def run(self) -> None:
        await asyncio.sleep(_SECOND_CALL)
        # Whoever started it has died before the call that cancels it.
        await workflow.execute_activity(
            names.CANCEL_SELF,
            "withdrawn",
            task_queue=names.control_queue(workflow.info().task_queue),
            start_to_close_timeout=timedelta(seconds=5),
        )
        await workflow.wait_condition(lambda: False)


@service_workflow(names.SUPERSEDE)
class Supersede:
    """Gives one key to one run at a time: the newest, once the one before it can undo no more."""

    _IDLE = timedelta(minutes=10)

    def __init__(self) -> None:
        self._claims: list[Claim] = []

    @workflow.signal(name=names.CLAIM)
    def claim(self, claim: dict[str, Any]) -> None:
        self._claims.append(Claim.model_validate(claim))

    @workflow.run
    async def run(self, holding: dict[str, Any] | None = None) -> None:
        holder = newest = Claim.model_validate(holding) if holding else None
        closing: asyncio.Future[None] | None = None
        while True:
            with contextlib.suppress(TimeoutError):
                await workflow.wait_condition(
                    lambda: bool(self._claims or (closing and closing.done())),  # noqa: B023
                    timeout=None if closing else self._IDLE,
                )
            if self._claims:
                # Claims come in any order, and each may come twice. The runs' starts decide.
                known = sorted((*self._claims, *filter(None, [newest])), key=lambda c: c.started)
                claims = {claim.run: claim for claim in known}
                self._claims = []
                newest = max(claims.values(), key=lambda claim: (claim.started, claim.run))
                note = f"{newest.run} took over the key {newest.key}"
                cancel = CancelRequest(code=SUPERSEDED, by=newest.run, note=note, door="supersede")
                for run in sorted(claims.keys() - {newest.run}):
                    await tell(run, names.CANCEL, cancel.plain())
            elif closing is not None:
                holder, closing = None, None
            elif holder is None or (await _is_done(holder) and not self._claims):
                return
            if self._claims or newest is None:
                continue
            if holder is None:
                holder = newest
                await tell(holder.run, names.GO)
            elif not holder.is_same(newest):
                closing = closing or asyncio.ensure_future(_make_way(holder, newest))
            if not (closing or self._claims) and workflow.info().is_continue_as_new_suggested():
                workflow.continue_as_new(holder.plain())


async def _is_done(holder: Claim) -> bool:
    """An unclean run keeps its key, so that a newer one, however late, finds its undos."""
    if not await has_closed(holder.run, holder.task_queue, wait=False):
        return False
    return not patches.is_on(names.SUPERSEDED_PATCH) or await patiently(
        names.IS_CLEAN, holder.task_queue, holder.plain()
    )


async def _make_way(holder: Claim, newer: Claim) -> None:
    if holder.run != newer.run:
        await has_closed(holder.run, holder.task_queue, wait=True)
    if patches.is_on(names.SUPERSEDED_PATCH):
        await patiently(names.HOLD_UNDOS, holder.task_queue, holder.plain(), newer.run)


async def tell(run: str, signal: str, *arguments: object) -> None:
    with contextlib.suppress(FailureError):  # It has closed.
        await workflow.get_external_workflow_handle(run).signal(signal, args=arguments)


@service_workflow(names.COURIER, sandboxed=False)
class Courier:
    """Keeps reports for a run that was reset, until the run knows the work that they are about."""

    def __init__(self) -> None:
        self._waiting: list[list[dict[str, Any]]] = []

    @workflow.signal(name=names.REPORTS)
    def reports(self, reports: list[dict[str, Any]]) -> None:
        self._waiting.append(reports)

    @workflow.run
    async def run(self, execution: dict[str, Any]) -> None:
        """It is started together with its first signal."""
        while self._waiting:
            await workflow.execute_activity(
                names.DELIVER,
                {"run": execution, "reports": self._waiting.pop(0)},
                start_to_close_timeout=timedelta(minutes=5),
                heartbeat_timeout=timedelta(seconds=10),
                retry_policy=_QUICK_RETRIES,
            )
