"""What the gateway serves in these tests."""

from typing import Any

from pydantic import BaseModel

from countermand import Part, Saga, delegation
from tests.support.steps import ask, do


class Order(BaseModel):
    item: str
    count: int


@delegation
async def echo(saga: Saga, value: Any) -> Any:
    return value


@delegation
async def order(saga: Saga, order: Order) -> Order:
    """Order something.

    It is never delivered.
    """
    saga.progress("packing")
    saga.emit("label", Part.file(b"\x00\xff", "label.bin"))
    saga.emit("label", "a second of the same name")
    return order


@delegation(deadline="1h", grace="60s")
async def relay(saga: Saga, text: str) -> str:
    """Hand the text to the agent."""
    return (await saga.delegate("agent", text, name="helper")).text


@delegation(grace="60s")
async def booking(saga: Saga, text: str) -> str:
    await do(saga, "hold")
    return (await saga.delegate("agent", text, name="helper")).text


@delegation
async def interview(saga: Saga) -> list[str]:
    return [await saga.ask("Colour?"), await saga.ask("Sure?", choices=["yes", "no"])]


@delegation
async def panel(saga: Saga) -> list[str]:
    async def one(saga: Saga, topic: str) -> str:
        return await saga.ask(f"{topic}?")

    return await saga.gather(*(saga.branch(one, topic, name=topic) for topic in ("tea", "jam")))


@delegation
async def approval(saga: Saga, text: str) -> None:
    await do(saga, "hold")
    await saga.approve("Go on?")
    await ask(saga, text)


@delegation
async def committed(saga: Saga) -> None:
    await saga.commit()
    await saga.ask("Anything else?")


@delegation
async def broken(saga: Saga) -> None:
    raise ValueError("it broke")


@delegation(grace="60s")
async def spread(saga: Saga, names: list[str]) -> list[str]:
    replies = await saga.gather(*(ask(saga, name) for name in names), limit=2)
    return [reply.text for reply in replies]


@delegation
async def tree(saga: Saga, depth: int) -> str:
    if depth:
        return await saga.delegate(tree, depth - 1, name="below")
    saga.emit("tome", "line\u2028" * 60_000)
    return await saga.ask("First?") + await saga.ask("Second?")


@delegation(budget=2, deadline="1h")
async def chores(saga: Saga, names: list[str]) -> str:
    for name in names:
        await do(saga, name)
    saga.spend(usd=(usd := await saga.ask("How much?")))
    return usd


ALL = [echo, order, relay, booking, interview, panel, approval, committed, broken, spread, tree]
ALL += [chores]
