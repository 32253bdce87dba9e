"""What every worker serves, besides the core and the user's own code."""

from collections.abc import Callable
from typing import Any

from temporalio import activity

from countermand.builtin.fanout.delegation import AgentCheck, fanout
from countermand.builtin.fanout.undo import send_undo
from countermand.saga.definition import Delegation
from countermand.saga.webhook import AWAIT_NEWS, Webhook
from countermand.settings.config import Config
from countermand.worker.leases import Leases
from countermand.worker.webhooks import await_news, post_news

DELEGATIONS: list[Delegation[Any, Any]] = [fanout]
"""A user's delegation of the same name takes the place of one of these."""
WORKFLOWS: list[type] = [Webhook]


def watchers(leases: Leases) -> list[Callable[..., Any]]:
    """These wait on others for long, so they run on the watch queue and hold no step's slot."""

    @activity.defn(name=AWAIT_NEWS)
    async def leased(given: dict[str, Any]) -> dict[str, Any]:
        return await leases.run(await_news(given))

    return [leased, post_news]


def activities(config: Config) -> list[Callable[..., Any]]:
    """They run on the worker's own task queue, as steps and undos do."""
    return [AgentCheck(config).check, send_undo]
