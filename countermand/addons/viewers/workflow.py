"""The workflow beside a run that is being streamed. It outlives any gateway."""

import contextlib
from typing import Any

from temporalio import workflow
from temporalio.exceptions import FailureError

from countermand.addons.viewers.rules import SECOND_CHANCE, Presence, Viewers
from countermand.model import names
from countermand.saga.versioning import service_workflow

_EVENTS = 1000


@service_workflow(names.VIEWERS, sandboxed=False)
class CancelUnviewed:
    """It is started together with its first signal, and again by any that finds it closed."""

    @workflow.init
    def __init__(self, given: dict[str, Any]) -> None:
        self._viewers = Viewers.model_validate(given)
        self._heard = 0

    @workflow.signal(name=names.PRESENCE)
    def presence(self, news: dict[str, Any]) -> None:
        self._viewers.take(Presence.model_validate(news), workflow.time())
        self._heard += 1

    @workflow.run
    async def run(self, given: dict[str, Any]) -> None:
        viewers = self._viewers
        while (until := viewers.until) is not None:
            if workflow.info().get_current_history_length() > _EVENTS:
                workflow.continue_as_new(viewers.plain())
            if until > workflow.time():
                await self._wait_for_a_sooner_time(until)
            elif not (viewers.attached and await self._hears_within(SECOND_CHANCE)):
                assert viewers.cancel is not None
                run = workflow.get_external_workflow_handle(viewers.run)
                with contextlib.suppress(FailureError):  # It has closed.
                    await run.signal(names.CANCEL, viewers.cancel.plain())
                return

    async def _wait_for_a_sooner_time(self, until: float) -> None:
        """A report that only puts the time off needs no new timer."""
        with contextlib.suppress(TimeoutError):
            await workflow.wait_condition(
                lambda: (self._viewers.until or 0) < until,
                timeout=max(until - workflow.time(), 0.001),
            )

    async def _hears_within(self, seconds: float) -> bool:
        before = self._heard
        with contextlib.suppress(TimeoutError):
            await workflow.wait_condition(lambda: self._heard > before, timeout=seconds)
        return self._heard > before
