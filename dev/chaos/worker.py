"""A worker for the chaos run. An argument takes a part out, to show that the checker notices."""

import asyncio
import sys
from collections.abc import AsyncIterator
from typing import Any

from temporalio.worker import ActivityInboundInterceptor, ExecuteActivityInput, Interceptor

import countermand
from countermand.agents.a2a.agent import A2AAgent
from countermand.model.calls import Report
from countermand.worker import logs
from countermand.worker.serve import serve_until_stopped
from dev.chaos import delegations


class _SkipsUndos(ActivityInboundInterceptor):
    async def execute_activity(self, input: ExecuteActivityInput) -> Any:
        if input.fn in (delegations.void, delegations.recall):
            return None
        return await super().execute_activity(input)


class _WithoutUndo(Interceptor):
    def intercept_activity(self, next: ActivityInboundInterceptor) -> ActivityInboundInterceptor:
        return _SkipsUndos(next)


async def _take_for_stopped(*_: object) -> AsyncIterator[Report]:
    yield Report(state="canceled")


async def main(without: list[str]) -> None:
    logs.configure(level="warning")
    if "cancel" in without:
        A2AAgent.stop = _take_for_stopped  # type: ignore[assignment]
    await serve_until_stopped(
        await countermand.connect(),
        [delegations],
        ready=lambda _: print("up", flush=True),
        interceptors=[_WithoutUndo()] * ("undo" in without),
    )


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1:]))
