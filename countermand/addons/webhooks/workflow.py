"""The workflow behind one webhook of one run. It outlives any gateway and any worker."""

from datetime import timedelta
from typing import Any

from temporalio import workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, CancelledError

from countermand.model import names
from countermand.model.values import Part, Record
from countermand.saga.versioning import service_workflow

_KEEP_TRYING = timedelta(hours=24)
SILENCES = (15, 100, 300)
"""The heartbeat time-outs of the waits for one piece of news, in turn."""


class Subscription(Record):
    run: str
    execution: str
    target: Part
    """A reference into the store: a webhook's URL and credentials never enter this history."""
    told: str = ""
    """The stamp of the status that was last posted."""


class News(Record):
    stamp: str
    final: bool = False


@service_workflow(names.WEBHOOK)
class Webhook:
    """Posts the task whenever it asks something new, and once it has settled."""

    @workflow.run
    async def run(self, given: dict[str, Any] | None) -> None:
        if given is None:
            return  # It stands in the place of a webhook that was deleted.
        subscription = Subscription.model_validate(given)
        waits = 0
        while not workflow.info().is_continue_as_new_suggested():
            news = await _call(
                names.AWAIT_NEWS,
                subscription,
                start_to_close_timeout=timedelta(days=3650),
                heartbeat_timeout=timedelta(seconds=SILENCES[min(waits, len(SILENCES) - 1)]),
                retry_policy=RetryPolicy(maximum_interval=timedelta(seconds=30)),
            )
            waits = waits + 1 if news.stamp == subscription.told else 0
            if news.stamp == subscription.told:
                continue
            try:
                news = await _post(subscription)
            except ActivityError as error:
                # A question that could not be delivered must not cost the final event.
                if news.final or isinstance(error.cause, CancelledError):
                    raise
            if news.final:
                return
            subscription.told = news.stamp
        workflow.continue_as_new(subscription.plain())


async def _post(subscription: Subscription) -> News:
    return await _call(
        names.POST_NEWS,
        subscription,
        start_to_close_timeout=timedelta(minutes=2),
        schedule_to_close_timeout=_KEEP_TRYING,
        heartbeat_timeout=timedelta(seconds=15),
        retry_policy=RetryPolicy(maximum_interval=timedelta(minutes=5)),
    )


async def _call(activity: str, subscription: Subscription, **options: Any) -> News:
    queue = names.watch_queue(workflow.info().task_queue)
    return News.model_validate(
        await workflow.execute_activity(activity, subscription.plain(), task_queue=queue, **options)
    )
