"""What is served as tools in these tests, besides the gateway's usual delegations."""

from pydantic import BaseModel

from countermand import Saga, delegation
from tests.gateway.delegations import (
    approval,
    booking,
    broken,
    chores,
    committed,
    echo,
    interview,
    order,
    panel,
    relay,
)


class Node(BaseModel):
    name: str
    below: list["Node"] = []


@delegation
async def count(saga: Saga, node: Node) -> int:
    return 1 + len(node.below)


@delegation
async def first(saga: Saga, nodes: list[Node] | None = None) -> Node | None:
    return nodes[0] if nodes else None


@delegation
async def flood(saga: Saga, size: int) -> str:
    return "é" * (size // 2)


@delegation
async def chatty(saga: Saga, lines: int) -> None:
    for line in range(lines):
        saga.progress(f"line {line}")


@delegation
async def choose(saga: Saga, choices: list[str]) -> str:
    return await saga.ask("Which?", choices=choices)


@delegation
async def seats(saga: Saga) -> str:
    return (await saga.delegate("hotel", {"tool": "confirm"})).text


@delegation
async def mistyped(saga: Saga) -> int:
    return "seven"


@delegation
async def status(saga: Saga) -> str:
    return "the delegation, not the tool"


ALL = [approval, booking, broken, committed, echo, interview, order, panel, relay]
ALL += [chatty, choose, chores, count, first, flood, mistyped, seats, status]
