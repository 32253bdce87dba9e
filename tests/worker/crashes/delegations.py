"""The trip's charge and refund, with attempts so short that a dead worker is soon missed."""

from datetime import timedelta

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
