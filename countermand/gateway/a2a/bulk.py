"""`POST /runs:cancel` and `POST /runs:unblock`: bulk cancels, which A2A has no operation for."""

from collections.abc import Iterable
from typing import Any

from a2a.utils.errors import A2AError
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from countermand.addons.bulk import client as bulk
from countermand.addons.bulk.rules import BulkCancel, Reach, Selector
from countermand.client.client import Client
from countermand.client.rpc import translated
from countermand.gateway.a2a import wire
from countermand.gateway.callers import Caller, HttpError
from countermand.model.errors import Unavailable, UsageError, describe
from countermand.model.messages import CancelRequest

CANCEL, UNBLOCK = "/runs:cancel", "/runs:unblock"


class _Unblock(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    labels: dict[str, str] = Field(default_factory=dict)
    delegation: str | None = None
    principal: str | None = None
    agent: str | None = None

    def selector(self) -> Selector:
        return bulk.selector_of(**self.model_dump(include={*_Unblock.model_fields}))


class _Cancel(_Unblock):
    reason: str | None = None
    note: str | None = None
    block: bool = False
    dry_run: bool = Field(default=False, alias="dryRun")


async def serve(
    client: Client, delegations: Iterable[str], caller: Caller, path: str, body: bytes
) -> dict[str, Any]:
    try:
        given = wire.parse(body, "")
        with translated(client.temporal):
            if path == CANCEL:
                return await _cancel(client, delegations, caller, _Cancel.model_validate(given))
            caller.need("agents:admin")
            await bulk.unblock(client, _Unblock.model_validate(given).selector())
            return {"unblocked": True}
    except (A2AError, ValidationError, UsageError) as error:
        raise HttpError(
            400, str(error) if isinstance(error, A2AError) else describe(error)
        ) from None
    except bulk.ListingBehind as error:
        raise HttpError(503, str(error)) from None
    except Unavailable:
        raise HttpError(503, "Temporal cannot be reached; the request is safe to repeat") from None


async def _cancel(
    client: Client, delegations: Iterable[str], caller: Caller, given: _Cancel
) -> dict[str, Any]:
    caller.need("agents:admin" if given.block else "agents:run")
    by = caller.by()
    order = BulkCancel(
        selector=given.selector(),
        reason=CancelRequest.read({"code": given.reason, "by": by, "note": given.note}).reason,
        door="a2a",
        task_queue=client.task_queue,
    )
    if not caller.is_admin:
        order.reach = Reach(principal=caller.principal, delegations=[*delegations])
        if given.delegation not in (None, *order.reach.delegations):
            raise UsageError(f"no delegation called {given.delegation!r} is served here")
    receipt = await bulk.cancel_all(client, order, block=given.block, dry_run=given.dry_run)
    return receipt.model_dump(mode="json")
