"""A store that namespaces may share, with its record of them, so that a clean-up overlooks none."""

import os
import time

from temporalio.api.workflowservice.v1 import DescribeNamespaceRequest

from countermand.model import names
from countermand.model.values import Record
from countermand.settings.store.content import ContentStore, Source

RECORD_EVERY = 600
"""Seconds. The record of a namespace that lives on may have been removed by mistake."""
_BEGINNING = "beginning"


class StoreUser(Record):
    id: str
    """Temporal's id of the namespace. Two servers may each have one of the same name."""
    namespace: str
    address: str
    folder: str | None = None
    """Where its first writer ran, which tells one project's `countermand dev` from another's."""
    temporary_since: float | None = None
    """Set if it ends with its local server. It is in use while its record is being renewed."""

    def __str__(self) -> str:
        origin = f", first used from {self.folder}" if self.folder else ""
        return f"{self.namespace} at {self.address} (id {self.id}{origin})"


class _Beginning(Record):
    time: float


class SharedStore(ContentStore):
    def __init__(self) -> None:
        super().__init__()
        self._recorded: tuple[Source, float] | None = None

    def advice(self, error: Exception) -> str:
        return "; every worker and client needs the same `store` in its config"

    async def has_values(self) -> bool:
        raise NotImplementedError

    async def keep(self, digest: str, content: bytes) -> None:
        namespace, when = self._recorded or (None, 0)
        if namespace != self.namespace or time.monotonic() - when > RECORD_EVERY:
            await self.record_use()
        await self.put(digest, content)

    async def record_use(self) -> None:
        client = await self.namespace.client()
        request = DescribeNamespaceRequest(namespace=client.namespace)
        found = await client.workflow_service.describe_namespace(request, retry=True)
        info = found.namespace_info
        user = StoreUser(
            id=info.id,
            namespace=client.namespace,
            address=client.service_client.config.target_host,
            folder=os.getcwd(),
            temporary_since=float(info.data.get(names.TEMPORARY, 0)) or None,
        )
        if await self._beginning() is None:
            beginning = _Beginning(time=time.time() if await self.has_values() else 0)
            await self.put(_BEGINNING, beginning.model_dump_json().encode(), "namespaces")
        await self.put(user.id, user.model_dump_json().encode(), "namespaces")
        self._recorded = self.namespace, time.monotonic()

    async def users(self) -> list[tuple[StoreUser, float]]:
        """Each with the time at which its record was last renewed."""
        return [
            (StoreUser.model_validate_json(await self.get(each.name, "namespaces")), each.written)
            for each in await self.contents("namespaces")
            if each.name != _BEGINNING
        ]

    async def recorded_since(self) -> float:
        """The writer of an older value may be in no record: clients of 0.2.0 made none."""
        beginning = await self._beginning()
        return time.time() if beginning is None else beginning

    async def _beginning(self) -> float | None:
        try:
            return _Beginning.model_validate_json(await self.get(_BEGINNING, "namespaces")).time
        except Exception as error:
            if self.may_be_missing(error):
                return None
            raise

    def may_be_missing(self, error: Exception) -> bool:
        return self.is_missing(error)
