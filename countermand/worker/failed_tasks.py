"""Whenever a run's workflow task fails on this worker, sees to any cancel that it cannot act on."""

import asyncio
import logging

from temporalio.bridge.proto.workflow_activation import RemoveFromCache
from temporalio.client import Client
from temporalio.worker import Worker

from countermand.addons.stranded import client as stranded
from countermand.client.repairs import orphans
from countermand.model.errors import describe

_FAILURES = (RemoveFromCache.NONDETERMINISM, RemoveFromCache.LANG_FAIL, RemoveFromCache.FATAL)
_PAUSES = (0, 0.5, 2, 5)
"""A run that has just started takes a moment to be listed."""

logger = logging.getLogger(__name__)


class FailedTasks:
    def __init__(self, worker: Worker, client: Client) -> None:
        self._client = client
        self._checks: set[asyncio.Task[None]] = set()
        self._turns = asyncio.Semaphore(4)
        # The SDK has no public way to learn of a failed task. Each is followed by an eviction.
        assert worker._workflow_worker is not None
        worker._workflow_worker._on_eviction_hook = self._evicted

    def close(self) -> None:
        for check in self._checks:
            check.cancel()

    def _evicted(self, execution: str, job: RemoveFromCache) -> None:
        if job.reason in _FAILURES:
            self._checks.add(check := asyncio.create_task(self._check(execution)))
            check.add_done_callback(self._checks.discard)

    async def _check(self, execution: str) -> None:
        try:
            for pause in _PAUSES:
                await asyncio.sleep(pause)
                async with self._turns:
                    async for run in self._client.list_workflows(f"RunId = '{execution}'"):
                        if orphans.is_ours(run):
                            await stranded.stop_if_stranded(self._client, run.id, execution)
                        return
        except Exception as error:
            logger.warning(
                "a stranded run was not read", extra={"fields": {"error": describe(error)}}
            )
