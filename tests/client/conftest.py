import time
from types import SimpleNamespace

import pytest
from temporalio.client import WorkflowExecutionAsyncIterator


@pytest.fixture
def late_listing(monkeypatch):
    """Temporal lists no workflow until `late_listing.seconds` after its start."""
    fetch, lag = WorkflowExecutionAsyncIterator.fetch_next_page, SimpleNamespace(seconds=0)

    async def fetch_late(self, **options):
        await fetch(self, **options)
        known = time.time() - lag.seconds
        self._current_page = [e for e in self._current_page if e.start_time.timestamp() < known]

    monkeypatch.setattr(WorkflowExecutionAsyncIterator, "fetch_next_page", fetch_late)
    return lag
