"""What a caller may ask for after a stop: to undo a run later, or to resume it.

A resume starts work, so it gets no more than a start here would. The gateway chooses the new run's
id, because a caller who could choose it could take another's, or learn that it is in use.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from temporalio.client import WorkflowExecutionDescription

from countermand.addons.bulk.blocks import BlockReader
from countermand.addons.bulk.rules import blocking
from countermand.client import rpc
from countermand.client.repairs.decisions import SAME_INPUT
from countermand.client.run import Run
from countermand.gateway.callers import Caller, HttpError
from countermand.gateway.delegations import unknown_agent
from countermand.gateway.runs import Runs
from countermand.model import names
from countermand.model.errors import UsageError
from countermand.model.lineage import RootRun
from countermand.model.messages import Options
from countermand.model.outcome import Outcome
from countermand.model.values import Budget
from countermand.model.views.forecast import Forecast
from countermand.saga.delegation import Delegation


@dataclass
class Orders:
    """One caller's orders about one run of theirs."""

    runs: Runs
    caller: Caller
    by: str
    found: WorkflowExecutionDescription
    delegation: Delegation[Any, Any]

    @classmethod
    async def about(
        cls,
        id: str,
        runs: Runs,
        caller: Caller,
        by: str,
        served: Mapping[str, Delegation[Any, Any]],
    ) -> "Orders":
        caller.need("agents:run")
        found = await runs.find(caller, id, served)
        return cls(runs, caller, by, found, served[found.workflow_type])

    @property
    def run(self) -> Run:
        return self.runs.client.run(self.found.id)

    async def undo(
        self, work: list[str] | None, *, dry_run: bool, force: bool = False
    ) -> Outcome | Forecast:
        if work == []:
            raise UsageError("names is empty; name some work, or leave it out to undo all")
        if dry_run:
            return await self.run.forecast_undo(*work or (), force=force)
        return await self.run.undo(*work or (), by=self.by, force=force)

    async def resume(
        self,
        new_id: str,
        input: Any = SAME_INPUT,
        asked: Options | None = None,
        *,
        dry_run: bool,
        force: bool = False,
    ) -> Run | Forecast:
        """If it had been resumed already, the run that this gives has another id."""
        if input is not SAME_INPUT:
            self.delegation.check_input(input)
            if fault := unknown_agent(self.delegation, input, self.runs.client.config.agents):
                raise UsageError(": ".join(fault))
        limits = self._allowed(asked or Options()).model_dump(include={"budget", "deadline"})
        await self._check_blocks(new_id)
        if dry_run:
            return await self.run.forecast_resume(input, id=new_id, force=force, **limits)
        newer = await self.run.resume(input, id=new_id, by=self.by, force=force, **limits)
        await self.runs.find(self.caller, newer.id, [self.delegation.name])
        return newer

    def _allowed(self, asked: Options) -> Options:
        """What neither the caller nor this server gives stays as the old run had it."""
        most = self.runs.limits.over(self.delegation.defaults)
        if asked.budget is not None and most.budget is not None:
            asked.budget = Budget.model_validate(most.budget.plain() | asked.budget.plain())
            if most.budget.overshoot(asked.budget):
                amounts = (f"{amount} {unit}" for unit, amount in most.budget.plain().items())
                self._need_admin(f"a budget over {' and '.join(amounts)}")
        if asked.deadline and most.deadline is not None and asked.deadline > most.deadline:
            self._need_admin(f"a deadline over {most.deadline:g} s")
        return asked.over(self.runs.limits)

    def _need_admin(self, what: str) -> None:
        if not self.caller.is_admin:
            raise HttpError(403, f"{what}, which is what a start gets, needs agents:admin")

    async def _check_blocks(self, id: str) -> None:
        """A block would cancel the new run, and so undo all that the old one has kept."""
        client = self.runs.client
        with rpc.translated(client.temporal):
            had = Options.model_validate(await self.found.memo_value(names.OPTIONS, {}))
            blocks = await BlockReader(client.temporal, client.task_queue).read()
        root = RootRun(
            id=id,
            delegation=self.delegation.name,
            principal=had.principal,
            labels=had.labels,
            started=0,
        )
        if blocking(blocks, root):
            raise UsageError(f"{self.found.id} cannot be resumed while a block on it is in force")
