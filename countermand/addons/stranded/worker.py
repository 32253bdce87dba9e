"""A worker's part in stopping the children of a run that cannot."""

from temporalio.client import Client

from countermand.addons.stranded.client import stop_children
from countermand.addons.stranded.workflow import StopStranded
from countermand.client.history.tree import RunTree
from countermand.worker.state import WorkerHooks


class StrandedRuns(WorkerHooks):
    control_workflows = (StopStranded,)

    async def stop_without_store(self, client: Client, known: RunTree) -> None:
        await stop_children(client, known)
