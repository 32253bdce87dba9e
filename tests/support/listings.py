"""Makes Temporal's listing worse than the test server's, for the clients in this process."""

import time
from types import SimpleNamespace

import pytest
from temporalio.client import WorkflowExecutionAsyncIterator
from temporalio.service import RPCError, RPCStatusCode, WorkflowService

_READS = (
    "list_workflow_executions",
    "count_workflow_executions",
    "list_schedules",
    "list_activity_executions",
)


@pytest.fixture
def late_listing(monkeypatch):
    """Temporal lists no workflow until `late_listing.seconds` after its start, nor a type in
    `late_listing.never`.
    """
    fetch = WorkflowExecutionAsyncIterator.fetch_next_page
    lag = SimpleNamespace(seconds=0, never=())

    async def fetch_late(self, **options):
        await fetch(self, **options)
        known = time.time() - lag.seconds
        self._current_page = [
            e
            for e in self._current_page
            if e.start_time.timestamp() < known and e.workflow_type not in lag.never
        ]

    monkeypatch.setattr(WorkflowExecutionAsyncIterator, "fetch_next_page", fetch_late)
    return lag


@pytest.fixture
def throttled_listing(monkeypatch):
    """Temporal refuses the reads of its visibility store for which `refuses(number)` holds."""
    throttle = SimpleNamespace(refuses=lambda number: False, reads=0)

    def throttled(read):
        async def call(*arguments, **options):
            throttle.reads += 1
            if throttle.refuses(throttle.reads):
                raise RPCError(
                    "namespace rate limit exceeded", RPCStatusCode.RESOURCE_EXHAUSTED, b""
                )
            return await read(*arguments, **options)

        return call

    for name in _READS:
        monkeypatch.setattr(WorkflowService, name, throttled(getattr(WorkflowService, name)))
    return throttle
