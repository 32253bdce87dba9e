"""A worker whose steps, effects, undos, sends and child delegations act out a trial's faults.

        before                  during                          after
cancel  it never acts           it acts, and its result is lost  its result arrives
fail    it fails, not acting    it acts, and is tried again      it acts, and fails for good
"""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from datetime import timedelta
from functools import partial
from typing import Any

from temporalio import activity, workflow
from temporalio.exceptions import ActivityError, ApplicationError, ApplicationErrorCategory
from temporalio.worker import (
    ActivityInboundInterceptor,
    ExecuteActivityInput,
    ExecuteWorkflowInput,
    Interceptor,
    WorkflowInboundInterceptor,
    WorkflowInterceptorClassInput,
)

from countermand.agents.base import Agent, KeepsSessions, Reports
from countermand.model import names
from countermand.model.calls import Call, Report
from countermand.model.values import Identity
from countermand.settings.config import Config
from countermand.testing.explorer.explored_run import ExploredRun
from countermand.testing.explorer.points import Site
from countermand.worker.discovery import Source
from countermand.worker.plugin import CountermandPlugin
from countermand.worker.steps import effect_calls

_GATE = f"{names.PREFIX}explorer-gate"
_BROKEN = "the explorer made it fail"


class Hooks(Interceptor):
    trial: ExploredRun

    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _Activity(next, lambda: self.trial)

    def workflow_interceptor_class(
        self, input: WorkflowInterceptorClassInput
    ) -> type[WorkflowInboundInterceptor]:
        return _Child

    @activity.defn(name=_GATE)
    async def gate(self, moment: str, key: str) -> None:
        if site := await self.trial.site("child", key):
            await self.trial.inject(moment, site)


class HookedPlugin(CountermandPlugin):
    def __init__(self, hooks: Hooks, source: Source, config: Config) -> None:
        super().__init__(source, config=config)
        self._hooks = hooks

    def _make_agent(self, name: str, identity: Identity | None) -> Agent:
        return _Sends(super()._make_agent(name, identity), lambda: self._hooks.trial)


class _Activity(ActivityInboundInterceptor):
    def __init__(self, next: ActivityInboundInterceptor, trial: Callable[[], ExploredRun]) -> None:
        super().__init__(next)
        self._trial = trial

    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        id, trial = activity.info().activity_id, self._trial()
        effect_calls.hook.set(partial(_pass_effect, trial))
        key = id.removesuffix(names.undo_id(""))
        # Activities that are no step, ours among them, have Temporal's plain numbers.
        site = None if id.isdigit() else await trial.site("step" if key == id else "undo", key)
        if site is None:
            return await super().execute_activity(input)
        await _before(trial, site)
        result = await super().execute_activity(input)
        await _after(trial, site)
        return result


async def _before(trial: ExploredRun, site: Site) -> None:
    if fault := await trial.inject("before", site):
        raise _failure(fault, again=site[0] == "undo")


async def _after(trial: ExploredRun, site: Site) -> None:
    if fault := await trial.inject("during", site):
        raise _failure(fault, again=fault == "fail")
    if await trial.inject("after", site) == "fail":
        raise _failure("fail", again=False)


async def _pass_effect(trial: ExploredRun, moment: str, key: str) -> None:
    """On the caller's event loop, in whatever thread that is."""
    site = await trial.effect_site(key)
    await (_before if moment == "before" else _after)(trial, site)


def _failure(fault: str, again: bool) -> ApplicationError:
    return ApplicationError(
        _BROKEN if fault == "fail" else "the explorer cut it off",
        non_retryable=not again,
        next_retry_delay=timedelta(milliseconds=1),
        category=ApplicationErrorCategory.BENIGN,  # Or each would be logged with a traceback.
    )


class _Child(WorkflowInboundInterceptor):
    async def execute_workflow(self, input: ExecuteWorkflowInput) -> Any:
        link = workflow.memo_value(names.LINK, None)
        if link is None:
            return await super().execute_workflow(input)
        await self._pass("before", link["key"])
        result = await super().execute_workflow(input)
        await self._pass("after", link["key"])
        return result

    async def _pass(self, moment: str, key: str) -> None:
        # The cancel that the gate sends lands here. The run still finds it, once it looks.
        with suppress(asyncio.CancelledError, ActivityError):
            await workflow.execute_activity(
                _GATE, args=[moment, key], start_to_close_timeout=timedelta(hours=1)
            )


class _Sends:
    """An adapter that passes all on to the real one."""

    def __init__(self, agent: Agent, trial: Callable[[], ExploredRun]) -> None:
        self.protocol, self.scrubber = agent.protocol, agent.scrubber
        self._agent = agent
        self._trial = trial

    @property
    def keeps_sessions_for(self) -> float | None:
        return self._agent.keeps_sessions_for if isinstance(self._agent, KeepsSessions) else None

    async def end_session(self, id: str) -> None:
        assert isinstance(self._agent, KeepsSessions)
        await self._agent.end_session(id)

    async def prepare(self) -> Report | None:
        return await self._agent.prepare()

    async def start(self, call: Call) -> Reports:
        trial = self._trial()
        site = await trial.site("send", call.key)
        if site and (fault := await trial.inject("before", site)):
            yield Report(state="unsent", detail=_failure(fault, again=False).message)
            return
        async with aclosing(self._relay(call, self._agent.start(call))) as reports:
            async for report in reports:
                yield report

    def watch(self, call: Call) -> Reports:
        return self._relay(call, self._agent.watch(call))

    def answer(self, call: Call) -> Reports:
        return self._relay(call, self._agent.answer(call))

    def stop(self, call: Call) -> Reports:
        return self._agent.stop(call)

    async def aclose(self) -> None:
        await self._agent.aclose()

    async def _relay(self, call: Call, reports: Reports) -> Reports:
        trial = self._trial()
        site = await trial.site("send", call.key)
        async with aclosing(reports):
            async for report in reports:
                # An agent that has been spoken to has named its task, or said something.
                accepted = report.task_id or report.chunks or report.state == "completed"
                if site and accepted and await trial.inject("during", site) == "fail":
                    yield Report(task_id=report.task_id, fault=_BROKEN)
                completed = report.state == "completed"
                if site and completed and await trial.inject("after", site) == "fail":
                    report = report.model_copy(update={"state": "failed", "detail": _BROKEN})
                yield report
