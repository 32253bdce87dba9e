"""The store's record of the namespaces that use it, so that a clean-up overlooks none."""

import os

from temporalio.client import Client

from countermand.client import namespace
from countermand.model import names
from countermand.model.values import Record
from countermand.settings.store import ContentStore, stores_of


class StoreUser(Record):
    id: str
    """Temporal's id of the namespace. Two servers may each have one of the same name."""
    namespace: str
    address: str
    folder: str | None = None
    """Where its first worker ran, which tells one project's `countermand dev` from another's."""

    def __str__(self) -> str:
        origin = f", first used from {self.folder}" if self.folder else ""
        return f"{self.namespace} at {self.address} (id {self.id}{origin})"


async def record(client: Client) -> None:
    stores, info = stores_of(client.data_converter), await namespace.info(client)
    if stores and names.TEMPORARY not in info.data:
        address = client.service_client.config.target_host
        user = StoreUser(
            id=info.id, namespace=client.namespace, address=address, folder=os.getcwd()
        )
        await stores[-1].put(user.id, user.model_dump_json().encode(), "namespaces")


async def recorded(store: ContentStore) -> list[StoreUser]:
    return [
        StoreUser.model_validate_json(await store.get(each.name, "namespaces"))
        for each in await store.contents("namespaces")
    ]
