"""The activities that only a workflow of an earlier version asks for."""

from collections.abc import Callable
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError
from temporalio.service import RPCError

from countermand.client.rpc import in_parallel, is_gone
from countermand.model import names
from countermand.step.context import heartbeats


@activity.defn(name=names.TELL)
async def tell(batch: dict[str, Any]) -> None:
    """A root under 0.1.0 asks for this. Its descendants stop their agents without it."""


@activity.defn(name=names.END_WATCHES)
async def end_watches(listed: list[dict[str, str]]) -> None:
    """A worker of 0.2.0 has died, and Temporal would take 15 minutes to miss these activities."""

    async def end(watch: dict[str, str]) -> None:
        handle = activity.client().get_async_activity_handle(
            workflow_id=watch["run"], run_id=watch["execution"], activity_id=watch["activity"]
        )
        try:
            await handle.fail(ApplicationError("its worker has stopped"))
        except RPCError as error:
            if not is_gone(error):
                raise

    with heartbeats():
        await in_parallel(end, listed)


ACTIVITIES: list[Callable[..., Any]] = [tell, end_watches]
