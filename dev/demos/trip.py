"""The card is held and the flight booked when the customer leaves. The bank ends at zero."""

from decimal import Decimal

from activities.trip import Order
from countermand.testing import Behaviour, SimulatedAgent
from dev.demos.bank import Bank
from dev.demos.stage import perform, stage, watch


async def demo() -> bool:
    seat = Behaviour(chunks=["Seat 14C, ", "Oslo to Lisbon."], pace=0.4, artifact="booking")
    room = Behaviour(chunks=["Two rooms found, ", "asking for a rate"], pace=0.6, then="wait")
    order = Order(
        email="customer@example.com", flight="Oslo to Lisbon", stay="3 nights", price=Decimal(640)
    )
    async with (
        Bank() as bank,
        SimulatedAgent(seat) as airline,
        SimulatedAgent(room) as hotel,
        stage(
            {"airline": {"a2a": airline.url}, "hotel": {"a2a": hotel.url}}, BANK_URL=bank.url
        ) as demo,
    ):
        run = await demo.client.start("trip", order, id="trip-41")
        balances = []

        async def leave() -> None:
            await airline.wait_for("completed")
            await hotel.wait_for("chunk", 2)
            balances.append(bank.balance)
            await run.cancel("client-requested", by="checkout", note="user left")

        outcome = await watch(run, leave())
        print(f"The bank's own log: {', '.join(kind for kind, _ in bank.log)}.")
        print(f"Balance: {balances[0]} before the cancel, {bank.balance} after.")
        return outcome.clean is True and bank.balance == 0 and not hotel.working


if __name__ == "__main__":
    perform(demo)
