"""Keeps reports for a run that was reset, until the run knows the work that they are about."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy

from countermand.model import names

_RETRIES = RetryPolicy(
    initial_interval=timedelta(seconds=0.2), maximum_interval=timedelta(seconds=30)
)


@workflow.defn(name=names.COURIER, sandboxed=False)
class Courier:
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
                retry_policy=_RETRIES,
            )
