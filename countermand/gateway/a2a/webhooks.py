"""Push notification configs. Each is a workflow in one of a run's few slots.

Slots have known ids, so they are read without a search and without a worker, and a config can be
listed the moment that it has been made.
"""

import asyncio
import re
from collections.abc import Sequence
from dataclasses import dataclass

import httpx
from a2a.types import AuthenticationInfo, TaskPushNotificationConfig
from a2a.utils.errors import PushNotificationNotSupportedError
from temporalio.client import WorkflowExecutionDescription
from temporalio.common import WorkflowIDConflictPolicy, WorkflowIDReusePolicy
from temporalio.exceptions import WorkflowAlreadyStartedError
from temporalio.service import RPCError

from countermand.client.client import Client
from countermand.client.rpc import is_gone
from countermand.gateway.a2a.inputs import invalid
from countermand.gateway.a2a.tasks import digest
from countermand.model import names
from countermand.model.values import Part
from countermand.saga.webhook import Subscription
from countermand.worker.webhooks import Target

SLOTS = 5
_MEMO = "countermand.webhook"
_LONGEST = 4096


@dataclass
class _Slot:
    id: str
    used: bool = False
    target: Target | None = None


class Webhooks:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._allowed = [httpx.URL(url) for url in client.config.gateway.webhooks]

    def check_offered(self) -> None:
        if not self._allowed:
            raise PushNotificationNotSupportedError(
                "no webhooks are allowed here; the config lists them under gateway.webhooks"
            )

    def target(self, config: TaskPushNotificationConfig, old: bool) -> Target:
        """Raises unless the config may be used."""
        self.check_offered()
        if len(config.url) > _LONGEST or not _is_allowed(config.url, self._allowed):
            raise invalid("url", "this webhook is not on the allow-list, gateway.webhooks")
        scheme, credentials = config.authentication.scheme, config.authentication.credentials
        if not re.fullmatch(r"[\w-]{0,50}", scheme, re.ASCII):
            raise invalid("authentication.scheme", "give one word, such as Bearer")
        secrets = {"token": config.token, "authentication.credentials": credentials}
        for field, text in secrets.items():
            if not (text.isascii() and text.isprintable() and len(text) <= _LONGEST):
                raise invalid(field, f"give one line of up to {_LONGEST} ASCII characters")
        if len(config.id) > 200:
            raise invalid("id", "give up to 200 characters")
        return Target(
            id=config.id or digest(config.url)[:16],
            url=config.url,
            token=config.token.strip(),
            scheme=scheme,
            credentials=credentials.strip(),
            old=old,
        )

    async def all(self, run: WorkflowExecutionDescription) -> list[Target]:
        return [slot.target for slot in await self._slots(run) if slot.target]

    async def put(self, run: WorkflowExecutionDescription, target: Target) -> None:
        """Putting the same one again changes nothing, so it is not posted to twice."""
        execution = run.raw_info.first_run_id
        while True:
            slots = await self._slots(run)
            same = [slot for slot in slots if slot.target and slot.target.id == target.id]
            free = [slot for slot in slots if slot.target is None]
            if same and same[0].target == target:
                return None
            if not (same or free):
                raise invalid("id", f"a task has at most {SLOTS} webhooks; delete one")
            slot = (same or free)[0]
            reference = await target.put_away(self._client.temporal.data_converter, execution)
            try:
                subscription = Subscription(run=run.id, execution=execution, target=reference)
                return await self._fill(slot, subscription, replace=bool(same))
            except WorkflowAlreadyStartedError:
                continue  # Another request took the slot first.

    async def delete(self, run: WorkflowExecutionDescription, id: str) -> None:
        for slot in await self._slots(run):
            if slot.target and slot.target.id == id:
                await self._fill(slot, None, replace=True)

    async def _fill(self, slot: _Slot, subscription: Subscription | None, replace: bool) -> None:
        reuse, conflict = WorkflowIDReusePolicy, WorkflowIDConflictPolicy
        handle = await self._client.temporal.start_workflow(
            names.WEBHOOK,
            subscription and subscription.plain(),
            id=slot.id,
            task_queue=self._client.task_queue,
            id_reuse_policy=reuse.ALLOW_DUPLICATE if slot.used else reuse.REJECT_DUPLICATE,
            id_conflict_policy=conflict.TERMINATE_EXISTING if replace else conflict.FAIL,
            memo={_MEMO: subscription and subscription.target.plain()},
        )
        if subscription is None:
            # A closed workflow's memo cannot change, so an empty one marks the slot as free.
            # It must close even with no worker up, or it would block the next.
            try:
                await handle.terminate(reason="the webhook was deleted")
            except RPCError as error:
                if not is_gone(error):
                    raise

    async def _slots(self, run: WorkflowExecutionDescription) -> list[_Slot]:
        ids = (f"{names.WEBHOOK}/{run.raw_info.first_run_id}/{number}" for number in range(SLOTS))
        return await asyncio.gather(*map(self._slot, ids))

    async def _slot(self, id: str) -> _Slot:
        temporal = self._client.temporal
        try:
            found = await temporal.get_workflow_handle(id).describe()
        except RPCError as error:
            if is_gone(error):
                return _Slot(id)
            raise
        if not (reference := await found.memo_value(_MEMO, None)):
            return _Slot(id, used=True)
        target = await Target.behind(temporal.data_converter, Part.model_validate(reference))
        return _Slot(id, used=True, target=target)


def shown(task: str, target: Target) -> TaskPushNotificationConfig:
    """The config without its secrets, which whoever may read a task has no need of."""
    authentication = AuthenticationInfo(scheme=target.scheme) if target.scheme else None
    return TaskPushNotificationConfig(
        id=target.id, task_id=task, url=target.url, authentication=authentication
    )


def _is_allowed(text: str, allowed: Sequence[httpx.URL]) -> bool:
    """Read by the parser that will post to it, so that the two cannot disagree."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        return False
    # A server may decode the path again, or take a backslash or a semicolon for a separator.
    if url.userinfo or re.search(r"\.\.|[%\\]", url.path):
        return False
    return any(
        (url.scheme, url.raw_host, url.port) == (base.scheme, base.raw_host, base.port)
        and f"{url.path}/".startswith(base.path.rstrip("/") + "/")
        for base in allowed
    )
