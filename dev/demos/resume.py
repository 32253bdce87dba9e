"""A run hits its budget and keeps its work. It goes on with a larger one, and is then undone."""

from decimal import Decimal

from activities.trip import Order
from countermand.cli import render
from countermand.testing import Behaviour, SimulatedAgent
from dev.demos.bank import Bank
from dev.demos.stage import perform, stage, watch
from dev.demos.tour import CITIES

_FEE = Decimal("0.50")
"""For each of a booking's two chunks."""


async def demo() -> bool:
    room = Behaviour(chunks=["Room found, ", "booked."], pace=0.5, artifact="booking", usd=_FEE)
    order = Order(email="customer@example.com", flight="none", stay="2 nights", price=Decimal(640))
    async with (
        Bank() as bank,
        SimulatedAgent(room) as hotel,
        stage({"hotel": {"a2a": hotel.url}}, "dev.demos.tour", BANK_URL=bank.url) as demo,
    ):
        print("1. Five rooms cost $1 each to book, and the budget is $3.25.\n", flush=True)
        first = await demo.client.start("tour", order, id="tour-9", budget="3.25")
        stopped = await watch(first)
        booked = len(hotel.entries("completed"))

        print("2. countermand resume tour-9 --budget 10\n", flush=True)
        second = await first.resume(budget=10, by="traveller")
        completed, held = await watch(second), bank.balance

        print(f"3. countermand undo {second.id}\n", flush=True)
        render.print_outcome(undone := await second.undo(by="traveller"))

        in_all = len(hotel.entries("completed"))
        saved = booked - (in_all - len(CITIES))
        moves = [kind for kind, _ in bank.requests if kind != "letter"]
        print(
            f"\nThe hotel agent's own log: {in_all} bookings for {len(CITIES)} cities, "
            f"{booked} of them before the stop.\n"
            f"Not paid for twice: {saved} bookings (${saved * 2 * _FEE}), and the card's hold.\n"
            f"The bank's own log: {', '.join(moves)}. "
            f"Balance: {held} before the undo, {bank.balance} after."
        )
        states = (stopped.state, completed.state, undone.clean)
        is_once = in_all == len(CITIES) and moves == ["hold", "void"]
        is_released = len(bank.letters) == len(hotel.tasks) and not hotel.working
        return states == ("canceled", "completed", True) and is_once and is_released


if __name__ == "__main__":
    perform(demo)
