"""The trees that are cancelled. A node is {"agents": count, "children": [node, ...]}."""

from typing import Any

Node = dict[str, Any]


def node(agents: int, *children: Node) -> Node:
    return {"agents": agents, "children": list(children)}


def size(tree: Node) -> int:
    return int(tree["agents"]) + sum(map(size, tree["children"]))


def _chain(length: int) -> Node:
    return node(1, _chain(length - 1)) if length > 1 else node(1)


_TREE = node(0, *[node(0, *[node(3)] * 3)] * 3)

SHAPES = {
    "3 agents": node(3),
    "8 agents": node(8),
    "100 agents": node(100),
    # Countermand runs this one as branches. The others have only child workflows.
    "27 in branches": _TREE | {"branches": True},
    "27 in 13 workflows": _TREE,
    "chain of 8": _chain(8),
}
