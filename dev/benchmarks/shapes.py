"""The trees that are cancelled. A node is {"agents": count, "children": [node, ...]}."""

from typing import Any

Node = dict[str, Any]


def node(agents: int, *children: Node) -> Node:
    return {"agents": agents, "children": list(children)}


def size(tree: Node) -> int:
    return int(tree["agents"]) + sum(map(size, tree["children"]))


def without_branches(tree: Node) -> Node:
    """A rival needs no child workflows for branches: it calls all their agents from one."""
    return node(size(tree)) if tree.get("branches") else tree


def _chain(length: int) -> Node:
    return node(1, _chain(length - 1)) if length > 1 else node(1)


_TREE = node(0, *[node(0, *[node(3)] * 3)] * 3)

SHAPES = {
    "3 agents": node(3),
    "8 agents": node(8),
    "100 agents": node(100),
    "27 in branches": _TREE | {"branches": True},
    "27 in 13 workflows": _TREE,
    "chain of 8": _chain(8),
}
