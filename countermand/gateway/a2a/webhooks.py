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

from countermand.addons.webhooks.key import WebhookKey
from countermand.addons.webhooks.worker import Target
from countermand.addons.webhooks.workflow import Subscription
from countermand.client.client import Client
from countermand.client.rpc import is_gone
from countermand.gateway.a2a.inputs import invalid
from countermand.gateway.a2a.tasks import digest
from countermand.model import names
from countermand.model.errors import Lost
from countermand.model.values import Part
from countermand.saga import priorities
from countermand.settings.converter import discard, store_failure

SLOTS = 5
_MEMO = "countermand.webhook"
_FORMER = "countermand.former-webhook"
"""What a slot held before, so that a request which is repeated can finish discarding it."""
_LONGEST = 4096


@dataclass
class _Slot:
    id: str
    used: bool = False
    target: Target | None = None
    reference: Part | None = None
    former: Part | None = None


class Webhooks:
    def __init__(self, client: Client) -> None:
        self._client = client
        self._allowed = [httpx.URL(url) for url in client.config.gateway.webhooks]
        self._converter = client.temporal.data_converter
        self._key = WebhookKey(client.config)
        if self._allowed:
            self._key.check(self._converter)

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
            slots = await self._tidy_slots(run)
            same = [slot for slot in slots if slot.target and slot.target.id == target.id]
            free = [slot for slot in slots if slot.target is None]
            if same and same[0].target == target:
                return None
            if not (same or free):
                raise invalid("id", f"a task has at most {SLOTS} webhooks; delete one")
            slot = (same or free)[0]
            reference = await target.put_away(self._converter, self._key)
            try:
                subscription = Subscription(run=run.id, execution=execution, target=reference)
                return await self._fill(run, slot, subscription, replace=bool(same))
            except WorkflowAlreadyStartedError:
                await discard(self._converter, reference)  # Another request took the slot first.

    async def delete(self, run: WorkflowExecutionDescription, id: str) -> None:
        for slot in await self._tidy_slots(run):
            if slot.target and slot.target.id == id:
                await self._fill(run, slot, None, replace=True)

    async def _fill(
        self,
        run: WorkflowExecutionDescription,
        slot: _Slot,
        subscription: Subscription | None,
        replace: bool,
    ) -> None:
        reuse, conflict = WorkflowIDReusePolicy, WorkflowIDConflictPolicy
        handle = await self._client.temporal.start_workflow(
            names.WEBHOOK,
            subscription and subscription.plain(),
            id=slot.id,
            task_queue=self._client.task_queue,
            id_reuse_policy=reuse.ALLOW_DUPLICATE if slot.used else reuse.REJECT_DUPLICATE,
            id_conflict_policy=conflict.TERMINATE_EXISTING if replace else conflict.FAIL,
            priority=priorities.like(run),
            memo={
                _MEMO: subscription and subscription.target.plain(),
                _FORMER: slot.reference and slot.reference.plain(),
            },
        )
        if subscription is None:
            # A closed workflow's memo cannot change, so an empty one marks the slot as free.
            # It must close even with no worker up, or it would block the next.
            try:
                await handle.terminate(reason="the webhook was deleted")
            except RPCError as error:
                if not is_gone(error):
                    raise
        if slot.reference:
            await discard(self._converter, slot.reference)

    async def _tidy_slots(self, run: WorkflowExecutionDescription) -> list[_Slot]:
        slots = await self._slots(run)
        for former in filter(None, (slot.former for slot in slots)):
            await discard(self._converter, former)
        return slots

    async def _slots(self, run: WorkflowExecutionDescription) -> list[_Slot]:
        ids = (f"{names.WEBHOOK}/{run.raw_info.first_run_id}/{number}" for number in range(SLOTS))
        return await asyncio.gather(*map(self._slot, ids))

    async def _slot(self, id: str, tried: str | None = None) -> _Slot:
        temporal = self._client.temporal
        try:
            found = await temporal.get_workflow_handle(id).describe()
        except RPCError as error:
            if is_gone(error):
                return _Slot(id)
            raise
        slot, memo = _Slot(id, used=True), await found.memo()
        slot.reference, slot.former = (
            Part.model_validate(memo[key]) if memo.get(key) else None for key in (_MEMO, _FORMER)
        )
        try:
            if slot.reference:
                slot.target = await Target.behind(self._converter, self._key, slot.reference)
        except Exception as error:
            if found.run_id == tried or not isinstance(store_failure(error), Lost):
                raise
            return await self._slot(id, found.run_id)  # It may have been replaced just now.
        return slot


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
