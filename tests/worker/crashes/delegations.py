"""The trip's charge and refund, with attempts so short that a dead worker is soon missed."""

from datetime import timedelta

from temporalio import workflow
from temporalio.common import RetryPolicy

from activities.trip import Order, authorize_card
from compensations.trip import void_card
from countermand import Saga, delegation


@delegation(grace="5m")
async def payment(saga: Saga, order: Order) -> None:
    await saga.step(
        authorize_card,
        order,
        timeout=2,
        retry_policy=RetryPolicy(initial_interval=timedelta(milliseconds=100)),
        undo=void_card,
        undo_timeout=2,
        undo_attempts=20,
    )
    await saga.approve("Go on?")


@delegation(grace="5m")
async def local_payment(saga: Saga, order: Order) -> None:
    async with saga.as_step("card", input=order, undo=void_card):
        await workflow.execute_local_activity(
            authorize_card, order, start_to_close_timeout=timedelta(seconds=2)
        )
