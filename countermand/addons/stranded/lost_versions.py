"""Looks for workflows whose version has no worker. No task of theirs fails, so nothing tells."""

import asyncio
import logging

from temporalio.client import Client

from countermand.addons.stranded.client import stop_if_stranded
from countermand.client import rpc, versions
from countermand.client.repairs import orphans
from countermand.model import names
from countermand.model.errors import describe
from countermand.settings import visibility_reads
from countermand.worker.state import WorkerState

logger = logging.getLogger(__name__)


async def keep_looking(state: WorkerState) -> None:
    seen: dict[str, int] = {}
    while True:
        await asyncio.sleep(max(state.config.sweep_every, 1))
        try:
            seen = await _look(state.client, state.task_queue, seen)
        except Exception as error:
            fields = {"error": describe(error)}
            logger.warning("pinned runs were not looked at", extra={"fields": fields})


async def _look(client: Client, task_queue: str, seen: dict[str, int]) -> dict[str, int]:
    """Takes and gives the lengths of the histories whose cancels have been passed on."""
    routing, lengths = await versions.routing(client, task_queue), {}
    async for listed in visibility_reads.workflows(client, routing.query_for_stranded()):
        is_follow_up = listed.workflow_type == names.FOLLOW_UP
        if not (is_follow_up or orphans.is_ours(listed)):
            continue
        run = await rpc.describe(client, listed.id, listed.run_id)
        if run is None or run.close_time is not None or routing.strands(run) is None:
            continue
        if is_follow_up:  # It has its run's version until its first task, or someone has pinned it.
            await versions.unpin(client, run)
        elif versions.waited(run):
            if run.history_length > seen.get(run.run_id, 0):
                await stop_if_stranded(client, run.id, run.run_id)
            lengths[run.run_id] = run.history_length
    return lengths
