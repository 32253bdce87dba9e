"""What a person declares about a server's tools, and what `probe` suggests."""

import pytest

from countermand import UsageError
from countermand.agents.mcp.probe import survey
from countermand.agents.mcp.settings import MCPSettings
from countermand.frameworks.children import server_tools
from tests.agents.mcp.servers import SHOP


def listing(*names):
    return {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in names]}


async def test_probe_suggests_declarations_from_hints_and_accepts_none(tmp_path):
    found = await survey("shop", MCPSettings(mcp=[*SHOP, str(tmp_path / "log")]))
    assert found.suggested == {"read_only": ["page"], "irreversible": ["delete"]}
    assert found.read_only == []


def test_no_two_tools_come_to_share_a_name():
    tools = server_tools("a", listing("a.b", "a_b", "x" * 70, "x" * 71), list)
    assert [tool.name for tool in tools] == ["a_b_2", "a_b", "x" * 64, "x" * 60 + "_2"]


@pytest.mark.parametrize(
    ("declared", "fault"),
    [
        ({"read_only": ["fnid"]}, "lists no tool 'fnid'"),
        ({"read_only": ["find"], "irreversible": ["find"]}, "in only one of"),
        ({"readonly": ["find"]}, "takes no readonly="),
    ],
)
def test_a_wrong_declaration_is_refused(declared, fault):
    with pytest.raises(UsageError, match=fault):
        server_tools("a", listing("find"), list, **declared)
