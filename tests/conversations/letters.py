from temporalio import activity

from activities.trip import put
from countermand import Saga, delegation, history, step_key


@activity.defn
async def send(text: str) -> None:
    await put(f"letters/{step_key()}", {"to": "reader", "text": text})


@delegation
async def post(saga: Saga, text: str) -> str:
    """Writes its input, and how many messages came before it."""
    await saga.step(send, f"{text} {len(await history())}", timeout=2)
    if text == "0":
        await saga.ask("Go on?")
    return "sent"
