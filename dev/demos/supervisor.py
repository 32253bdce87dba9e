"""A model books a trip and is cancelled in mid-sentence. Its stream closes, and all is undone.

With `--model NAME`, the model is that one at OPENAI_BASE_URL, and not a scripted one.
"""

from functools import partial

from countermand.testing import Behaviour, ScriptedModel, SimulatedAgent, Turn
from dev.demos import real_model
from dev.demos.bank import Bank
from dev.demos.stage import perform, stage, watch

SCRIPT = [
    Turn(calls=[("airline", {"message": "Oslo to Lisbon"}), ("hotel", {"message": "3 nights"})]),
    Turn(
        calls=[
            ("reserve_car", {"what": "a small car", "deposit": 150}),
            ("reserve_table", {"what": "a table for two", "deposit": 40}),
        ]
    ),
    Turn(
        "Your trip is booked. You land in Lisbon at noon, pick up the car, and have the afternoon "
        "free before dinner. On the second day the road to Sintra is quiet until nine.",
        pace=0.2,
    ),
]
_WISH = "Three nights in Lisbon from Oslo for two, with a hire car and a dinner. Ask me nothing."
_MID_SENTENCE, _ONLY_TALK = 40, 200
"""Bytes of a reply before the cancel. A model that has booked nothing may yet come to it."""


async def demo(real: dict[str, str] | None) -> bool:
    if real:
        await real_model.check(real)
    booking = Behaviour(chunks=["Booked."], pace=0.4, artifact="booking")
    async with (
        Bank() as bank,
        SimulatedAgent(booking) as agent,
        ScriptedModel(SCRIPT) as model,
        stage(
            {name: {"a2a": agent.url} for name in ("airline", "hotel")},
            BANK_URL=bank.url,
            **(real or {"OPENAI_BASE_URL": model.url, "OPENAI_API_KEY": "none"}),
        ) as demo,
    ):
        run = await demo.client.start("supervisor", _WISH, id="supervisor-3")
        balances = []

        async def leave() -> None:
            async for event in run.events():
                said = event.chunk.end if event.chunk and event.chunk.name == "reply" else 0
                if said > (_MID_SENTENCE if bank.balance else _ONLY_TALK):
                    balances.append(bank.balance)
                    await run.cancel("client-requested", by="traveller", note="plans changed")
                    return

        outcome = await watch(run, leave())
        if not real:
            sent, cut = len(model.entries("chunk")), len(model.entries("disconnected"))
            print(f"The model's own log: {sent} of {SCRIPT[-1].tokens} words, {cut} stream closed.")
        if real and outcome.state == "completed":
            print("The model finished before it could be cancelled, so what it booked stands.")
            return bool(outcome.clean)
        if outcome.state == "canceled" and not (bank.requests or agent.tasks):
            print("The model called no tool, so there was nothing to undo. A larger one would.")
        print(f"Balance: {max(balances, default=0)} before the cancel, {bank.balance} after.")
        is_undone = bank.balance == 0 and not model.working
        return (outcome.state, outcome.clean) == ("canceled", True) and is_undone


if __name__ == "__main__":
    chosen = real_model.chosen()
    perform(partial(demo, chosen), seconds=900 if chosen else 120)
