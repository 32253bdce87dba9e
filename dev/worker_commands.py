"""Worker commands: from 1.32, a Temporal server can send a cancel straight to a worker."""

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client

_SETTINGS = ("frontend.WorkerCommandsEnabled", "system.enableCancelActivityWorkerCommand")


def arguments(on: bool) -> list[str]:
    """For `local_temporal`. An older server ignores them."""
    values = (f"{name}={str(on).lower()}" for name in _SETTINGS)
    return [word for each in values for word in ("--dynamic-config-value", each)]


async def are_on(client: Client) -> bool:
    request = DescribeNamespaceRequest(namespace=client.namespace)
    namespace = await client.workflow_service.describe_namespace(request)
    return namespace.namespace_info.capabilities.worker_commands
