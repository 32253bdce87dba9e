"""Only code that is certain to do nothing to the world may run in the workflow, or run twice."""

import json
import logging
import os
import random
from dataclasses import dataclass

import pytest
from langgraph.graph import END
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Send

from countermand.frameworks.langgraph import inert

seen, logger, tools = [], logging.getLogger(__name__), ToolNode([])


@dataclass
class Order:
    id: int

    def save(self):
        seen.append(self.id)


def last(state):
    return state["messages"][-1]


def remember(state):
    seen.append(state)


def imports(state):
    import socket

    return socket.gethostname()


@pytest.mark.parametrize(
    "edge",
    [
        tools_condition,
        lambda state: "tools" if last(state).tool_calls else END,
        lambda state: [Send("stay", Order(each)) for each in sorted(state.get("ids", []))],
        lambda state: logger.info(json.dumps(state)) or state["next"].lower(),
    ],
)
def test_an_edge_that_only_reads_its_state_is_workflow_code(edge):
    assert inert.only_computes(edge)


@pytest.mark.parametrize(
    "edge",
    [
        imports,
        lambda state: remember(state),
        lambda state: [remember(each) for each in state],
        lambda state, then=remember: then(state),
        lambda state: open(state),  # noqa: SIM115
        lambda state: os.environ["NEXT"],
        lambda state: random.choice(state),
        lambda state: Order(1).save(),
        lambda state: state["order"].save(),
        lambda state: tools.invoke(state),
        lambda state, runtime: runtime.store.get(("a",), "b"),
    ],
)
def test_any_other_may_act(edge):
    assert not inert.only_computes(edge)
