"""`POST /runs:VERB`: what A2A has no operation for. Bulk cancels, dry runs, undo and resume."""

from collections.abc import Callable, Mapping
from typing import Any

from a2a.utils.errors import A2AError
from pydantic import BaseModel, ConfigDict, Field, ValidationError

from countermand.addons.bulk import client as bulk
from countermand.addons.bulk.rules import BulkCancel, Reach, Selector
from countermand.agents.a2a.wire import Json
from countermand.client import a2a_task
from countermand.client.a2a_task import Origin
from countermand.client.client import Client
from countermand.client.listing_lag import ListingBehind
from countermand.client.repairs.decisions import SAME_INPUT
from countermand.client.rpc import translated
from countermand.gateway.a2a import wire
from countermand.gateway.a2a.tasks import Tasks
from countermand.gateway.callers import Caller, HttpError
from countermand.gateway.orders import Orders
from countermand.gateway.runs import Runs
from countermand.model import names
from countermand.model.errors import Unavailable, UnknownRun, UsageError, describe
from countermand.model.messages import CancelRequest, Options
from countermand.model.values import Reason
from countermand.model.views.forecast import Forecast
from countermand.saga.delegation import Delegation

PATHS = ("/runs:cancel", "/runs:unblock", "/runs:undo", "/runs:resume")


class _Body(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class _Unblock(_Body):
    labels: dict[str, str] = Field(default_factory=dict)
    delegation: str | None = None
    principal: str | None = None
    agent: str | None = None

    def selector(self) -> Selector:
        return bulk.selector_of(**self.model_dump(include={*_Unblock.model_fields}))


class _Order(_Body):
    dry_run: bool = Field(default=False, alias="dryRun")


class _Cancel(_Order):
    reason: str | None = None
    note: str | None = None

    def reason_of(self, caller: Caller) -> Reason:
        given = {"code": self.reason, "by": caller.by(), "note": self.note}
        return CancelRequest.read(given).reason


class _CancelAll(_Cancel, _Unblock):
    keep: bool = False
    block: bool = False


class _CancelOne(_Cancel):
    id: str
    keep: bool | list[str] = False


class _Undo(_Order):
    id: str
    names: list[str] | None = None
    force: bool = False


class _Resume(_Order):
    id: str
    input: Any = None
    budget: dict[str, Any] | float | str | None = None
    deadline: float | str | None = None
    force: bool = False


class Routes:
    def __init__(self, client: Client, served: Mapping[str, Delegation[Any, Any]]) -> None:
        self._client = client
        self._runs = Runs(client, "a2a")
        self._served = served

    async def serve(self, caller: Caller, path: str, body: bytes, wait: Callable[[], None]) -> Json:
        """`wait` is called before anything that waits for a worker, and may refuse."""
        try:
            given = wire.parse(body, "")
            with translated(self._client.temporal):
                match path.removeprefix("/runs:"):
                    case "cancel" if "id" in given:
                        return await self._cancel(caller, _CancelOne.model_validate(given))
                    case "cancel":
                        return await self._cancel_all(caller, _CancelAll.model_validate(given))
                    case "undo":
                        return await self._undo(caller, _Undo.model_validate(given), wait)
                    case "resume":
                        return await self._resume(caller, _Resume.model_validate(given), wait)
                caller.need("agents:admin")
                await bulk.unblock(self._client, _Unblock.model_validate(given).selector())
                return {"unblocked": True}
        except UnknownRun as error:
            raise HttpError(404, str(error)) from None
        except (A2AError, ValidationError, UsageError) as error:
            raise HttpError(
                400, str(error) if isinstance(error, A2AError) else describe(error)
            ) from None
        except ListingBehind as error:
            raise HttpError(503, str(error)) from None
        except Unavailable:
            away = "Temporal cannot be reached; the request is safe to repeat"
            raise HttpError(503, away) from None

    async def _cancel_all(self, caller: Caller, given: _CancelAll) -> Json:
        caller.need("agents:admin" if given.block else "agents:run")
        order = BulkCancel(
            selector=given.selector(),
            reason=given.reason_of(caller),
            door="a2a",
            task_queue=self._client.task_queue,
            keep=given.keep,
        )
        if not caller.is_admin:
            order.reach = Reach(principal=caller.principal, delegations=[*self._served])
            if given.delegation not in (None, *order.reach.delegations):
                raise UsageError(f"no delegation called {given.delegation!r} is served here")
        done = await bulk.cancel_all(self._client, order, block=given.block, dry_run=given.dry_run)
        return done.model_dump(mode="json")

    async def _cancel(self, caller: Caller, given: _CancelOne) -> Json:
        run = (await self._orders(caller, given.id)).run
        if given.dry_run:
            return _foreseen(await run.forecast(keep=given.keep))
        receipt = await self._runs.cancel(run, given.reason_of(caller), keep=given.keep)
        return await self._task(run.id) | {"answer": receipt.answer}

    async def _undo(self, caller: Caller, given: _Undo, wait: Callable[[], None]) -> Json:
        orders = await self._orders(caller, given.id)
        wait()
        done = await orders.undo(given.names, dry_run=given.dry_run, force=given.force)
        return _foreseen(done) if isinstance(done, Forecast) else await self._task(done.id)

    async def _resume(self, caller: Caller, given: _Resume, wait: Callable[[], None]) -> Json:
        orders = await self._orders(caller, given.id)
        asked = Options.model_validate({"budget": given.budget, "deadline": given.deadline})
        input = given.input if "input" in given.model_fields_set else SAME_INPUT
        origin = Origin.model_validate(await orders.found.memo_value(names.A2A_ORIGIN, {}))
        id = Tasks(self._runs).new_id(orders.delegation.name, caller, origin.context_id or given.id)
        wait()
        done = await orders.resume(id, input, asked, dry_run=given.dry_run, force=given.force)
        if isinstance(done, Forecast):
            return _foreseen(done)
        return await self._task(done.id) | {"answer": "accepted" if done.id == id else "too-late"}

    async def _orders(self, caller: Caller, id: str) -> Orders:
        return await Orders.about(id, self._runs, caller, caller.by(), self._served)

    async def _task(self, id: str) -> Json:
        return {"task": (await a2a_task.read(self._client, id)).task()}


def _foreseen(forecast: Forecast) -> Json:
    return {"forecast": a2a_task.camel(forecast.model_dump(mode="json"))}
