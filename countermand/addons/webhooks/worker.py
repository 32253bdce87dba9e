"""The activities that wait for a run's news and post it to a webhook."""

import asyncio
import contextlib
import logging
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from secrets import token_hex
from typing import Any

from pydantic_core import to_json
from temporalio import activity
from temporalio.converter import DataConverter
from temporalio.exceptions import ApplicationError

from countermand.addons.webhooks.key import WebhookKey
from countermand.addons.webhooks.workflow import News, Subscription, Webhook
from countermand.client import a2a_task
from countermand.client.client import Client
from countermand.client.rpc import translated
from countermand.model import names
from countermand.model.errors import UnknownRun
from countermand.model.values import Part, Record
from countermand.settings.config import Config
from countermand.settings.converter import fetch, store_part
from countermand.step.context import heartbeats
from countermand.worker.state import WorkerHooks, WorkerState
from countermand.worker.tasks.watches import next_pace, paced_heartbeats

_REPLY_SECONDS = 15
_posting = ContextVar("countermand.posting", default=False)


class Target(Record):
    """Where a webhook is, and what it wants to be shown. It is kept in the store."""

    id: str
    url: str
    token: str = ""
    scheme: str = ""
    credentials: str = ""
    old: bool = False
    """Its owner speaks A2A 0.3."""

    async def put_away(self, converter: DataConverter, key: WebhookKey) -> Part:
        """Each call makes a value of its own, which can be discarded and cannot be guessed."""
        if key:
            return await store_part(converter, Part(text=key.encrypt(self.model_dump_json())))
        return await store_part(converter, Part(data={**self.plain(), "salt": token_hex()}))

    @classmethod
    async def behind(cls, converter: DataConverter, key: WebhookKey, reference: Part) -> "Target":
        part = await fetch(converter, reference)
        if part.text is not None:
            return cls.model_validate_json(key.decrypt(part.text))
        return cls.model_validate(part.data)

    def headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/json"}
        if self.token:
            headers["X-A2A-Notification-Token"] = self.token
        if self.credentials:
            headers["Authorization"] = f"{self.scheme or 'Bearer'} {self.credentials}"
        return headers


class Webhooks(WorkerHooks):
    workflows = (Webhook,)

    def __init__(self, state: WorkerState) -> None:
        super().__init__(state)
        self._key = WebhookKey(state.config)

    def watch_activities(self) -> list[Callable[..., Any]]:
        return [await_news, self.post]

    @activity.defn(name=names.POST_NEWS)
    async def post(self, given: dict[str, Any]) -> dict[str, Any]:
        return await post_news(given, self._key)


@activity.defn(name=names.AWAIT_NEWS)
async def await_news(given: dict[str, Any]) -> dict[str, Any]:
    """Gives the old stamp if this worker is stopping, or the wait is due a slower heartbeat."""
    subscription = Subscription.model_validate(given)
    waiting = asyncio.create_task(a2a_task.at_rest(_client(), subscription.run, subscription.told))
    stopping = asyncio.create_task(activity.wait_for_worker_shutdown())
    try:
        with _attending(), paced_heartbeats():
            age = pace[0] if (pace := next_pace()) else None
            await asyncio.wait(
                [waiting, stopping], timeout=age, return_when=asyncio.FIRST_COMPLETED
            )
            news = _news(waiting.result()) if waiting.done() else News(stamp=subscription.told)
            return news.plain()
    finally:
        waiting.cancel()
        stopping.cancel()


async def post_news(given: dict[str, Any], key: WebhookKey) -> dict[str, Any]:
    """Each attempt posts the task as it stands then."""
    subscription, client = Subscription.model_validate(given), _client()
    with _attending(), heartbeats():
        if await _is_another(client, subscription):
            raise UnknownRun
        view = await a2a_task.read(client, subscription.run)
        if view.resting:
            target = await Target.behind(client.temporal.data_converter, key, subscription.target)
            await _post(target, view.task(old=True) if target.old else {"task": view.task()})
    return _news(view).plain()


async def _is_another(client: Client, subscription: Subscription) -> bool:
    """Once Temporal has forgotten a run, someone else may take its id."""
    with translated(client.temporal, subscription.run):
        run = await client.temporal.get_workflow_handle(subscription.run).describe()
    return run.raw_info.first_run_id != subscription.execution


def _news(view: a2a_task.TaskView) -> News:
    return News(stamp=view.stamp, final=view.outcome.settled)


@contextlib.contextmanager
def _attending() -> Iterator[None]:
    try:
        yield
    except UnknownRun:
        raise ApplicationError("Temporal no longer has the run", non_retryable=True) from None


async def _post(target: Target, body: Any) -> None:
    """A failure enters history and the log, so it quotes neither the request nor the reply."""
    import httpx  # Slow to import, and many workers never need it.

    content = to_json(body, inf_nan_mode="null")
    for name in ("httpx", "httpcore.connection", "httpcore.http11", "httpcore.proxy"):
        logging.getLogger(name).addFilter(_is_not_of_a_post)
    before = _posting.set(True)
    try:
        async with (
            asyncio.timeout(_REPLY_SECONDS),
            httpx.AsyncClient(timeout=None, follow_redirects=False) as http,
            http.stream("POST", target.url, content=content, headers=target.headers()) as reply,
        ):
            fault = None if reply.is_success else f"answered HTTP {reply.status_code}"
    except (httpx.HTTPError, httpx.InvalidURL, TimeoutError) as error:
        fault = f"gave no answer ({type(error).__name__})"
    finally:
        _posting.reset(before)
    if fault:
        raise ApplicationError(f"the webhook {fault}")


def _is_not_of_a_post(record: logging.LogRecord) -> bool:
    """httpx logs each URL, and a worker with the plugin has its program's own log levels."""
    return not _posting.get()


def _client() -> Client:
    return Client(activity.client(), config=Config())
