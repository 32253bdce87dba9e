"""What a client can learn of the namespace and of the workers behind a task queue."""

from datetime import timedelta
from typing import Any

from temporalio.api.namespace.v1 import NamespaceInfo
from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest
from temporalio.client import Client, WorkflowQueryFailedError
from temporalio.common import WorkflowIDConflictPolicy
from temporalio.service import RPCError, RPCStatusCode

from countermand.client import versions
from countermand.client.rpc import is_gone, translated
from countermand.model import names
from countermand.saga.visibility import KEYS
from countermand.settings import visibility_reads

_QUERY_WAIT = timedelta(seconds=3)


async def info(client: Client) -> NamespaceInfo:
    request = DescribeNamespaceRequest(namespace=client.namespace)
    return (await client.workflow_service.describe_namespace(request, retry=True)).namespace_info


async def pollers(client: Client, task_queue: str, workflows: bool = True) -> list[str]:
    """The identities of the workers that have polled the queue of late, and get new work."""
    return (await versions.routing(client, task_queue, workflows)).taking_new_runs()


async def ask_workers(client: Client, task_queue: str, name: str, *value: Any) -> str | None:
    """What a worker finds wrong with this start: "" if nothing, and None if none answers."""
    return await _ask(client, task_queue, names.CHECK, name, bool(value), (*value, None)[0])


async def unknown_key(client: Client, task_queue: str, name: str, value: Any) -> str | None:
    """What a worker says of a key in this input that the delegation would pass over."""
    with translated(client):
        return await _ask(client, task_queue, names.CHECK_KEYS, name, value)


async def _ask(client: Client, task_queue: str, query: str, *arguments: Any) -> str | None:
    if not await pollers(client, task_queue):
        return None
    catalog = client.get_workflow_handle(names.catalog_id(task_queue))
    for _ in range(2):
        try:
            return str(await catalog.query(query, args=arguments, rpc_timeout=_QUERY_WAIT) or "")
        except WorkflowQueryFailedError:
            break
        except RPCError as error:
            if not is_gone(error):
                break
        await client.start_workflow(
            names.CATALOG,
            id=catalog.id,
            task_queue=task_queue,
            id_conflict_policy=WorkflowIDConflictPolicy.USE_EXISTING,
        )
    return None


async def is_searchable(client: Client) -> bool:
    """Whether all our search attributes are registered. A reader's rights are enough for this."""
    return await _are_registered(client, [key.name for key in KEYS])


async def has_labels(client: Client) -> bool:
    return await _are_registered(client, [names.LABELS])


async def _are_registered(client: Client, attributes: list[str]) -> bool:
    query = " AND ".join(f"{name} IS NOT NULL" for name in attributes)
    try:
        await visibility_reads.count(client, f"WorkflowId = '{names.CATALOG}' AND {query}")
    except RPCError as error:
        if error.status in (RPCStatusCode.INVALID_ARGUMENT, RPCStatusCode.PERMISSION_DENIED):
            return False
        raise
    return True
